"""What checkpoints and the profiler's timers cost, beside the same fit without them.

Each is measured twice. Whole fits, interleaved, include everything but are noisy. The direct
measure times many checkpoints or clock readings, so that their cost stands out from the noise.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report, workloads
from paralleltrain import ParallelWrapper
from paralleltrain.engine.timing import Phase, PhaseTimer
from paralleltrain.listeners import CheckpointListener
from paralleltrain.profiler import Profiler

PLAIN, AGAIN = "plain", "plain again (the noise)"
SPARSE, DENSE, TIMERS = "a checkpoint every 10 s", "a checkpoint every 0.5 s", "phase timers"
_SWITCHES = 100_000


def _seconds_per_switch() -> float:
    timer = PhaseTimer(torch.device("cpu"))
    timer.begin_step(timed=True)
    began = time.perf_counter()
    for _ in range(_SWITCHES // 2):
        timer.switch(Phase.FORWARD)
        timer.switch(Phase.DATA)
    return (time.perf_counter() - began) / _SWITCHES


def run(data: TensorDataset, workers: int, repeats: int, seconds: float) -> dict[str, list[float]]:
    model, loader = (
        workloads.make_model("mlp"),
        DataLoader(data, workloads.BATCH_SIZE, shuffle=True),
    )
    builder = ParallelWrapper.Builder(model).optimizer(workloads.make_optimizer).progress(False)
    builder.loss(nn.functional.cross_entropy).averaging_frequency(workloads.AVERAGING_FREQUENCY)
    initial, saves = workloads.make_model("mlp").state_dict(), dict[str, list[int]]()

    def fit(batches: int, *listeners: Any) -> float:
        model.load_state_dict(initial)
        wrapper.optimizer.state.clear()
        wrapper.set_listeners(*listeners)
        return wrapper.fit(loader, epochs=None, max_batches=batches).seconds

    def saving(name: str, every_seconds: float) -> Callable[[int], float]:
        def trial(_: int) -> float:
            # Beside the working directory, as the usual temporary folder may lie in memory.
            with tempfile.TemporaryDirectory(dir=".") as folder:
                taken = fit(batches, CheckpointListener(folder, every_seconds=every_seconds))
                last = max(Path(folder).glob("checkpoint-*"))
                saves.setdefault(name, []).append(int(last.name.rpartition("-")[2]))
            return taken

        return trial

    with builder.workers(workers).devices(["cpu"]).build() as wrapper:
        fit(12)
        probe = 12 + round(20 * seconds)
        batches = max(round(seconds * probe / fit(probe)), 12)
        timers = Profiler(first_batches_to_skip=0, max_batch_num=None, operators=False)
        trials = {
            SPARSE: saving(SPARSE, 10),
            PLAIN: lambda _: fit(batches),
            TIMERS: lambda _: fit(batches, timers),
            AGAIN: lambda _: fit(batches),
            DENSE: saving(DENSE, 0.5),
        }
        taken = report.interleave(trials, repeats)

    print(f"{f'mlp, {batches:,} batches':<28}{'seconds':<28}this / {PLAIN}")
    for name, values in taken.items():
        ratio = "" if name == PLAIN else report.ratios(values, taken[PLAIN], ".3f")
        print(f"{name:<28}{report.spread(values, '.2f'):<28}{ratio}".rstrip())
    triples = zip(taken[DENSE], taken[PLAIN], saves[DENSE], strict=True)
    each = [1000 * (dense - plain) / count for dense, plain, count in triples]
    print(f"\nOne checkpoint costs {report.spread(each, '.0f')} ms of training.")
    switch = 1e6 * _seconds_per_switch()
    step = workers * statistics.median(taken[PLAIN]) / batches
    print(f"A change of phase costs {switch:.2f} µs, and a step {1e6 * step:,.0f} µs.")
    return taken
