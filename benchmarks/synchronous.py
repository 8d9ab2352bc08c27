"""The default mode's speed beside one tuned process at the same batch size, and its memory."""

import contextlib
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import accuracy, loops, ours, report, search, tasks, throughput
from benchmarks.contenders import DEFAULT, TUNED, Contenders, name_of
from benchmarks.runs import Run
from paralleltrain import ParallelWrapper
from paralleltrain.system.resources import usable_cores

PEER = name_of(loops.ONE_PROCESS, TUNED)
NAMED = "a worker for each core"
# Long enough for default settings to have handed over to workers, if they are going to.
_WARM_UP_SECONDS = 10


def time_to_accuracy(names: Sequence[str], source: tasks.Source, seeds: int) -> accuracy.Results:
    """Both sides take the steps that `search` has found best for the peer."""
    with contextlib.ExitStack() as stack:
        contenders = Contenders(2, stack)
        return accuracy.run(contenders, names, [PEER], source, seeds, search.SETTINGS, DEFAULT)


def speed(
    names: Sequence[str], source: tasks.Source, repeats: int, seconds: float
) -> throughput.Results:
    results: throughput.Results = {}
    rows = [["", "One process, samples/s", f"{DEFAULT} ÷ that", "Workers", f"{NAMED} ÷ that"]]
    with contextlib.ExitStack() as stack:
        peers = Contenders(1, stack)
        for task in names:
            run = throughput.sized(peers, PEER, Run(task, source, 1, steps=1, period=1), seconds)
            with _wrapper(run, None) as default, _wrapper(run, usable_cores()) as named:
                warm_up = 1 if source.quick else int(run.steps * _WARM_UP_SECONDS / seconds)
                _rate(default, replace(run, steps=warm_up), 0)
                _rate(named, run, 0)
                trials = {PEER: partial(throughput.rate, peers, PEER, run)}
                trials |= {DEFAULT: partial(_rate, default, run), NAMED: partial(_rate, named, run)}
                rates = results[task] = report.interleave(trials, repeats)
                chosen = str(len(default.worker_pids))
            own, others = (report.ratios(rates[each], rates[PEER]) for each in (DEFAULT, NAMED))
            rows.append([task, report.spread(rates[PEER], ",.0f"), own, chosen, others])
    print(report.table(rows), end="\n\n", flush=True)
    return results


def _wrapper(run: Run, workers: int | None) -> ParallelWrapper:
    model = tasks.make_model(run.task, run.seed, tuned=True)
    builder = ParallelWrapper.Builder(model).optimizer(run.optimizer(model, tuned=False))
    builder.loss(tasks.loss_for(run.task))
    return (builder.workers(workers) if workers else builder).build()


def _rate(wrapper: ParallelWrapper, run: Run, _: int) -> float:
    """Over a whole call to `fit`, with its trials and its progress bar."""
    loader = ours.loader_for(run)
    time.sleep(0 if run.source.quick else 0.1)  # Until the last trial's threads stop spinning.
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        result = wrapper.fit(loader, epochs=None, max_batches=run.steps)
    assert result.fallback is None, result.fallback
    return result.samples / result.seconds


def memory(worker_counts: Sequence[int], quick: bool) -> dict[int, float]:
    """The peak over all processes, less that for a tiny model, in copies of the parameters."""
    width, layers = (256, 4) if quick else (2048, 24)
    size = 4 * layers * (width + 1) * width
    copies = {}
    for workers in worker_counts:
        idle, peak = (_in_new_process(_peak_bytes, workers, each, layers) for each in (8, width))
        copies[workers] = (peak - idle) / size
    rows = [[str(n), f"{each:.2f}", str(4 + n)] for n, each in copies.items()]
    print(report.table([["Workers", f"Peak ÷ {size / 1e6:,.0f} MB of parameters", "4 + W"], *rows]))
    return copies


def _in_new_process(function: Callable[..., int], *arguments: int) -> int:
    """So that no reading includes what an earlier model has left."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _peak_bytes(workers: int, width: int, layers: int) -> int:
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    builder = ParallelWrapper.Builder(model).optimizer(torch.optim.Adam(model.parameters(), 1e-4))
    batches = [(torch.randn(16, width), torch.randn(16, width))] * 5
    readings: list[int] = []
    done = threading.Event()

    def watch(wrapper: Any) -> None:
        while not done.wait(0.01):
            readings.append(_bytes_held([os.getpid(), *wrapper.worker_pids]))

    with builder.loss(nn.MSELoss()).workers(workers).progress(False).build() as wrapper:
        watcher = threading.Thread(target=watch, args=(wrapper,))
        watcher.start()
        try:
            for _ in range(2):
                assert wrapper.fit(batches, validation=batches[:2]).fallback is None
        finally:
            done.set()
            watcher.join()
    return max(readings)


def _bytes_held(pids: Sequence[int]) -> int:
    """The processes' private memory, and all of the shared file, whether it is mapped or not."""
    lines = (each for pid in pids for each in Path(f"/proc/{pid}/status").read_text().splitlines())
    held = sum(1024 * int(each.split()[1]) for each in lines if each.startswith("RssAnon:"))
    files = {}
    for each in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:paralleltrain" in os.readlink(each):
                files[each.stat().st_ino] = 512 * each.stat().st_blocks
    return held + sum(files.values())
