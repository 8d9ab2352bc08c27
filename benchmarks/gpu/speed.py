"""Steps a second beside the plain loop, on one device or on more and more cores."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, RandomSampler

from benchmarks import report
from benchmarks.gpu import jobs
from paralleltrain import ParallelWrapper

PLAIN, WORKER, OWN_PROCESS = "plain loop", "1 worker", "model already there"
TARGET = 0.98
_SHORT_STEPS = 8


class Effort(NamedTuple):
    repeats: int
    #: Of one long trial of the plain loop.
    trial_seconds: float
    #: No pair of repeats begins after so long.
    race_seconds: float


class Race(NamedTuple):
    """For each contender and repeat, the seconds of a long call and of a short one."""

    steps: int
    long: dict[str, list[float]]
    short: dict[str, list[float]]

    def paces(self, name: str) -> list[float]:
        """Seconds a step. The difference of the two calls leaves out what a call costs as such."""
        pairs = zip(self.long[name], self.short[name], strict=True)
        return [(long - short) / (self.steps - _SHORT_STEPS) for long, short in pairs]

    def speeds(self, name: str) -> list[float]:
        return [a / b for a, b in zip(self.paces(PLAIN), self.paces(name), strict=True)]

    def fixed_seconds(self, name: str) -> list[float]:
        pairs = zip(self.short[name], self.paces(name), strict=True)
        return [short - _SHORT_STEPS * pace for short, pace in pairs]


def _fit(wrapper: ParallelWrapper, loader: DataLoader, steps: int) -> None:
    if reason := wrapper.fit(loader, None, max_batches=steps).fallback:
        raise SystemExit(f"The job fell back, so its speed would mislead: {reason}")


def _seconds(train: Callable[[int], None], steps: int, _: int = 0) -> float:
    began = time.perf_counter()
    train(steps)
    return time.perf_counter() - began


def _race(job: jobs.Job, device: str, builders: Mapping[str, Any], effort: Effort) -> Race:
    deadline = time.monotonic() + effort.race_seconds
    data = job.make_data(8 * job.batch_size)
    plain = jobs.PlainLoop(job.make_model(), job.precision, torch.device(device))

    def train_plainly(steps: int) -> None:
        batches = torch.randint(len(data), (steps, job.batch_size))
        plain.train([each.index_select(0, rows) for each in data.tensors] for rows in batches)

    with contextlib.ExitStack() as wrappers:
        trainers = {PLAIN: train_plainly}
        for name, builder in builders.items():
            # One long pass, as the end of each brings the model back to the host.
            order = RandomSampler(data, num_samples=1 << 40)
            loader = DataLoader(data, job.batch_size, sampler=order)
            trainers[name] = functools.partial(
                _fit, wrappers.enter_context(builder.build()), loader
            )
        for train in trainers.values():
            train(_SHORT_STEPS)
        pace = _seconds(train_plainly, _SHORT_STEPS) / _SHORT_STEPS
        steps = _SHORT_STEPS + max(round(effort.trial_seconds / pace), _SHORT_STEPS)
        race = Race(steps, {name: [] for name in trainers}, {name: [] for name in trainers})
        for repeat in range(effort.repeats):
            if repeat and repeat % 2 == 0 and time.monotonic() > deadline:
                break
            # Back and forth, so that a drift in the machine's speed favours no one.
            for name in list(trainers)[:: -1 if repeat % 2 else 1]:
                race.long[name].append(_seconds(trainers[name], steps))
                race.short[name].append(_seconds(trainers[name], _SHORT_STEPS))
    return race


def _print(title: str, race: Race) -> None:
    rows = [[title, "ms a step", "Speed ÷ plain", "Other seconds of a call"]]
    for name in race.long:
        milliseconds = report.spread([1000 * each for each in race.paces(name)], ".4g")
        speeds = "" if name == PLAIN else report.spread(race.speeds(name), ".3f")
        rows.append([name, milliseconds, speeds, report.spread(race.fixed_seconds(name), ".2f")])
    about = f"Medians and ranges of {len(race.long[PLAIN])} repeat(s) of {race.steps} steps."
    print(report.table(rows), about, sep="\n\n", end="\n\n", flush=True)


def on_one_device(named: Mapping[str, jobs.Job], device: str, effort: Effort) -> dict[str, Any]:
    torch.backends.cudnn.benchmark = True  # Workers take it over.
    results = {}
    for name, job in named.items():
        builders = {
            WORKER: jobs.builder(job.make_model(), job.precision).devices([device]).workers(1),
            OWN_PROCESS: jobs.builder(job.make_model().to(device), job.precision),
        }
        race = _race(job, device, builders, effort)
        _print(f"{name}, {job.precision}, batch {job.batch_size}", race)
        speed = statistics.median(race.speeds(WORKER))
        results[name] = race._asdict()
        if name in ("resnet50", "gpt2"):
            report.verdict(speed >= TARGET, f"{name} on a worker: {speed:.3f} of a plain loop")
    return results


def on_cores(counts: Sequence[int], effort: Effort, quick: bool) -> dict[str, Any]:
    """A worker for each core, beside one process with as many threads."""
    named = {"resnet": jobs.small_resnet(16, 64, 256), "gpt": jobs.small_gpt(256, 64, 64)}
    results = {}
    for count in counts:
        torch.set_num_threads(count)
        for name, job in ({"gpt": jobs.small_gpt()} if quick else named).items():
            builder = jobs.builder(job.make_model()).devices(["cpu"]).workers(count)
            race = _race(job, "cpu", {f"{count} workers": builder.threads_per_worker(1)}, effort)
            _print(f"{name} on {count} cores, batch {job.batch_size}", race)
            results[f"{name} {count}"] = race._asdict()
    return results
