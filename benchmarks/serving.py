"""ParallelInference beside a model behind a lock, for many callers of one sample each.

Each caller is a thread that sends its next request as soon as it has an answer. Every contender
runs at the number of torch threads that suits it best, which is found first.
"""

import contextlib
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks import report, workloads
from paralleltrain import InferenceMode, ParallelInference
from paralleltrain.system.resources import usable_cores

LOCKED, UNLOCKED = "locked model", "unlocked model"
_TUNING_REPEATS, _WARM_UP_SHARE = 3, 0.3

Serve = Callable[[torch.Tensor], torch.Tensor]


@contextlib.contextmanager
def _locked(model: nn.Module) -> Iterator[Serve]:
    lock = threading.Lock()

    def serve(sample: torch.Tensor) -> torch.Tensor:
        with lock:
            return model(sample)

    yield serve


@contextlib.contextmanager
def _served(mode: InferenceMode, model: nn.Module) -> Iterator[Serve]:
    builder = ParallelInference.Builder(model).inference_mode(mode).devices(["cpu"])
    with builder.build() as server:
        yield server.output


CONTENDERS: dict[str, Callable[[nn.Module], Any]] = {
    LOCKED: _locked,
    UNLOCKED: contextlib.nullcontext,
    **{mode.name: partial(_served, mode) for mode in InferenceMode},
}


def _load(serve: Serve, model: nn.Module, callers: int, seconds: float) -> dict[str, float]:
    """The same threads warm up first: each starts its own pool of torch threads."""
    samples = torch.randn(callers, 1, 28, 28)
    starts: list[float] = []
    barrier = threading.Barrier(callers, lambda: starts.append(time.perf_counter()), timeout=600)

    def call(sample: torch.Tensor) -> tuple[list[float], torch.Tensor]:
        torch.get_num_threads()  # This applies the count to a new thread.
        # Once for all of a thread's requests, so that it costs the plain model nothing.
        with torch.inference_mode():
            for length in (_WARM_UP_SHARE * seconds, seconds):
                barrier.wait()
                times, end = [time.perf_counter()], starts[-1] + length
                while len(times) == 1 or times[-1] < end:
                    answer = serve(sample)
                    times.append(time.perf_counter())
        return times, answer

    with ThreadPoolExecutor(callers) as pool:
        clocks, answers = zip(*pool.map(call, samples.split(1)), strict=True)
    with torch.inference_mode():
        torch.testing.assert_close(torch.cat(answers), model(samples), rtol=1e-3, atol=1e-4)
    waits = sorted(b - a for times in clocks for a, b in itertools.pairwise(times))
    return {
        "requests_per_second": len(waits) / (max(times[-1] for times in clocks) - starts[-1]),
        "median_ms": 1000 * statistics.median(waits),
        "p99_ms": 1000 * waits[int(0.99 * len(waits))],
    }


def _trial(name: str, model: nn.Module, callers: int, seconds: float, threads: int, _: int) -> Any:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with CONTENDERS[name](model) as serve:
            return {"threads": threads, **_load(serve, model, callers, seconds)}
    finally:
        torch.set_num_threads(before)


def _column(trials: Sequence[Any], figure: str = "requests_per_second") -> list[float]:
    return [trial[figure] for trial in trials]


def _best_threads(name: str, model: nn.Module, callers: int, seconds: float) -> int:
    cores = usable_cores()
    counts = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    trials = {str(n): partial(_trial, name, model, callers, seconds / 2, n) for n in counts}
    taken = report.interleave(trials, _TUNING_REPEATS)
    return max(counts, key=lambda count: statistics.median(_column(taken[str(count)])))


def _show(workload: str, taken: dict[str, list[Any]]) -> None:
    row = "{:<16}{:<9}{:<30}{:<24}{:<11}{}".format
    print(row(workload, "threads", "requests/s", "this / locked", "median ms", "99% ms"))
    for name, trials in taken.items():
        rates = _column(trials)
        ratio = "" if name == LOCKED else report.ratios(rates, _column(taken[LOCKED]))
        waits = (f"{statistics.median(_column(trials, f)):.2f}" for f in ("median_ms", "p99_ms"))
        print(row(name, trials[0]["threads"], report.spread(rates, ",.0f"), ratio, *waits))
    print(flush=True)


def run(names: Sequence[str], callers: int, repeats: int, seconds: float) -> dict[str, Any]:
    """With `seconds` at 0, nothing is tuned, and each caller sends one request."""
    figures = {}
    for workload in names:
        model, trials = workloads.make_model(workload).eval(), {}
        for name in CONTENDERS:
            threads = _best_threads(name, model, callers, seconds) if seconds else 1
            trials[name] = partial(_trial, name, model, callers, seconds, threads)
        figures[workload] = report.interleave(trials, repeats)
        _show(workload, figures[workload])
    return figures
