"""Repeated fits in both modes, watching memory, threads and descriptors. Linux only.

Two wrappers live throughout, one for each mode. In each cycle both train on a new loader and on a
list, validate, save checkpoints and predict. Now and then a third is built, loses a worker and is
closed.
"""

import contextlib
import gc
import itertools
import logging
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report, workloads
from benchmarks.adapters import pss
from paralleltrain import Listener, ParallelWrapper, TrainingMode

_MODES = TrainingMode.AVERAGING, TrainingMode.SHARED_GRADIENTS
_SECONDS_BETWEEN_VISITORS = 60
_PARTS = 6


class _Killer(Listener):
    def on_fit_start(self, event: Any) -> None:
        os.kill(event.wrapper.worker_pids[1], signal.SIGKILL)


def _builder(mode: TrainingMode) -> ParallelWrapper.Builder:
    builder = ParallelWrapper.Builder(workloads.make_model("small")).loss(cross_entropy)
    builder.optimizer(lambda model: torch.optim.Adam(model.parameters())).training_mode(mode)
    return builder.workers(2).devices(["cpu"]).averaging_frequency(3).progress(False)


def _loader() -> DataLoader:
    """Of another size each time, so that shared memory is laid out again."""
    count = int(torch.randint(1000, 3000, ()))
    data = TensorDataset(torch.randn(count, 1, 28, 28), torch.randint(10, (count,)))
    return DataLoader(data, workloads.BATCH_SIZE, shuffle=True)


def _exercise(wrapper: ParallelWrapper) -> None:
    loader = _loader()
    batches = list(itertools.islice(loader, 8))
    wrapper.fit(loader, 2, validation=batches)
    wrapper.fit(batches, max_batches=5)  # A pass that is never finished.
    wrapper.predict(batches)


def _visit(mode: TrainingMode) -> None:
    with _builder(mode).build() as wrapper:
        wrapper.fit(_loader())
        wrapper.set_listeners(_Killer())
        if wrapper.fit(_loader()).worker_failures != 1:
            raise RuntimeError("The worker's death went unnoticed.")


def _read(groups: Mapping[str, Sequence[int]]) -> dict[str, float]:
    gc.collect()
    reading: dict[str, float] = {}
    for name, pids in groups.items():
        reading[f"{name}: MB"] = sum(sum(pss(pid)) for pid in pids) / 1e6
        for what, folder in (("threads", "task"), ("descriptors", "fd")):
            reading[f"{name}: {what}"] = sum(len(os.listdir(f"/proc/{p}/{folder}")) for p in pids)
    return reading


def run(seconds: float) -> list[dict[str, float]]:
    readings, visits = [], 0
    with contextlib.ExitStack() as stack:
        logger = logging.getLogger("paralleltrain")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)  # Each death would be announced.
        folder, wrappers = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for mode in _MODES:
            builder = _builder(mode).checkpoints(folder / mode.value, every_batches=40, keep=2)
            wrappers[f"{mode.value} workers"] = stack.enter_context(builder.build())
        began = time.monotonic()
        while not readings or readings[-1]["seconds"] < seconds:
            for wrapper in wrappers.values():
                _exercise(wrapper)
            if time.monotonic() - began > (visits + 1) * _SECONDS_BETWEEN_VISITORS:
                _visit(_MODES[(visits := visits + 1) % 2])
            groups = {"caller": [os.getpid()]} | {n: w.worker_pids for n, w in wrappers.items()}
            readings.append({"seconds": time.monotonic() - began, **_read(groups)})
    print(f"{4 * len(readings)} fits, and {visits} other wrappers that each lost a worker\n")
    print(_table(readings))
    return readings


def _table(readings: Sequence[Mapping[str, float]]) -> str:
    """Medians over equal parts of the time."""
    length = readings[-1]["seconds"] / _PARTS
    runs = itertools.groupby(readings, lambda each: min(each["seconds"] // length, _PARTS - 1))
    parts = [list(each) for _, each in runs]
    rows = [["Up to minute", *(f"{part[-1]['seconds'] / 60:.0f}" for part in parts)]]
    for name in list(readings[0])[1:]:
        rows.append([name, *(f"{statistics.median(r[name] for r in p):.0f}" for p in parts)])
    return report.table(rows)
