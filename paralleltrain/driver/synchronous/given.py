"""Batches that the user hands over, one step's at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from paralleltrain.driver.synchronous.late_steps import LateSteps
from paralleltrain.input.batches import Loaded
from paralleltrain.input.cursor import Batch, Cursor


class GivenBatches(Cursor):
    """A pass that has no end, and nothing to read."""

    def __init__(self, seed: int, position: int, batches_per_step: int, splitter: Any) -> None:
        # Without the user's marks, it would refuse batches that the driver can still train on.
        splitter = splitter if splitter and splitter.marks is not None else None
        super().__init__(iter(()), seed, index_lists=False, splitter=splitter)
        self.position, self._size = position, batches_per_step
        #: Of steps on a device in the driver. They stay unconfirmed beyond their segments.
        self.late: LateSteps | None = None

    def offer(self, batches: Sequence[Any]) -> int:
        """Make these the next step's, and return their number of samples."""
        # Steps begin at multiples of their size, and only a pass's last may be short.
        self.position = math.ceil(self.position / self._size) * self._size
        self._exhausted = len(batches) < self._size
        self._ready.extend(Batch.of(Loaded(each), self.splitter, copy=False) for each in batches)
        return sum([each.samples for each in self._ready])

    @property
    def is_waiting(self) -> bool:
        """Whether the offered batches have yet to be trained."""
        return bool(self._ready)

    def read_ahead(self, count: int, on_ready: Callable[[], None]) -> None:
        pass

    def confirm(self) -> None:
        """Wait for the device, and raise for any step that has failed there."""
        if (late := self.late) is not None:
            self.late = None
            late.confirm(0)
