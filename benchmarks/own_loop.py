"""A loop over `step` or `iterate`, beside `fit` and a plain loop.

Each has a scheduler that steps after every batch, and validates after every epoch. A trial is
one epoch, on a wrapper that is warm.
"""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report, workloads
from paralleltrain import ParallelWrapper

#: How many workers the Builder is asked for.
PLACES = {"default": None, "two-workers": 2}
#: Whether the batches are in a list, or each is collated when it is needed.
SOURCES = ("list", "loader")
_VALIDATION_SAMPLES = 512


def _schedule(optimizer: torch.optim.Optimizer) -> Any:
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)


def _builder(workload: str, workers: int | None) -> Any:
    builder = ParallelWrapper.Builder(workloads.make_model(workload)).loss(cross_entropy)
    builder.optimizer(workloads.make_optimizer).progress(False)
    return builder.workers(workers).devices(["cpu"]) if workers else builder


def _with_own_schedule(
    model: torch.nn.Module, optimizer: Any, step: Callable[[Any], float]
) -> Callable[[Any, Any], None]:
    scheduler = _schedule(optimizer)

    def epoch(batches: Any, validation: Any) -> None:
        for batch in batches:
            step(batch)
            scheduler.step()
        model.eval()
        with torch.no_grad():
            for inputs, labels in validation:
                cross_entropy(model(inputs), labels).item()
        model.train()

    return epoch


def _plain(workload: str) -> Callable[[Any, Any], None]:
    optimizer = workloads.make_optimizer(model := workloads.make_model(workload))

    def step(batch: Any) -> float:
        optimizer.zero_grad()
        (loss := cross_entropy(model(batch[0]), batch[1])).backward()
        optimizer.step()
        return loss.item()

    return _with_own_schedule(model, optimizer, step)


def _seconds(epoch: Callable[[Any, Any], Any], batches: Any, validation: Any, _: int) -> float:
    began = time.perf_counter()
    epoch(batches, validation)
    return time.perf_counter() - began


def _measure(workload: str, workers: int | None, data: Any, held_out: Any, repeats: int) -> Any:
    fitting = _builder(workload, workers).scheduler(_schedule, "step")
    with fitting.build() as fitted, _builder(workload, workers).build() as own:
        epochs = {
            "fit": lambda data, held_out: fitted.fit(data, validation=held_out),
            "step": _with_own_schedule(own.model, own.optimizer, lambda b: own.step(b).loss),
            "iterate": lambda data, held_out: list(fitted.iterate(data, validation=held_out)),
            "plain": _plain(workload),
        }
        trials = {n: functools.partial(_seconds, e, data, held_out) for n, e in epochs.items()}
        report.interleave(trials, 1)
        return report.interleave(trials, repeats)


def run(
    names: Sequence[str],
    places: Sequence[str],
    sources: Sequence[str],
    data: TensorDataset,
    steps: int,
    repeats: int,
) -> dict[str, Any]:
    loader = DataLoader(TensorDataset(*data[: steps * workloads.BATCH_SIZE]), workloads.BATCH_SIZE)
    batches = {"list": list(loader), "loader": loader}
    held_out = [data[-_VALIDATION_SAMPLES:]]
    results = {
        f"{name}, {place}, {source}": _measure(
            name, PLACES[place], batches[source], held_out, repeats
        )
        for name in names
        for place in places
        for source in sources
    }
    others = ("step", "iterate", "plain")
    rows = [
        [
            cell,
            report.spread([1000 * each / len(loader) for each in seconds["fit"]], ".2f"),
            *(report.ratios(seconds["fit"], seconds[each]) for each in others),
        ]
        for cell, seconds in results.items()
    ]
    print(report.table([["Throughput / fit's", "fit, ms a step", *others], *rows]))
    return results
