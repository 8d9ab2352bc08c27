"""What needs no clock: the result, the device's memory, and the host's waits for it."""

import collections
import copy
import functools
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report
from benchmarks.gpu import jobs
from paralleltrain import ParallelWrapper

MOST_COPIES = 4.2
_MOST_DIFFERENCE = 1e-8
_STEPS = 6


def _batches(job: jobs.Job, steps: int, dtype: torch.dtype = torch.float32) -> DataLoader:
    tensors = job.make_data(steps * job.batch_size).tensors
    typed = (each.to(dtype) if each.is_floating_point() else each for each in tensors)
    return DataLoader(TensorDataset(*typed), job.batch_size)


def agreement(named: Mapping[str, jobs.Job], device: str) -> dict[str, Any]:
    """Two workers that share the device. In 16 bits, rounding alone parts them from the loop."""
    results, rows = {}, [["2 workers", "Largest difference", "Fell back"]]
    for name, job in named.items():
        for dtype, precision in ((torch.float64, "fp32"), (torch.float32, "bf16")):
            model, batches = job.make_model().to(dtype), _batches(job, _STEPS, dtype)
            expected = copy.deepcopy(model)
            jobs.PlainLoop(expected, precision, torch.device(device)).train(iter(batches))
            with jobs.builder(model, precision).devices([device]).workers(2).build() as wrapper:
                fallback = wrapper.fit(batches).fallback
            pairs = zip(model.state_dict().values(), expected.state_dict().values(), strict=True)
            largest = torch.stack([(a - b.cpu()).abs().max().double() for a, b in pairs]).max()
            title = f"{name}, {'float64' if precision == 'fp32' else precision}"
            is_close = bool(largest < _MOST_DIFFERENCE or precision != "fp32")
            results[title] = {"difference": largest.item(), "is_met": is_close and not fallback}
            rows.append([title, f"{largest:.1e}", fallback or "no"])
    print(report.table(rows), end="\n\n")
    is_met = all(each["is_met"] for each in results.values())
    report.verdict(is_met, "two workers on one device give the plain loop's result")
    return results


def _on_each_worker(wrapper: ParallelWrapper) -> torch.Tensor:
    """Runs the predict_step. It has a row of ours to say something in."""
    return wrapper.predict([torch.zeros(8)] * 8)


def _peak_bytes(_: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    peak = torch.get_device_module(rows.device).max_memory_allocated(rows.device)
    return torch.full((len(rows),), peak, device="cpu")


def memory(device: str, quick: bool) -> dict[str, float]:
    """The model is so wide, and the batch so small, that little else than its state counts."""
    width, module = 256 if quick else 2560, torch.get_device_module(device)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(32)))
    size = sum(each.nbytes for each in model.parameters())
    batches = [(torch.randn(8, width), torch.randint(width, (8,))) for _ in range(3)]
    before = module.memory_allocated(device)
    module.reset_peak_memory_stats(device)
    jobs.PlainLoop(copy.deepcopy(model), "fp32", torch.device(device)).train(iter(batches))
    copies = {"plain loop": (module.max_memory_allocated(device) - before) / size}
    for workers in (1, 2) if quick else (1, 2, 4):
        builder = jobs.builder(model).predict_step(_peak_bytes).devices([device]).workers(workers)
        with builder.build() as wrapper:
            wrapper.fit(batches, 2, validation=batches)
            copies[f"{workers} worker(s)"] = _on_each_worker(wrapper).max().item() / size
    rows = [[name, f"{each:.2f}"] for name, each in copies.items()]
    print(report.table([["AdamW, with validation", "Peak ÷ parameters"], *rows]), end="\n\n")
    one, *more = list(copies.values())[1:]
    report.verdict(one <= MOST_COPIES, f"one worker holds {one:.2f} times the parameters")
    falls = all(later < earlier for earlier, later in zip([one, *more], more, strict=False))
    report.verdict(falls, "each worker holds less when there are more")
    return copies


def _note_waits(path: str, _: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    """From now on, this process adds a line to the file whenever it blocks on the device."""
    file = os.open(path, os.O_WRONLY | os.O_APPEND)

    def note(message: Any, _: Any, source: str, line: int, *__: Any) -> None:
        if "synchronizing" in str(message):
            os.write(file, f"{'/'.join(Path(source).parts[-2:])}:{line}\n".encode())

    warnings.filterwarnings("always", ".*synchronizing")
    warnings.showwarning = note
    torch.get_device_module(rows.device).set_sync_debug_mode("warn")
    return rows


def waits(named: Mapping[str, jobs.Job], device: str) -> dict[str, Any]:
    """What a long fit has more of than a short one, which waits for its trial and its snapshot."""
    results, rows = {}, [["Blocking calls", "A short fit", "Each further step", "Where"]]
    for name, job in named.items():
        for workers in (1, 2):
            with tempfile.NamedTemporaryFile("r") as log:
                builder = jobs.builder(job.make_model(), job.precision).devices([device])
                builder.workers(workers).predict_step(functools.partial(_note_waits, log.name))
                counts = []
                with builder.build() as wrapper:
                    _on_each_worker(wrapper)
                    # No power of two, at which another trial is due, lies in the last two fits.
                    for steps in (32, _STEPS, 4 * _STEPS):
                        wrapper.fit(_batches(job, steps))
                        counts.append(collections.Counter(log.read().split()))
            if not counts[0]:
                raise SystemExit("The workers noted no wait at all, so nothing was counted.")
            more, title = counts[2] - counts[1], f"{name}, {workers} worker(s)"
            results[title] = more.total() / (3 * _STEPS * workers)
            where = ", ".join(f"{count} at {line}" for line, count in more.most_common(4))
            short = f"{counts[1].total() / workers:.0f}"
            rows.append([title, short, f"{results[title]:.2f}", where])
    print(report.table(rows), end="\n\n")
    most = max(results.values())
    report.verdict(most < 0.5, f"a step without a trial does not block: at most {most:.2f} calls")
    return results
