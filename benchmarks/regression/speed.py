"""Samples per second beside a revision's, in interleaved trials. Run it on an idle machine."""

import contextlib
import dataclasses
import json
import subprocess
from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks import report, throughput
from benchmarks.regression import trees
from benchmarks.runs import Outcome, Run

_OURS, _THEIRS = "working tree", "revision"


class _Sides:
    """A process for each copy of the library. One waits, with its workers, while the other runs."""

    def __init__(self, processes: dict[str, subprocess.Popen[str]]) -> None:
        self._processes = processes

    def train(self, name: str, run: Run) -> Outcome:
        process = self._processes[name]
        print(json.dumps(dataclasses.asdict(run)), file=process.stdin, flush=True)
        if not (seconds := process.stdout.readline()):
            raise SystemExit(f"{run.task} failed in the {name}; see above.")
        return Outcome(run.steps, float(seconds))


@contextlib.contextmanager
def _started(commit: str) -> Iterator[_Sides]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    start = partial(trees.start, module="benchmarks.regression.trials", **pipes)
    with trees.exported(commit) as tree, start(tree) as theirs, start(trees.WORKING_TREE) as ours:
        yield _Sides({_THEIRS: theirs, _OURS: ours})


def run(commit: str, runs: Sequence[Run], repeats: int, seconds: float) -> None:
    """Print a row for each run, whose steps are first raised until it takes about `seconds`."""
    rows = [["samples/s", commit[:7], _OURS, f"{_OURS} / {commit[:7]}"]]
    with _started(commit) as sides:
        for short in runs:
            for name in (_THEIRS, _OURS):  # Workers start, and kernels compile, off the clock.
                sides.train(name, short)
            sized = throughput.sized(sides, _THEIRS, short, seconds)
            trials = {n: partial(throughput.rate, sides, n, sized) for n in (_THEIRS, _OURS)}
            rates = report.interleave(trials, repeats)
            ratio = report.ratios(rates[_OURS], rates[_THEIRS], ".3f")
            print(f"{short.task}: {ratio}", flush=True)
            rows.append([short.task, *(report.spread(r, ",.0f") for r in rates.values()), ratio])
    print(f"\n{report.table(rows)}\n\nEach cell is the median and the range of {repeats} repeats.")
