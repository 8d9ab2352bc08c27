"""The time of an all-reduce, on each transport and on gloo, beside a copy in memory.

Ours takes a weighted mean and also stages it, as in training. gloo only sums.
"""

import contextlib
import functools
import os
import socket
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
import zmq

from benchmarks import report
from benchmarks.peers import PeerGroup
from paralleltrain.sync.averaging import mean_of
from paralleltrain.system.shared_memory import Block, SharedFile, map_block
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.collective import Collective, Reduction
from paralleltrain.transport.shm import SharedMemoryCollective, mailbox_bytes
from paralleltrain.transport.tcp import TcpCollective
from paralleltrain.transport.zeromq import ZeroMQCollective

SIZES = [100_000, 1_000_000, 2_000_000, 10_000_000, 100_000_000]
COPY, SHARED, GLOO = "memory copy", "shared memory", "gloo"
TCP, CURVE = "ZeroMQ over TCP", "ZeroMQ with CURVE"

#: For each number of floats and each contender, the milliseconds of each repeat.
Results = dict[str, dict[str, list[float]]]

_SPIN_SECONDS = 0.002
_FLOATS_IN_A_TRIAL = 30_000_000
_MOST_CALLS = 30


def run(group: PeerGroup, sizes: Sequence[int], repeats: int) -> Results:
    workers, results = len(group.pids), {}
    for size in sizes:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(contextlib.closing(SharedFile()))
            blocks = [
                file.allocate(n) for n in (mailbox_bytes(workers), 4 * size * workers, 4 * size)
            ]
            pipes = [os.pipe() for _ in range(workers)]
            for end in (end for pipe in pipes for end in pipe):
                stack.callback(os.close, end)
            paths = [f"/proc/{os.getpid()}/fd/{fd}" for fd in (file.fd, *(p[0] for p in pipes))]
            ranks = group.call(_measure, size, repeats, blocks, paths)
        results[str(size)] = {
            name: [max(each) for each in zip(*(rank[name] for rank in ranks), strict=True)]
            for name in ranks[0]
        }
    print(table(results), end="\n\n", flush=True)
    return results


def table(results: Results) -> str:
    rows = [["floats", *(f"{int(size):,}" for size in results)]]
    for name in next(iter(results.values())):
        times = (f"{statistics.median(each[name]):.3g}" for each in results.values())
        rows.append([f"{name}, ms", *times])
    for name in (SHARED, TCP, CURVE):
        ratios = (report.ratios(each[GLOO], each[name]) for each in results.values())
        rows.append([f"gloo / {name}", *ratios])
    return report.table(rows)


def _measure(size: int, repeats: int, blocks: list[Block], paths: list[str]) -> dict[str, list]:
    """On each rank."""
    rank, workers = dist.get_rank(), dist.get_world_size()
    with contextlib.ExitStack() as stack:
        file, *bells = (stack.enter_context(open(each, "r+b", 0)).fileno() for each in paths)
        mailboxes, replicas, stage = (map_block(file, block) for block in blocks)
        rows = replicas.view(np.float32)[: workers * size].reshape(workers, size)
        staged, own = stage.view(np.float32)[:size], torch.empty(size).numpy()
        doorbells = [(bell, bell) for bell in bells]
        shared = SharedMemoryCollective(rank, mailboxes, doorbells, _wait, _SPIN_SECONDS)
        mean = mean_of([1 / workers] * workers, torch.float32)

        def reduce(collective: Collective, values: np.ndarray) -> None:
            if collective.shares_memory:  # It shows that the peers' values are ready.
                collective.all_gather(b"")
            table = rows if collective.shares_memory else None
            collective.all_reduce([Reduction(values, table, staged, 0, size, mean)])

        plain = stack.enter_context(_unencrypted(rank))
        curve = stack.enter_context(encrypted(["127.0.0.1"] * workers))
        contenders = {
            COPY: (own, lambda: np.copyto(rows[rank], own), rank),
            SHARED: (rows[rank], lambda: reduce(shared, rows[rank]), (workers - 1) / 2),
            TCP: (own, lambda: reduce(plain, own), (workers - 1) / 2),
            CURVE: (own, lambda: reduce(curve, own), (workers - 1) / 2),
            GLOO: (own, lambda: dist.all_reduce(torch.from_numpy(own)), sum(range(workers))),
        }
        calls = min(max(_FLOATS_IN_A_TRIAL // size, 1), _MOST_CALLS)
        trials = {
            n: functools.partial(_trial, shared, *each, calls) for n, each in contenders.items()
        }
        report.interleave(trials, 1)
        return report.interleave(trials, repeats)


def _trial(
    barrier: Collective,
    values: np.ndarray,
    action: Callable[[], object],
    expected: float,
    calls: int,
    _: int,
) -> float:
    """The median milliseconds of a call on values that were just written, as after a step."""
    seconds = []
    for _ in range(calls):
        values.fill(barrier.rank)
        barrier.all_gather(b"")
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
        if not np.allclose(values[:: max(len(values) // 100, 1)], expected):
            raise RuntimeError("An all-reduce gave a wrong result.")
    return 1000 * statistics.median(seconds)


@contextlib.contextmanager
def _unencrypted(rank: int) -> Iterator[Collective]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endpoints = [f"tcp://127.0.0.1:{each}" for each in _gathered(port)]
    context = zmq.Context()
    try:
        yield ZeroMQCollective(rank, context, endpoints, _wait)
        dist.barrier()
    finally:
        context.destroy()


@contextlib.contextmanager
def encrypted(hosts: Sequence[str]) -> Iterator[Collective]:
    """On each rank of a PeerGroup, whose addresses are `hosts`."""
    rank, secret = dist.get_rank(), _gathered(os.urandom(32))[0]
    with contextlib.closing(TcpCollective(secret, hosts[rank], _wait)) as own:
        own.connect(rank, list(map(Address, hosts, _gathered(own.port))))
        yield own
        dist.barrier()


def _gathered(value: object) -> list:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _wait() -> None:
    """The group bounds the whole trial."""
