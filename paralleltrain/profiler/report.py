"""`Profile`: the workers' timings as figures, as text, and as a Chrome trace."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paralleltrain import checks
from paralleltrain.diagnostics import tables
from paralleltrain.diagnostics.timing import Operators, Phase, Timings, add_operator
from paralleltrain.profiler.bottleneck import bottleneck
from paralleltrain.system.writing import replacing

SORTED_KEYS = ("total", "calls", "min", "max", "ave")
_OPERATORS_SHOWN = 20


class Operator(NamedTuple):
    """Seconds within one of torch's operators, without those it calls, over all workers."""

    name: str
    calls: int
    total: float
    min: float
    max: float
    ave: float


class Profile:
    """What a Profiler measured. `print` it for the whole report.

    Attributes:
        phases: For each worker that had a timed batch, its seconds in "data", "forward",
            "backward", "optimizer", "encoding", "exchange", "waiting" (for other workers) and
            "caller" (listeners, validation and checkpoints). Your own process counts as worker 0.
        batches: How many were timed, on all workers together.
        seconds: How long they took.
        rate: Samples per second, or whatever `batch_weight` counts.
        operators: In the order of `sorted_key`.
        bottleneck: A sentence that names it, and what to change.
    """

    def __init__(
        self,
        timings: Mapping[int, Sequence[Timings]],
        recorded: Sequence[Operators],
        sorted_key: str | None,
        unit: str,
        *,
        is_synchronous: bool = False,
        fallback: str | None = None,
    ) -> None:
        self._timings = {worker: list(timings[worker]) for worker in sorted(timings)}
        self._unit = unit
        every = [each for own in self._timings.values() for each in own]
        self.phases = {
            worker: {p.name.lower(): sum(each.seconds[p] for each in own) for p in Phase}
            for worker, own in self._timings.items()
        }
        self.batches = sum(each.batches for each in every)
        self.seconds = max(sum(own.values()) for own in self.phases.values())
        self.rate = sum(each.weight for each in every) / self.seconds
        self.operators = _operators(recorded, sorted_key)
        self._in_process = sum(each.batches for each in every if each.in_process)
        self.bottleneck = bottleneck(
            list(self.phases.values()),
            is_synchronous=is_synchronous,
            in_process=2 * self._in_process > self.batches,
            fallback=fallback,
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the phases as a Chrome trace, with a lane for each worker."""
        lanes = {
            worker: [span for each in own for span in each.spans]
            for worker, own in self._timings.items()
        }
        zero = min(start for spans in lanes.values() for _, start, _ in spans)
        events: list[dict[str, Any]] = []
        for worker, spans in lanes.items():
            lane = {"pid": 0, "tid": worker}
            name = {"name": self._label(worker)}
            events.append({"name": "thread_name", "ph": "M", "args": name} | lane)
            for phase, start, stop in spans:
                times = {"ts": 1e6 * (start - zero), "dur": 1e6 * (stop - start)}
                events.append({"name": Phase(phase).name.lower(), "ph": "X", **lane, **times})
        file = checks.path("path", path)
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as partial:
            partial.write_text(json.dumps({"traceEvents": events, "otherData": {"version": 1}}))

    def __repr__(self) -> str:
        rows = [
            [self._label(worker), *(f"{1000 * seconds:,.1f}" for seconds in own.values())]
            for worker, own in self.phases.items()
        ]
        parts = [
            f"{self.batches:,} batches in {self.seconds:.3g} s: {self.rate:,.0f} {self._unit}/s",
            tables.text([["ms", *(phase.name.lower() for phase in Phase)], *rows]),
        ]
        if 0 < self._in_process < self.batches:
            parts.append(f"Worker 0 includes {self._in_process:,} batch(es) in your own process.")
        if self.operators:
            rows = [
                [each.name, f"{each.calls:,}", *(f"{1000 * seconds:,.3f}" for seconds in each[2:])]
                for each in self.operators[:_OPERATORS_SHOWN]
            ]
            parts.append(tables.text([["operator, ms", *Operator._fields[1:]], *rows]))
            parts.append(
                "Recording operators slows short steps; operators=False gives truer phases."
            )
        return "\n\n".join([*parts, self.bottleneck])

    def _label(self, worker: int) -> str:
        return "your process" if self._in_process == self.batches else f"worker {worker}"


def _operators(recorded: Sequence[Operators], sorted_key: str | None) -> list[Operator]:
    table: Operators = {}
    for name, figures in (item for each in recorded for item in each.items()):
        add_operator(table, name, figures)
    operators = [
        Operator(name, int(calls), total, least, most, total / calls)
        for name, (calls, total, least, most) in table.items()
    ]
    return sorted(operators, key=lambda each: -getattr(each, sorted_key) if sorted_key else 0)
