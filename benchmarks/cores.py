"""Count the driver's work in a synchronous step, and project 16 and 64 cores from counts.

The counts need no core for each worker. The projection is a model, and no measurement.
"""

import contextlib
import functools
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report, workloads
from paralleltrain import ParallelWrapper
from paralleltrain.launch.channel import Channel
from paralleltrain.launch.pool import Pool
from paralleltrain.transport import messaging
from paralleltrain.transport.shm import SharedMemoryCollective, mailbox_bytes

CALLS, SENT, RECEIVED = "Python calls", "messages sent", "messages received"
BYTES_SENT, BYTES_RECEIVED = "bytes sent", "bytes received"
EXCHANGES = "exchanges on a worker"
#: Assumed: from a ring on one core until the worker that polls on another has seen it.
_STAGE_SECONDS = 5e-6
_ROWS, _FEATURES = 64, 32
_PROJECTED = (2, 16, 64)
#: The projected jobs: a perceptron's width, and its batch size.
_JOBS = ((256, 128), (1024, 1024), (1024, 8192))


def run(counts: Sequence[int], steps: int, quick: bool) -> dict[str, Any]:
    results: dict[str, Any] = {"driver": {str(each): _count(each, steps) for each in counts}}
    results["costs"] = _costs(((8, 64),) if quick else _JOBS, 1 if quick else 9)
    print(table(results), end="\n\n", flush=True)
    return results


@contextlib.contextmanager
def counting() -> Iterator[Counter[str]]:
    """This thread's work as a driver, but for what a clock causes: timeouts, and the watch."""
    counts: Counter[str] = Counter()
    sends = {Channel.send.__code__, Channel.send_to_group.__code__}

    def note(frame: Any, event: str, _: Any) -> None:
        counts[CALLS] += event in ("call", "c_call")
        if event == "call" and frame.f_code in sends:
            counts.update({SENT: 1, BYTES_SENT: len(frame.f_locals["commands"])})
        elif event == "call" and frame.f_code is Pool._receive.__code__:
            counts.update({RECEIVED: 1, BYTES_RECEIVED: len(frame.f_locals["data"])})

    with (
        mock.patch.object(messaging, "WAIT_MS", 10_000),
        mock.patch.object(messaging.SilenceClock, "tick", _no_time),
    ):
        before = sys.getprofile()
        sys.setprofile(note)
        try:
            yield counts
        finally:
            sys.setprofile(before)


def _no_time(_: object) -> float:
    return 0.0


def data_of(steps: int) -> dict[str, Any]:
    tensors = torch.randn(steps * _ROWS, _FEATURES), torch.randint(3, (steps * _ROWS,))
    loader = DataLoader(TensorDataset(*tensors), _ROWS)
    return {"index lists": loader, "loaded batches": list(loader)}


def model() -> nn.Module:
    return nn.Linear(_FEATURES, 3)


def per_step(
    wrapper: ParallelWrapper, steps: int, tally: str | None = None
) -> dict[str, dict[str, float]]:
    """By the kind of data. The difference of two fits leaves out what a call costs.

    `tally` is the file of a `_TallyingLoss`.
    """
    found = {}
    for name, data in data_of(2 * steps).items():
        totals = []
        for batches in (2 * steps, steps, 2 * steps):  # The first warms up.
            part = _first(data, batches)
            with counting() as counts:
                result = wrapper.fit(part)
            if tally is not None:
                counts[EXCHANGES] = os.path.getsize(tally)
                os.truncate(tally, 0)
            if result.fallback is not None:
                raise RuntimeError(f"The workers did not train: {result.fallback}")
            totals.append(counts)
        found[name] = {key: (totals[2][key] - totals[1][key]) / steps for key in totals[2]}
    return found


def _first(data: Any, batches: int) -> Any:
    if isinstance(data, list):
        return data[:batches]
    return DataLoader(TensorDataset(*data.dataset[: batches * _ROWS]), _ROWS)


def _builder(workers: int) -> ParallelWrapper.Builder:
    builder = ParallelWrapper.Builder(model()).optimizer(workloads.make_optimizer).progress(False)
    return builder.devices(["cpu"]).workers(workers).threads_per_worker(1)


def _count(workers: int, steps: int) -> dict[str, dict[str, float]]:
    # With no prefetching, each step has messages of its own: the most that the driver can do.
    builder = _builder(workers).prefetch_buffer(0)
    with (
        tempfile.NamedTemporaryFile() as tally,
        builder.loss(_TallyingLoss(tally.name)).build() as wrapper,
    ):
        return per_step(wrapper, steps, tally.name)


class _TallyingLoss:
    """Unpickling it has worker 0 add a byte to the file at each barrier."""

    def __init__(self, tally: str) -> None:
        self._tally = tally

    def __call__(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(output, target)

    def __reduce__(self) -> Any:
        return _tallying, (self._tally,)


@functools.cache
def _tallying(tally: str) -> _TallyingLoss:
    barrier, fd = SharedMemoryCollective._barrier, os.open(tally, os.O_WRONLY | os.O_APPEND)

    def counted(self: SharedMemoryCollective) -> None:
        os.write(fd, b"." * (self.rank == 0))
        barrier(self)

    SharedMemoryCollective._barrier = counted
    return _TallyingLoss(tally)


def _costs(jobs: Sequence[tuple[int, int]], repeats: int) -> dict[str, Any]:
    """What one core takes for each part of a step, in seconds."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        found = {f"{width} wide, batch {rows}": _job(width, rows, repeats) for width, rows in jobs}
    finally:
        torch.set_num_threads(threads)
    gathers = {str(each): _gather_seconds(each, repeats) for each in _PROJECTED}
    return {"jobs": found, "gather": gathers, **_fixed_costs(200 * repeats)}


def _seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def _job(width: int, rows: int, repeats: int) -> dict[str, Any]:
    network = workloads.perceptron(width)
    optimizer = workloads.make_optimizer(network)

    def passes(count: int) -> float:
        inputs, labels = torch.randn(count, 784), torch.randint(10, (count,))

        def both() -> None:
            network.zero_grad()
            nn.functional.cross_entropy(network(inputs), labels).backward()

        return _seconds(both, repeats)

    # A part has two rows at least, as on a worker.
    parts = {str(each): passes(max(rows // each, 2)) for each in (1, *_PROJECTED)}
    gradients = nn.utils.parameters_to_vector(network.parameters()).detach()
    other = torch.zeros_like(gradients)
    # Whatever their number, each worker writes one gradient, and reads as much of all the others'.
    moving = _seconds(lambda: other.copy_(gradients), repeats) + _seconds(gradients.sum, repeats)
    return {"passes": parts, "update": _seconds(optimizer.step, repeats), "gradients": moving}


def _gather_seconds(workers: int, repeats: int) -> float:
    """One worker's own work in a small all_gather, if each ring that it waits for has come."""
    bell = os.pipe()
    try:
        boxes = np.zeros(mailbox_bytes(workers), np.uint8)
        # All doorbells are its own, so it answers itself.
        collective = SharedMemoryCollective(0, boxes, [bell] * workers, lambda: None, 1.0)
        return _seconds(lambda: collective.all_gather(bytes(64)), 100 * repeats)
    finally:
        os.close(bell[0])
        os.close(bell[1])


def _fixed_costs(steps: int) -> dict[str, float]:
    """Of a step on two workers that has next to nothing to compute, and the driver's CPU time."""
    data = data_of(steps)["index lists"]
    with _builder(2).loss(nn.functional.cross_entropy).build() as wrapper:
        wrapper.fit(data)
        began = time.process_time()
        seconds = statistics.median(wrapper.fit(data).seconds for _ in range(3))
        return {"fixed": seconds / steps, "driver": (time.process_time() - began) / 3 / steps}


def projected_seconds(results: Mapping[str, Any], job: str, workers: int) -> float:
    """A step on so many cores, if memory keeps up with them all."""
    costs, own = results["costs"], results["costs"]["jobs"][job]
    if workers == 1:
        return own["passes"]["1"] + own["update"]
    exchanges = max(each["index lists"][EXCHANGES] for each in results["driver"].values())
    # The fixed cost has the exchanges of two workers, each of one stage.
    longer = costs["gather"][str(workers)] - costs["gather"]["2"]
    longer += ((workers - 1).bit_length() - 1) * _STAGE_SECONDS
    # A part may fit the cache better than the whole, but not if all cores share that cache.
    passes = max(own["passes"][str(workers)], own["passes"]["1"] / workers)
    work = passes + own["gradients"] + own["update"] / workers
    return work + costs["fixed"] + exchanges * longer


def table(results: Mapping[str, Any]) -> str:
    driver, costs = results["driver"], results["costs"]
    counted = [["counted in a step, by workers", *driver]]
    for data, kinds in next(iter(driver.values())).items():
        for kind in sorted(kinds):
            counted.append([f"{data}: {kind}", *(f"{e[data][kind]:,.0f}" for e in driver.values())])
    projected = [["PROJECTED speed-up, by cores", "step on one, ms", *map(str, _PROJECTED)]]
    for job in costs["jobs"]:
        alone, *others = (projected_seconds(results, job, each) for each in (1, *_PROJECTED))
        projected.append([job, f"{alone * 1e3:.3g}", *(f"{alone / each:.1f}" for each in others)])
    gathers = ", ".join(f"{each * 1e6:.0f} µs for {w}" for w, each in costs["gather"].items())
    measured = (
        f"Measured: a step with nothing to compute takes {costs['fixed'] * 1e6:.0f} µs on two "
        f"workers, and {costs['driver'] * 1e6:.0f} µs of the driver's CPU time. A worker's own "
        f"part in an exchange takes {gathers} workers. The next table is a model, which assumes "
        f"{_STAGE_SECONDS * 1e6:.0f} µs for each stage of a barrier, and no limit to the memory's "
        "bandwidth."
    )
    return "\n\n".join([report.table(counted), measured, report.table(projected)])
