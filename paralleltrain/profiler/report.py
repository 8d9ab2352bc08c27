"""`Profile`: the workers' timings as figures, as text, and as a Chrome trace."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paralleltrain import checks
from paralleltrain.diagnostics import tables
from paralleltrain.diagnostics.timing import Operators, Phase, Timings, add_operator

SORTED_KEYS = ("total", "calls", "min", "max", "ave")
_OPERATORS_SHOWN = 20
# Below this share of the time, removing an overhead would hardly be noticed.
_NOTABLE_SHARE = 0.15

#: The phases of each overhead, what they are, and what shortens them.
_OVERHEADS = [
    (
        ["data"],
        "waiting for data",
        "Make batches cheaper to load: all workers load from a map-style DataLoader at once, and "
        "fastest from a TensorDataset. If loading is slow only at times, raise prefetch_buffer",
    ),
    (["exchange"], "the exchange", "Raise averaging_frequency"),
    (["encoding"], "the sync rule's encoding", "Raise averaging_frequency"),
    (
        ["waiting"],
        "waiting for other workers",
        "Raise averaging_frequency, even out the batches' sizes, and keep workers times "
        "threads_per_worker within the free cores",
    ),
    (
        ["caller"],
        "waiting for listeners, validation, checkpoints and the ends of epochs",
        "Set needs_weights = False or every_batches on listeners with on_round_end, and validate "
        "or save less often",
    ),
    (["optimizer"], "the optimizer", "Raise the batch size, or give the optimizer fused=True"),
]
_COMPUTING = (
    ["forward", "backward"],
    "the model's own forward and backward",
    "Raise workers or threads_per_worker if cores or GPUs are idle",
)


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
            "caller" (listeners, validation and checkpoints).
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
        self.bottleneck = _bottleneck(list(self.phases.values()))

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
            events.append(
                {"name": "thread_name", "ph": "M", "args": {"name": f"worker {worker}"}} | lane
            )
            for phase, start, stop in spans:
                times = {"ts": 1e6 * (start - zero), "dur": 1e6 * (stop - start)}
                events.append({"name": Phase(phase).name.lower(), "ph": "X", **lane, **times})
        file = checks.path("path", path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"traceEvents": events, "otherData": {"version": 1}}))

    def __repr__(self) -> str:
        rows = [
            [f"worker {worker}", *(f"{1000 * seconds:,.1f}" for seconds in own.values())]
            for worker, own in self.phases.items()
        ]
        parts = [
            f"{self.batches:,} batches in {self.seconds:.3g} s: {self.rate:,.0f} {self._unit}/s",
            tables.text([["ms", *(phase.name.lower() for phase in Phase)], *rows]),
        ]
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


def _operators(recorded: Sequence[Operators], sorted_key: str | None) -> list[Operator]:
    table: Operators = {}
    for name, figures in (item for each in recorded for item in each.items()):
        add_operator(table, name, figures)
    operators = [
        Operator(name, int(calls), total, least, most, total / calls)
        for name, (calls, total, least, most) in table.items()
    ]
    return sorted(operators, key=lambda each: -getattr(each, sorted_key) if sorted_key else 0)


def _bottleneck(workers: Sequence[Mapping[str, float]]) -> str:
    whole = sum(sum(own.values()) for own in workers)

    def share(cause: tuple[list[str], str, str]) -> float:
        return sum(own[name] for own in workers for name in cause[0]) / whole

    cause = max(_OVERHEADS, key=share)
    if share(cause) < min(_NOTABLE_SHARE, share(_COMPUTING)):
        cause = _COMPUTING
    return f"The bottleneck is {cause[1]}, at {share(cause):.0%} of the workers' time. {cause[2]}."
