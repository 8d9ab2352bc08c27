"""Samples per second, for paralleltrain and its peers, in interleaved trials."""

import contextlib
import io
import time
from collections.abc import Callable, Sequence
from functools import partial

from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report, workloads
from benchmarks.peers import PeerGroup
from benchmarks.workloads import AVERAGING_FREQUENCY, BATCH_SIZE
from paralleltrain import ParallelWrapper
from paralleltrain.engine.resources import usable_cores

OURS = "paralleltrain"
LIMIT = "limit (no communication)"

#: For each workload and contender, the samples/s of each repeat.
Results = dict[str, dict[str, list[float]]]


def _our_rate(wrapper: ParallelWrapper, loader: DataLoader, initial: dict, batches: int) -> float:
    """A whole warm call to `fit`: sending the model and data, and bringing the result back."""
    wrapper.model.load_state_dict(initial)
    wrapper.optimizer.state.clear()
    with contextlib.redirect_stderr(io.StringIO()):
        began = time.perf_counter()
        result = wrapper.fit(loader, epochs=None, max_batches=batches)
        return result.samples / (time.perf_counter() - began)


def _measure(
    contenders: dict[str, Callable[[int], float]], workers: int, repeats: int, seconds: float
) -> dict[str, list[float]]:
    warm = {name: rate(4 * AVERAGING_FREQUENCY) for name, rate in contenders.items()}
    rounds = round(seconds * warm[LIMIT] / (workers * BATCH_SIZE * AVERAGING_FREQUENCY))
    steps = max(rounds, 1) * AVERAGING_FREQUENCY
    trials = {name: lambda _, rate=rate: rate(steps) for name, rate in contenders.items()}
    return report.interleave(trials, repeats)


def run(
    names: Sequence[str],
    data: TensorDataset,
    workers: int,
    repeats: int,
    seconds: float,
    quick: bool,
) -> Results:
    cores, joined_batch = usable_cores(), workers * BATCH_SIZE
    results: Results = {}
    with (
        contextlib.closing(PeerGroup(workers, max(cores // workers, 1), quick)) as group,
        contextlib.closing(PeerGroup(1, cores, quick)) as single,
    ):

        def peer_rate(peers: PeerGroup, peer: str, name: str, batch: int, steps: int) -> float:
            return steps * joined_batch / peers.seconds(peer, name, steps, batch)

        for name in names:
            wrapper = (
                ParallelWrapper.Builder(workloads.make_model(name))
                .optimizer(workloads.make_optimizer)
                .loss(nn.functional.cross_entropy)
                .workers(workers)
                .devices(["cpu"])
                .averaging_frequency(AVERAGING_FREQUENCY)
                .build()
            )
            loader = DataLoader(data, BATCH_SIZE, shuffle=True)
            ours = partial(_our_rate, wrapper, loader, workloads.make_model(name).state_dict())
            contenders = {
                OURS: lambda steps, ours=ours: ours(steps * workers),
                LIMIT: partial(peer_rate, group, "limit", name, BATCH_SIZE),
                "DDP on gloo, tuned": partial(peer_rate, group, "ddp", name, BATCH_SIZE),
                "DDP on gloo, default": partial(peer_rate, group, "default ddp", name, BATCH_SIZE),
                "PeriodicModelAverager": partial(peer_rate, group, "averager", name, BATCH_SIZE),
                "one process, all threads": partial(peer_rate, single, "plain", name, joined_batch),
            }
            with wrapper:
                results[name] = _measure(contenders, workers, repeats, seconds)
            print(table(name, results[name]), end="\n\n", flush=True)
    return results


def table(workload: str, rates: dict[str, list[float]]) -> str:
    lines = [f"{workload:<26}{'samples/s':<32}{OURS} / this"]
    for name, values in rates.items():
        ratio = "" if name == OURS else report.ratios(rates[OURS], values)
        lines.append(f"{name:<26}{report.spread(values, ',.0f'):<32}{ratio}".rstrip())
    return "\n".join(lines)
