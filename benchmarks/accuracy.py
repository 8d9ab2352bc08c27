"""Seconds until the model reaches its target on held-out data, with the settings of `search`."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import report, search, tasks
from benchmarks.contenders import OURS, Contenders
from benchmarks.runs import Run

#: For each task and contender, and in it for each seed: `seconds` (None if it never got there),
#: `samples`, and the `curve` of [steps, seconds, score].
Results = dict[str, dict[str, list[dict[str, Any]]]]

# Of the horizon, after which a run has failed.
_PATIENCE = 2
# Shorter runs are timed again, several times and without the pauses for scoring.
_SHORT_SECONDS, _RETIMINGS = 3.0, 5


def run(
    contenders: Contenders,
    names: Sequence[str],
    peers: Sequence[str],
    source: tasks.Source,
    seeds: int,
    settings_file: Path,
    ours: str = OURS,
) -> Results:
    results, found = {}, json.loads(settings_file.read_text())["tasks"]
    for task in names:
        if (reason := _why_not(found.get(task), contenders.workers, source)) is not None:
            print(f"{task} is left out: {reason}.\n", flush=True)
            continue
        runs = {
            n: _run_for(n, task, found[task], contenders.workers, source) for n in (ours, *peers)
        }
        trials = {name: partial(_trial, contenders, name, each) for name, each in runs.items()}
        results[task] = report.interleave(trials, seeds)
        if not source.quick:
            _time_again(contenders, runs, results[task])
        print(table(task, results[task], {}), end="\n\n", flush=True)
    return results


def _why_not(settings: Mapping[str, Any] | None, workers: int, source: tasks.Source) -> str | None:
    if settings is None or settings["workers"] != workers:
        return f"it has no settings for {workers} workers. Run `search` first"
    if "text" in settings and not source.quick and settings["text"] != search.text_digest(source):
        return "its target is for another text. Give that as --text, or run `search` on yours"
    return None


def _run_for(name: str, task: str, found: Any, workers: int, source: tasks.Source) -> Run:
    settings, target = found[search.family_of(name)], found["target"]
    if source.quick:
        settings, target = settings | {"period": 2, "horizon": 2}, -math.inf
    steps = -(-_PATIENCE * settings["horizon"] // settings["period"]) * settings["period"]
    return Run(task, source, workers, steps, target=target, **settings)


def _trial(contenders: Contenders, name: str, run: Run, seed: int) -> dict[str, Any]:
    outcome = contenders.train(name, replace(run, seed=seed))
    steps, seconds, score = outcome.curve[-1]
    return {
        "seconds": seconds if score >= run.target else None,
        "samples": steps * run.samples_per_step,
        "curve": outcome.curve,
    }


def _time_again(contenders: Contenders, runs: Mapping[str, Run], found: Mapping[str, Any]) -> None:
    def seconds(name: str, seed: int, steps: int, _: int) -> float:
        outcome = contenders.train(name, replace(runs[name], seed=seed, steps=steps, target=None))
        if outcome.score < runs[name].target:
            raise RuntimeError(f"{name} did not repeat its run for seed {seed}.")
        return outcome.seconds

    for seed, ours in enumerate(next(iter(found.values()))):
        if (ours["seconds"] or math.inf) < _SHORT_SECONDS:
            reached = {name: each[seed] for name, each in found.items() if each[seed]["seconds"]}
            trials = {
                n: partial(seconds, n, seed, each["curve"][-1][0]) for n, each in reached.items()
            }
            for name, times in report.interleave(trials, _RETIMINGS).items():
                reached[name]["seconds"] = statistics.median(times)


def seconds_of(seeds: Sequence[Mapping[str, Any]], start: float = 0.0) -> list[float]:
    return [start + (each["seconds"] or math.inf) for each in seeds]


def table(task: str, found: Mapping[str, Any], starts: Mapping[str, Sequence[float]]) -> str:
    """`starts` has the seconds from launching a script to its first step, where they are known."""
    first = next(iter(found))  # Ours.
    rows = [
        [task, "samples", "seconds, warm", f"this / {first}", "with start-up", f"this / {first}"]
    ]
    for name, seeds in found.items():
        row = [name, f"{statistics.median(each['samples'] for each in seeds):,.0f}"]
        row += _cells(seconds_of(seeds), seconds_of(found[first]))
        own, ours = (starts.get(each.partition(", ")[0]) for each in (name, first))
        if own and ours:
            cold = (
                seconds_of(s, statistics.median(t)) for s, t in ((seeds, own), (found[first], ours))
            )
            row += _cells(*cold)
        rows.append(row + [""] * (6 - len(row)))
    return report.table(rows if starts else [row[:4] for row in rows])


def _cells(seconds: Sequence[float], ours: Sequence[float]) -> list[str]:
    return [report.spread(seconds, ".3g"), report.ratios(seconds, ours)]
