"""Samples per second, for paralleltrain and its peers, in interleaved trials."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from benchmarks import loops, report, tasks, workloads
from benchmarks.contenders import OURS, Contenders
from benchmarks.runs import Run

#: For each task and contender, the samples/s of each repeat.
Results = dict[str, dict[str, list[float]]]

# Ours and the limit are close, and so get longer trials than the peers.
_PEERS_SHARE = 0.3


def run(
    contenders: Contenders,
    names: Sequence[str],
    peers: Sequence[str],
    source: tasks.Source,
    repeats: int,
    seconds: float,
) -> Results:
    results: Results = {}
    for task in names:
        short = Run(task, source, contenders.workers, steps=workloads.AVERAGING_FREQUENCY)
        runs = dict.fromkeys((OURS, loops.LIMIT), sized(contenders, loops.LIMIT, short, seconds))
        runs |= {name: sized(contenders, name, short, seconds * _PEERS_SHARE) for name in peers}
        trials = {name: partial(rate, contenders, name, each) for name, each in runs.items()}
        results[task] = report.interleave(trials, repeats)
        print(table(task, results[task]), end="\n\n", flush=True)
    return results


def sized(contenders: Contenders, name: str, run: Run, seconds: float) -> Run:
    """A run of whole rounds that takes the contender about so long."""
    for wanted in () if run.source.quick else (seconds / 10, seconds):
        rounds = run.steps / run.period * wanted / contenders.train(name, run).seconds
        run = replace(run, steps=run.period * max(round(rounds), 1))
    return run


def rate(contenders: Contenders, name: str, run: Run, _: int) -> float:
    return run.steps * run.samples_per_step / contenders.train(name, run).seconds


def table(task: str, rates: dict[str, list[float]]) -> str:
    rows = [[task, "samples/s", f"{OURS} / this"]]
    for name, values in rates.items():
        ratio = "" if name == OURS else report.ratios(rates[OURS], values)
        rows.append([name, report.spread(values, ",.0f"), ratio])
    return report.table(rows)
