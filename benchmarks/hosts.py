"""The time of a synchronous step between two hosts on a limited link, beside DDP's.

The job is a deep MLP, whose 17 MB of gradients take 140 ms on a link of 1 Gbit/s.
"""

import contextlib
import functools
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report
from benchmarks.network import Network, address_of
from benchmarks.peers import PeerGroup
from paralleltrain import ParallelWrapper
from paralleltrain.transport import keys

OURS, DDP = "paralleltrain", "DDP"
_HOSTS, _PORT = 2, 5555
_WIDTH, _LAYERS, _BATCH = 512, 16, 1024
# Most trials of the split come in a wrapper's first steps, which are not timed.
_WARM_UP = 9


def _model() -> nn.Module:
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh()) for _ in range(_LAYERS))
    return nn.Sequential(*layers, nn.Linear(_WIDTH, 10))


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True)


@functools.cache
def _batch(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(rows, _WIDTH), torch.randint(10, (rows,))


def _ddp_trial(steps: int, batch: int, bucket_megabytes: int) -> float:
    model = _model()
    replica = nn.parallel.DistributedDataParallel(
        model, init_sync=False, gradient_as_bucket_view=True, bucket_cap_mb=bucket_megabytes
    )
    optimizer, (inputs, labels), ends = _optimizer(model), _batch(batch // _HOSTS), []
    dist.barrier()
    for _ in range(2 + steps):  # DDP orders its buckets in the first two.
        optimizer.zero_grad()
        nn.functional.cross_entropy(replica(inputs), labels).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return (ends[-1] - ends[1]) / steps


def _our_trial(wrapper: ParallelWrapper, steps: int, batch: int) -> float:
    """A whole warm `fit`, with its start and end. As for DDP, every step has the same batch."""
    loader = DataLoader(TensorDataset(*_batch(batch)), batch_sampler=[list(range(batch))] * steps)
    result = wrapper.fit(loader)
    if result.fallback is not None:
        raise RuntimeError(f"The job was not split: {result.fallback}")
    return result.seconds / steps


def run(megabits: Sequence[int], steps: int, repeats: int, quick: bool) -> dict[str, Any]:
    network, address, results = Network(_HOSTS), f"{address_of(0)}:{_PORT}", {}
    batch = 8 if quick else _BATCH
    model = _model()
    builder = ParallelWrapper.Builder(model).optimizer(_optimizer(model)).progress(False)
    builder.loss(nn.functional.cross_entropy).devices(["cpu"]).workers(1).threads_per_worker(1)
    rows = [["link", f"{OURS}, ms", f"{DDP}, ms", f"{DDP} / {OURS}"]]
    with contextlib.ExitStack() as stack:
        keys.write_key_file(key := Path(stack.enter_context(tempfile.TemporaryDirectory()), "key"))
        peers = stack.enter_context(contextlib.closing(PeerGroup(_HOSTS, 1, network)))
        stack.enter_context(network.agents(address, key))
        stack.enter_context(network.on_host(0))
        wrapper = stack.enter_context(builder.listen(address, key, _HOSTS).build())
        _our_trial(wrapper, 1 if quick else _WARM_UP, batch)
        for rate in megabits:
            network.limit(rate)

            def ddp(bucket_megabytes: int, steps: int = steps) -> float:
                return max(peers.call(_ddp_trial, steps, batch, bucket_megabytes))

            best = 25 if quick else min((1, 4, 25), key=lambda each: ddp(each, 5))
            trials = {
                OURS: lambda _: _our_trial(wrapper, steps, batch),
                DDP: functools.partial(lambda size, _: ddp(size), best),
            }
            found = results[f"{rate} Mbit/s"] = report.interleave(trials, repeats)
            spreads = (report.spread([1e3 * n for n in each], ".0f") for each in found.values())
            rows.append([f"{rate} Mbit/s", *spreads, report.ratios(found[DDP], found[OURS])])
    print(report.table(rows), end="\n\n", flush=True)
    return results
