"""`Profiler`, which has the workers time some of a fit's batches."""

import logging
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from paralleltrain import checks
from paralleltrain.diagnostics.timing import Operators, Timings
from paralleltrain.errors import ParallelTrainError
from paralleltrain.listeners.base import Event, Listener
from paralleltrain.profiler.report import SORTED_KEYS, Profile

logger = logging.getLogger("paralleltrain")

_MOST_BATCHES_WITH_OPERATORS = 10_000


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
        self._first = checks.whole_number("first_batches_to_skip", first_batches_to_skip, 0)
        self._stop = checks.count_or_none("max_batch_num", max_batch_num) or sys.maxsize
        self._operators = checks.flag("operators", operators)
        self._sorted_key = sorted_key
        if sorted_key is not None:
            self._sorted_key = checks.choice("sorted_key", sorted_key, list(SORTED_KEYS))
        self._sync_gpu = checks.flag("sync_gpu", sync_gpu)
        self._unit = checks.text("unit", unit)
        if self._first >= self._stop:
            raise ValueError(
                f"max_batch_num ({self._stop}) includes the first_batches_to_skip ({self._first}), "
                "and leaves none to time. Raise it, or skip fewer."
            )
        if operators and self._stop - self._first > _MOST_BATCHES_WITH_OPERATORS:
            raise ValueError(
                f"Operators are recorded for at most {_MOST_BATCHES_WITH_OPERATORS:,} batches, as "
                "each call takes memory. Lower max_batch_num, or pass operators=False."
            )
        self._timings: dict[int, list[Timings]] = {}
        self._recorded: list[Operators] = []
        #: The fit is run only to be timed, and is not part of a checkpointed run.
        self._is_a_trial = False

    @property
    def result(self) -> Profile:
        """What was measured in the last fit."""
        if not any(each.batches for own in self._timings.values() for each in own):
            raise ParallelTrainError(
                f"No batch was timed, as no fit has gone beyond the {self._first} to skip. "
                "Train for longer with this listener, or lower first_batches_to_skip."
            )
        return Profile(self._timings, self._recorded, self._sorted_key, self._unit)

    def on_fit_start(self, event: Event) -> None:
        self._timings, self._recorded = {}, []

    def _check_skip(self, round_batches: int) -> None:
        if 0 < self._first < round_batches:
            logger.warning(
                "The first round, which also compiles, has %d batches, and the profiler skips only "
                "%d. Raise first_batches_to_skip and max_batch_num.",
                round_batches,
                self._first,
            )

    def _add_operators(self, recorded: list[Operators]) -> None:
        self._recorded = recorded

    def _window(self, trained: int) -> range:
        return range(self._first - trained, self._stop - trained)

    def _add(self, slot: int, timings: Timings) -> None:
        self._timings.setdefault(slot, []).append(timings)


def profiler_among(listeners: Sequence[Any]) -> Profiler | None:
    found = [each for each in listeners if isinstance(each, Profiler)]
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
    profiler._is_a_trial = True
    wrapper.set_listeners(*own, profiler)
    try:
        wrapper.fit(data, epochs=None, max_batches=most)
    finally:
        wrapper.set_listeners(*own)
    return profiler.result
