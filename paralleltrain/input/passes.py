"""The passes over the data: those that are unfinished, and what the next one begins from."""

from collections.abc import Callable, Mapping
from typing import Any

from paralleltrain.input import positions
from paralleltrain.input.cursor import Cursor
from paralleltrain.input.epochs import Epochs
from paralleltrain.input.positions import DataPosition
from paralleltrain.input.seeds import ContinuedRandom, PrivateRandom
from paralleltrain.metrics.accumulator import MetricAccumulator

_MOST_KEPT = 16


class Passes:
    """Finds a pass again by the identity of its data. The least recently used one goes first."""

    def __init__(self) -> None:
        self._cursors: dict[int, Cursor] = {}
        self.epochs = Epochs()
        #: None if each pass draws from a seed of its own, which follows from the run's.
        self.random: ContinuedRandom | None = None

    def find(self, data: Any) -> Cursor | None:
        cursor = self._cursors.pop(id(data), None)
        if cursor is not None:
            self._cursors[id(data)] = cursor
        return cursor

    def add(self, cursor: Cursor) -> None:
        self._cursors[id(cursor.data)] = cursor
        if len(self._cursors) > _MOST_KEPT:
            self.discard(next(iter(self._cursors.values())))

    def discard(self, cursor: Cursor) -> None:
        self._cursors.pop(id(cursor.data), None)
        cursor.close()
        self.epochs.end_pass(cursor.data)
        if self.random is not None:
            self.random.end_pass(cursor.random)

    def clear(self) -> None:
        for cursor in list(self._cursors.values()):
            self.discard(cursor)

    def after_failure(self, cursor: Cursor, failed_position: int | None) -> None:
        """A worker raised at a batch, or (None) reading did: never offer that batch for ever."""
        if cursor.is_one_shot:
            if failed_position is not None:
                cursor.drop(failed_position)
        elif failed_position is None or not cursor.index_lists:
            # Buffered batches are copies, which would not show a repair of the data.
            self.discard(cursor)

    def stored(self, data: Any, cursor: Cursor | None) -> dict[str, Any]:
        """As checkpoints hold it: the position of `cursor`, or else in `data`."""
        cursor = cursor or self.find(data)
        return {
            "order": cursor.order_state if cursor else positions.order_state(data),
            "pass": cursor.stored_position() if cursor else None,
            "trained": vars(cursor.trained) if cursor else None,
            "epochs": self.epochs.stored(data),
            "random": self.random and self.random.stored(cursor.random if cursor else None),
        }

    def restore(
        self,
        saved: Mapping[str, Any],
        data: Any,
        open_pass: Callable[[DataPosition, PrivateRandom | None], Cursor],
    ) -> None:
        start = DataPosition.from_stored(saved["pass"]) if saved["pass"] else None
        cursor, by_user = self.find(data), self.epochs.set_by_user(data)
        # A stream's buffered batches cannot be read again.
        if cursor is not None and not (cursor.is_one_shot or cursor.is_at(start)):
            self.discard(cursor)
            cursor = None
        if cursor is None:
            positions.set_order_state(data, saved["order"])
            self.epochs.restore(data, saved.get("epochs", {}), by_user, start is not None)
            # A run goes on drawing as it began.
            random = self.random = ContinuedRandom() if saved.get("random") else None
            own = random.restore(saved["random"]) if random else None
            cursor = start and open_pass(start, own)
        if cursor is not None and start is not None:
            cursor.trained = MetricAccumulator(**saved["trained"])
