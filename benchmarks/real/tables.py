"""The headline's arithmetic, and its tables. Every ratio is taken within one repeat."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks import report
from benchmarks.real import AS_WRITTEN, CONTENDERS, short

MEAN = "geometric mean"
#: By job and contender, the outcome of each repeat. That of a failed run has only an `error`.
Runs = Mapping[str, Mapping[str, Sequence[Mapping[str, Any]]]]


def speed_ups(runs: Runs, clock: str) -> dict[str, dict[str, list[float]]]:
    """By job and contender, and last the mean of each contender that has finished every job."""
    found: dict[str, dict[str, dict[int, float]]] = {job: {} for job in runs}
    for job, each in runs.items():
        for name, outcomes in each.items():
            pairs = enumerate(zip(each.get(AS_WRITTEN, ()), outcomes, strict=False))
            ratios = {at: a[clock] / b[clock] for at, (a, b) in pairs if clock in a and clock in b}
            if ratios and name != AS_WRITTEN:
                found[job][name] = ratios
    means = {}
    for name in _names(runs):
        column = [each.get(name, {}) for each in found.values()]
        if repeats := sorted(set.intersection(*map(set, column))):
            means[name] = {at: statistics.geometric_mean(c[at] for c in column) for at in repeats}
    return {
        row: {name: list(ratios.values()) for name, ratios in each.items()}
        for row, each in (found | {MEAN: means}).items()
    }


def markdown(results: Mapping[str, Any]) -> str:
    parts = [results["setup"]]
    if runs := results["runs"]:
        parts += ["Speed-up from start to exit, as median and range:", _speed(runs, "seconds")]
        if cold := results["cold"]:
            each = ", ".join(f"{job} {seconds:.0f} s" for job, seconds in cold.items())
            parts.append(
                "The compiled runs find torch.compile's disk cache warm. The untimed run that "
                f"warmed it, at scale {results['cold_scale']:g}, took from start to exit: {each}."
            )
        parts += ["Speed-up of training alone:", _speed(runs, "training")]
        parts += ["Scores on held-out data:", _scores(runs)]
        if notes := _notes(runs):
            parts.append("\n".join(notes))
    if results["startup"]:
        parts += ["Start-up:", _startup(**results["startup"])]
    return "\n\n".join(parts) + "\n"


def _names(runs: Runs) -> list[str]:
    return [name for name in CONTENDERS if any(name in each for each in runs.values())]


def _cell(values: Sequence[float], form: str) -> str:
    return report.spread(values, form) if values else "-"


def _figures(outcomes: Sequence[Mapping[str, Any]], key: str) -> list[Any]:
    return [each[key] for each in outcomes if key in each]


def _speed(runs: Runs, clock: str) -> str:
    names = [name for name in _names(runs) if name != AS_WRITTEN]
    rows = [["job", "as written, seconds", *(CONTENDERS[name] for name in names)]]
    for row, ratios in speed_ups(runs, clock).items():
        seconds = _figures(runs.get(row, {}).get(AS_WRITTEN, ()), clock)
        rows.append([row, _cell(seconds, ".1f"), *(_cell(ratios.get(n, ()), ".2f") for n in names)])
    return report.table(rows)


def _scores(runs: Runs) -> str:
    rows = [["job", "score", *(CONTENDERS[name] for name in _names(runs))]]
    for job, each in runs.items():
        metrics = [metric for found in each.values() for metric in _figures(found, "metric")]
        if metrics:
            title, form = ("loss", ".3f") if metrics[0] == "loss" else ("accuracy, %", ".1f")
            scores = (_figures(each.get(name, ()), "score") for name in _names(runs))
            rows.append([job, title, *(_cell(found, form) for found in scores)])
    return report.table(rows)


def _notes(runs: Runs) -> list[str]:
    notes = []
    for job, each in runs.items():
        for name, outcomes in each.items():
            said = []
            if counts := _figures(outcomes, "workers"):
                said.append(f"Workers at the end of each run: {', '.join(map(str, counts))}.")
            reasons = dict.fromkeys(filter(None, _figures(outcomes, "fallback")))
            said += [f"Fallback: {' '.join(reason.split())}" for reason in reasons]
            if errors := _figures(outcomes, "error"):
                said.append(f"Failed in {len(errors)} of {len(outcomes)} runs; see the JSON.")
            if said:
                notes.append(f"- {job}; {CONTENDERS[name]}. {' '.join(said)}")
    return notes


def _startup(seconds: Mapping[str, list[float]], milliseconds: Mapping[str, list[float]]) -> str:
    rows = [["short script", "seconds from start to exit", "over plain", "warm fit, ms"]]
    for way, title in short.WAYS.items():
        ratio = "-" if way == short.PLAIN else report.ratios(seconds[way], seconds[short.PLAIN])
        warm = _cell(milliseconds.get(way, ()), ".1f")
        rows.append([title, _cell(seconds[way], ".2f"), ratio, warm])
    return report.table(rows)
