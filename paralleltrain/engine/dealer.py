"""Dealing a pass's batches to the slots in turn, no further ahead than the prefetch buffer."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from paralleltrain.engine.feed import Batch, Cursor
from paralleltrain.engine.messages import Step
from paralleltrain.engine.pool import Pool
from paralleltrain.errors import DataError

# Batches ahead per worker, by default. Tickets are tiny, and more of them mean fewer messages.
_DEFAULT_TICKETS = 64
_DEFAULT_BATCHES = 8


class Dealer:
    """At most `prefetch` batches are read beyond the one that each worker is busy with."""

    def __init__(self, pool: Pool, cursor: Cursor, prefetch: int | None) -> None:
        self._pool = pool
        self._cursor = cursor
        self._workers = pool.placement.workers
        if prefetch is None:
            prefetch = self._workers * (_DEFAULT_TICKETS if cursor.tickets else _DEFAULT_BATCHES)
        self._room = prefetch + self._workers

    def __enter__(self) -> "Dealer":
        return self

    def __exit__(self, *_: object) -> None:
        self._cursor.pause()

    def batches(self, most: float, max_samples: Callable[[], float]) -> Iterator[Batch]:
        """The batches that can be dealt now, having read no more than `most` ahead."""
        if self._room <= 0:
            return
        cursor, timeout = self._cursor, self._pool.placement.timeout_seconds
        cursor.read_ahead(int(min(self._room, most)), self._pool.wake)
        while self._room > 0 and (batch := cursor.take(max_samples())) is not None:
            self._room -= 1
            yield batch
        if cursor.stalled_seconds > timeout:
            raise DataError(
                f"The data timed out: it gave no batch for more than {timeout:g} s. "
                "If one batch can take that long, raise timeout(seconds)."
            )

    def all_batches(self) -> Iterator[Batch]:
        return self.batches(math.inf, lambda: math.inf)

    @property
    def slot(self) -> int:
        """The slot for the batch taken last: step k of a pass goes to worker k mod W."""
        return (self._cursor.position - 1) % self._workers

    def post(self, batch: Batch, settings: Any = None, timed: bool = False) -> None:
        position = self._cursor.position - 1
        step = Step(position, self._cursor.seed_at(position), batch.content, settings, timed)
        self._pool.post(self.slot, step)

    def note_done(self, steps: int) -> None:
        self._room += steps
