"""Throughput with one worker slowed threefold, beside the sum of the workers' own speeds."""

import itertools
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import ours, report, tasks
from benchmarks.contenders import Contenders
from benchmarks.runs import Run
from paralleltrain import sync

SUMMED = "the workers' summed speed"
_SLOWDOWN = 3
_MODES = {
    "averaging": lambda builder: builder,
    "overlapped averaging": lambda builder: builder.outer_optimizer(
        sync.OuterNesterov(lr=1, momentum=0, overlap=True)
    ),
    "load_balancing(True)": lambda builder: builder.load_balancing(True),
}


@dataclass
class _Step:
    """The slow process spins after each step, and so leaves its core to no one."""

    task: str
    slow_pid: int = 0

    def __call__(self, model: nn.Module, batch: Any, optimizer: torch.optim.Optimizer) -> Any:
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = tasks.loss_for(self.task)(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        if os.getpid() == self.slow_pid:
            end = began + _SLOWDOWN * (time.perf_counter() - began)
            while time.perf_counter() < end:
                pass
        return loss


def run(
    contenders: Contenders, names: Sequence[str], source: tasks.Source, repeats: int, seconds: float
) -> dict[str, dict[str, list[float]]]:
    results = {}
    for task in names:
        job = Run(task, source, contenders.workers, steps=0)

        def summed(_: int, job: Run = job) -> float:
            return sum(contenders.group.call(_alone, job, seconds))

        batches = max(round(summed(0) * seconds / tasks.batch_size(task)), 2 * job.workers)
        trials = {name: partial(_together, job, mode, batches) for name, mode in _MODES.items()}
        results[task] = report.interleave({**trials, SUMMED: summed}, repeats)
    print(table(results), end="\n\n", flush=True)
    return results


def _alone(job: Run, seconds: float) -> float:
    """On each rank: its samples/s when it waits for no one."""
    model, size = tasks.make_model(job.task, 0, tuned=True), tasks.batch_size(job.task)
    optimizer, data = job.optimizer(model, tuned=False), tasks.data_for(job.task, job.source)[0]
    step = _Step(job.task, os.getpid() if dist.get_rank() == 0 else 0)
    dist.barrier()
    began = time.perf_counter()
    for count in itertools.count(1):
        rows = torch.randint(len(data), (size,))
        step(model, [each.index_select(0, rows) for each in data.tensors], optimizer)
        if (elapsed := time.perf_counter() - began) > seconds:
            return count * size / elapsed
    raise AssertionError


def _together(job: Run, mode: Any, batches: int, _: int) -> float:
    """A second fit, of which the first has not seen the slowness."""
    step = _Step(job.task)
    with mode(ours.builder_for(job)).train_step(step).progress(False).build() as wrapper:
        wrapper.fit(ours.loader_for(job), max_batches=job.workers)
        step.slow_pid = wrapper.worker_pids[0]
        result = wrapper.fit(ours.loader_for(job), epochs=None, max_batches=batches)
    return result.samples / result.seconds


def table(results: Mapping[str, Mapping[str, Sequence[float]]]) -> str:
    rows = [[f"share of {SUMMED}", *results]]
    for name in _MODES:
        rows.append([name, *(report.ratios(each[name], each[SUMMED]) for each in results.values())])
    return report.table(rows)
