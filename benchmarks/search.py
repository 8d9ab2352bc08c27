"""The search for each task's learning rate, period and horizon, which `accuracy` then uses.

Contenders that do the same mathematics form a family, and share one search. Every family begins
at the same rate, doubles or halves it while that helps, and then finds the horizon at which a
whole run ends just above the target.
"""

import hashlib
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import loops, tasks
from benchmarks.contenders import DEFAULT, OURS, TUNED, Contenders, name_of, peer_of
from benchmarks.runs import Run

SETTINGS = Path(__file__).with_name("settings.json")
JOINED, LOCAL = "joined batch", "local steps"
#: Who runs a family's search.
_SEARCHERS = {
    JOINED: name_of(loops.ONE_PROCESS, TUNED),
    LOCAL: name_of(loops.AVERAGER, TUNED),
    OURS: OURS,
}
#: The first rate and horizon, the periods to try, and the seeds that each trial is a mean of.
#: Where a round costs little beside its steps, there is one period, and we take the peers' search.
_STARTS = {
    "small": (0.008, 400, (4, 8, 16, 32), 5),
    "mlp": (0.002, 560, (4, 16), 1),
    "cnn": (0.004, 600, (4,), 1),
    "lstm": (0.008, 700, (4,), 1),
    tasks.TRANSFORMER: (0.008, 0, (4,), 1),
}
_FIRST_SEED = 100  # Apart from those of the race.
#: How far above the target a whole run should end, so that most seeds reach it before the end.
_MARGIN, _TEXT_MARGIN = 0.15, 0.01
_OTHER_HORIZON, _MOST_TRIES = 1.4, 4
_TEXT_SECONDS, _SHORTER = 120, 4


def family_of(name: str) -> str:
    if name == OURS:
        return OURS
    return JOINED if peer_of(name) in (loops.ONE_PROCESS, loops.DDP, DEFAULT) else LOCAL


def text_digest(source: tasks.Source) -> str | None:
    return source.text and hashlib.sha256(tasks.read_text(source.text).encode()).hexdigest()


def run(contenders: Contenders, names: Sequence[str], source: tasks.Source, path: Path) -> Any:
    found = json.loads(path.read_text()) if path.exists() else {"version": 1, "tasks": {}}
    for task in names:
        found["tasks"][task] = _Search(contenders, task, source).run()
        path.write_text(json.dumps(found, indent=2) + "\n")
    return found["tasks"]


class _Search:
    def __init__(self, contenders: Contenders, task: str, source: tasks.Source) -> None:
        rate, horizon, self._periods, self._seeds = _STARTS[task]
        if source.quick:
            horizon, self._periods, self._seeds = 4, self._periods[:1], 1
        self._contenders = contenders
        self._first = Run(task, source, contenders.workers, 0, rate=rate, horizon=horizon)
        self._trials: dict[tuple[str, Run], tuple[float, float]] = {}

    def run(self) -> dict[str, Any]:
        first = self._first
        if first.task == tasks.TRANSFORMER:
            return self._run_on_text()
        target = tasks.TARGETS[first.task]
        families = {JOINED: self._fastest(JOINED, first, target, self._periods[:1])}
        families[LOCAL] = families[OURS] = self._fastest(LOCAL, first, target, self._periods)
        if len(self._periods) > 1:
            families[OURS] = self._fastest(OURS, first, target, self._periods)
        return {"target": target, "workers": first.workers, **families}

    def _run_on_text(self) -> dict[str, Any]:
        """The target is what one process reaches in two minutes.

        Rates are tried on shorter runs, and the horizon lies on the line through both lengths.
        """
        first, (period,) = self._first, self._periods
        steps = first.horizon or self._steps_in(_TEXT_SECONDS)
        found: dict[str, Any] = {"text": text_digest(first.source), "workers": first.workers}
        for family in (JOINED, LOCAL):
            short = self._best_rate(
                family, replace(first, period=period, horizon=steps // _SHORTER)
            )
            early, late = (
                self._trial(family, replace(short, horizon=n))[0] for n in (short.horizon, steps)
            )
            missing = found.setdefault("target", round(late, 4)) + _TEXT_MARGIN - late
            factor = _SHORTER ** min(missing / max(late - early, _TEXT_MARGIN), 1)
            found[family] = {"rate": short.rate, "period": period, "horizon": round(steps * factor)}
        return found | {OURS: found[LOCAL]}

    def _fastest(self, family: str, first: Run, target: float, periods: Sequence[int]) -> Any:
        options = []
        for period in periods:
            first = self._best_rate(family, replace(first, period=period))
            horizon = self._horizon(family, first, target + _MARGIN)
            seconds = self._trial(family, first)[1] * horizon / first.horizon
            options.append((seconds, {"rate": first.rate, "period": period, "horizon": horizon}))
        return min(options, key=lambda each: each[0])[1]

    def _best_rate(self, family: str, run: Run) -> Run:
        for factor in (2, 0.5):
            for _ in range(0 if run.source.quick else _MOST_TRIES):
                other = replace(run, rate=run.rate * factor)
                if not self._trial(family, other)[0] > self._trial(family, run)[0]:
                    break
                run = other
        return run

    def _horizon(self, family: str, run: Run, wanted: float) -> int:
        """Between two runs that end on either side of `wanted`, by the logarithm of the steps."""
        score = self._trial(family, run)[0]
        factor = _OTHER_HORIZON if score < wanted else 1 / _OTHER_HORIZON
        for _ in range(1 if run.source.quick else _MOST_TRIES):
            other = replace(run, horizon=round(run.horizon * factor))
            reached = self._trial(family, other)[0]
            if (reached < wanted) != (score < wanted):
                return math.ceil(run.horizon * factor ** ((wanted - score) / (reached - score)))
            run, score = other, reached
        return run.horizon

    def _trial(self, family: str, run: Run) -> tuple[float, float]:
        """The score and the seconds of a whole run."""
        run = replace(run, steps=-(-run.horizon // run.period) * run.period)
        key = (family, replace(run, steps=0, period=0) if family == JOINED else run)
        if key not in self._trials:
            runs = (replace(run, seed=_FIRST_SEED + seed) for seed in range(self._seeds))
            outcomes = [self._contenders.train(_SEARCHERS[family], each) for each in runs]
            score = statistics.mean(each.score for each in outcomes)
            seconds = statistics.median(each.seconds for each in outcomes)
            self._trials[key] = score, seconds
            print(
                f"{run.task}, {family}: rate {run.rate:g}, period {run.period}, {run.horizon} "
                f"steps: score {score:.4g} in {seconds:.3g} s",
                flush=True,
            )
        return self._trials[key]

    def _steps_in(self, seconds: float) -> int:
        probe = replace(self._first, steps=200, horizon=200)
        return round(seconds * 200 / self._contenders.train(_SEARCHERS[JOINED], probe).seconds)
