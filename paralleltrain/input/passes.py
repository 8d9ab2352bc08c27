"""The passes over the data that fits have begun and not finished."""

from typing import Any

from paralleltrain.input.cursor import Cursor

_MOST_KEPT = 16


class UnfinishedPasses:
    """Finds a pass again by the identity of its data. The least recently used one goes first."""

    def __init__(self) -> None:
        self._cursors: dict[int, Cursor] = {}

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
