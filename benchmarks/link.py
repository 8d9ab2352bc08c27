"""How much of a link's rate the encrypted all-reduce fills, beside gloo's unencrypted one.

Two hosts have a network namespace each. A figure is the values' bits that a host sends per second,
so the headers of TCP, IP and Ethernet keep it below 95.6% of the link's rate.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import collective, report
from benchmarks.collective import CURVE, GLOO
from benchmarks.network import Network, address_of
from benchmarks.peers import PeerGroup
from paralleltrain.sync.averaging import mean_of
from paralleltrain.transport.collective import Reduction

_HOSTS = 2


def run(megabits: Sequence[int], size: int, repeats: int) -> dict[str, dict[str, list[float]]]:
    """For each link and contender, the Mbit/s of each repeat."""
    network, results = Network(_HOSTS), {}
    rows = [["link", f"{CURVE}, Mbit/s", f"{GLOO}, Mbit/s", f"{CURVE} / {GLOO}"]]
    with contextlib.closing(PeerGroup(_HOSTS, 1, network)) as hosts:
        for rate in megabits:
            network.limit(rate)
            seconds = hosts.call(_measure, size, repeats)
            found = results[f"{rate} Mbit/s"] = {
                name: [
                    32e-6 * size / max(each) for each in np.transpose([s[name] for s in seconds])
                ]
                for name in (CURVE, GLOO)
            }
            spreads = (report.spread(each, ".0f") for each in found.values())
            rows.append([f"{rate} Mbit/s", *spreads, report.ratios(found[CURVE], found[GLOO])])
    print(report.table(rows), end="\n\n", flush=True)
    return results


def _measure(size: int, repeats: int) -> dict[str, list[float]]:
    """On each host."""
    values, snapshot = np.empty((2, size), np.float32)
    mean = mean_of([1 / _HOSTS] * _HOSTS, torch.float32)

    def seconds(action: Callable[[], object], expected: float, _: int) -> float:
        values.fill(dist.get_rank())
        dist.barrier()
        began = time.perf_counter()
        action()
        elapsed = time.perf_counter() - began
        if (values != expected).any():
            raise RuntimeError("An all-reduce gave a wrong result.")
        return elapsed

    with collective.encrypted(list(map(address_of, range(_HOSTS)))) as ours:
        reductions = [Reduction(values, None, snapshot, 0, size, mean)]
        trials = {
            CURVE: functools.partial(seconds, lambda: ours.all_reduce(reductions), 0.5),
            GLOO: functools.partial(seconds, lambda: dist.all_reduce(torch.from_numpy(values)), 1),
        }
        report.interleave(trials, 1)
        return report.interleave(trials, repeats)
