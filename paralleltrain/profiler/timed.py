"""`Profiler`, which has the workers time some of a fit's batches."""

import logging
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from paralleltrain import checks
from paralleltrain.diagnostics.timing import Operators, Timings
from paralleltrain.errors import ParallelTrainError
from paralleltrain.listeners.base import Event, Listener
from paralleltrain.profiler.report import SORTED_KEYS, Profile

logger = logging.getLogger("paralleltrain")

_MOST_BATCHES_WITH_OPERATORS = 10_000


@dataclass
class Recording:
    """A Profiler as the driver sees it: what the workers are to time, and what they report."""

    #: The numbers of the fit's batches that are timed.
    batches: range
    operators: bool
    sync_gpu: bool
    #: The fit is run only to be timed, and is not part of a checkpointed run.
    is_trial: bool = False
    #: By worker.
    timings: dict[int, list[Timings]] = field(default_factory=dict)
    operator_tables: list[Operators] = field(default_factory=list)
    is_synchronous: bool = False
    fallback: str | None = None

    def check_skip(self, round_batches: int) -> None:
        if 0 < self.batches.start < round_batches:
            logger.warning(
                "The first round, which also compiles, has %d batches, and the profiler skips only "
                "%d. Raise first_batches_to_skip and max_batch_num.",
                round_batches,
                self.batches.start,
            )

    def window(self, trained: int) -> range:
        """The timed batches, numbered from the end of the `trained` ones."""
        return range(self.batches.start - trained, self.batches.stop - trained)

    def add(self, worker: int, timings: Timings) -> None:
        self.timings.setdefault(worker, []).append(timings)


class Profiler(Listener):
    """A listener that times each fit. Afterwards, `result` holds what it measured.

    Args:
        first_batches_to_skip: These train untimed, as the first steps also set things up.
        max_batch_num: Timing ends after this many batches, the skipped ones included.
            None times the whole fit.
        operators: Also time each of torch's operators, which slows short steps down.
        sorted_key: The operators' order, largest first: "total", "calls", "min", "max" or "ave".
            None keeps the order in which they first ran.
        unit: The name of what `batch_weight` counts, such as "frames".
        sync_gpu: Wait for the device at each change of phase, so that each is charged for its own
            kernels. Without this they count where the worker next has to wait for them.
    """

    def __init__(
        self,
        *,
        first_batches_to_skip: int = 20,
        max_batch_num: int | None = 120,
        operators: bool = True,
        sorted_key: str | None = "total",
        unit: str = "samples",
        sync_gpu: bool = True,
    ) -> None:
        first = checks.whole_number("first_batches_to_skip", first_batches_to_skip, 0)
        stop = checks.count_or_none("max_batch_num", max_batch_num) or sys.maxsize
        self.recording = Recording(
            range(first, stop),
            checks.flag("operators", operators),
            checks.flag("sync_gpu", sync_gpu),
        )
        self._sorted_key = sorted_key
        if sorted_key is not None:
            self._sorted_key = checks.choice("sorted_key", sorted_key, SORTED_KEYS)
        self._unit = checks.text("unit", unit)
        if first >= stop:
            raise ValueError(
                f"max_batch_num ({stop}) includes the first_batches_to_skip ({first}), "
                "and leaves none to time. Raise it, or skip fewer."
            )
        if operators and stop - first > _MOST_BATCHES_WITH_OPERATORS:
            raise ValueError(
                f"Operators are recorded for at most {_MOST_BATCHES_WITH_OPERATORS:,} batches, as "
                "each call takes memory. Lower max_batch_num, or pass operators=False."
            )

    @property
    def result(self) -> Profile:
        """What was measured in the last fit."""
        recording = self.recording
        timings, skipped = recording.timings, recording.batches.start
        if not any(each.batches for own in timings.values() for each in own):
            raise ParallelTrainError(
                f"No batch was timed, as no fit has gone beyond the {skipped} to skip. "
                "Train for longer with this listener, or lower first_batches_to_skip."
            )
        return Profile(
            timings,
            recording.operator_tables,
            self._sorted_key,
            self._unit,
            is_synchronous=recording.is_synchronous,
            fallback=recording.fallback,
        )

    def on_fit_start(self, event: Event) -> None:
        self.recording.timings, self.recording.operator_tables = {}, []
        self.recording.is_synchronous = event.wrapper.settings.training_mode.name == "SYNCHRONOUS"


def recording_among(listeners: Sequence[Any]) -> Recording | None:
    found = [each.recording for each in listeners if isinstance(each, Profiler)]
    if len(found) > 1:
        raise ValueError("A fit can have only one Profiler. Remove the others.")
    return found[0] if found else None


def profile(
    wrapper: Any, data: Iterable[Any], *, max_batch_num: int = 120, **options: Any
) -> Profile:
    """Train the wrapper's model on `max_batch_num` batches, and time them.

    The options are those of `Profiler`. The wrapper's listeners stay, but no checkpoint is taken.
    """
    most = checks.whole_number("max_batch_num", max_batch_num, 1)
    profiler, own = Profiler(max_batch_num=most, **options), wrapper.listeners
    profiler.recording.is_trial = True
    wrapper.set_listeners(*own, profiler)
    try:
        wrapper.fit(data, epochs=None, max_batches=most)
    finally:
        wrapper.set_listeners(*own)
    return profiler.result
