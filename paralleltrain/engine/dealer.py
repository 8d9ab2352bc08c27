"""Dealing a pass's steps to the slots in turn, no further ahead than the prefetch buffer."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from paralleltrain.engine import pickling
from paralleltrain.engine.feed import Batch, Cursor
from paralleltrain.engine.messages import Step
from paralleltrain.engine.pool import Pool
from paralleltrain.engine.tickets import Fetcher
from paralleltrain.errors import DataError
from paralleltrain.transport import wire

# Batches ahead per worker, by default. Tickets are tiny, and more of them mean fewer messages.
_DEFAULT_TICKETS = 64
_DEFAULT_BATCHES = 8


class DealtStep(NamedTuple):
    """Consecutive batches that one worker trains on together."""

    #: Of the first.
    position: int
    batches: list[Batch]
    slot: int
    #: False if a limit has cut it short. Its rest then trains at the same learning rate.
    is_complete: bool


class Dealer:
    """At most `prefetch` batches are read beyond the step that each worker is busy with."""

    def __init__(
        self, pool: Pool, cursor: Cursor, prefetch: int | None, batches_per_step: int = 1
    ) -> None:
        self._pool = pool
        self._cursor = cursor
        self._workers = pool.size
        self.batches_per_step = batches_per_step
        if prefetch is None:
            each = _DEFAULT_TICKETS if cursor.tickets else _DEFAULT_BATCHES
            prefetch = self._workers * max(each, batches_per_step)
        #: In steps.
        self._room = prefetch // batches_per_step + self._workers

    def __enter__(self) -> "Dealer":
        return self

    def __exit__(self, *_: object) -> None:
        self._cursor.pause()

    def steps(
        self, max_batches: float = math.inf, max_samples: float = math.inf
    ) -> Iterator[DealtStep]:
        """The steps that can be dealt now, having read no further ahead than the limits."""
        if self._room <= 0:
            return
        cursor, size = self._cursor, self.batches_per_step
        # Every batch has a sample, so no more batches are needed than samples are left.
        cursor.read_ahead(int(min(self._room * size, max_batches, max_samples)), self._pool.wake)
        while self._room > 0:
            position = cursor.position
            batches = cursor.take(int(min(size - position % size, max_batches)), max_samples)
            if not batches:
                return self._check_stall()
            self._room -= 1
            max_batches -= len(batches)
            max_samples -= sum(each.samples for each in batches)
            is_complete = cursor.position % size == 0 or cursor.finished
            # Step k of a pass goes to worker k mod W.
            yield DealtStep(position, batches, position // size % self._workers, is_complete)

    def post(self, step: DealtStep, settings: Any = None, timed: bool = False) -> None:
        seed, contents = self._cursor.seed_at(step.position), [b.content for b in step.batches]
        self._pool.post(step.slot, Step(step.position, seed, contents, settings, timed))

    def note_done(self, steps: int) -> None:
        self._room += steps

    def collect_in_order(self, add: Callable[[Any], None]) -> None:
        """Deal the rest of the pass to a task. Batches with no result go back to the cursor."""
        cursor = self._cursor
        waiting: deque[Batch] = deque()
        arrived: dict[int, bytes] = {}
        try:
            while True:
                for step in self.steps():
                    waiting += step.batches
                    self.post(step)
                if cursor.finished and not waiting:
                    return
                for _, (_, steps, results) in self._pool.exchange():
                    self.note_done(steps)
                    arrived.update(results)
                while (first := cursor.position - len(waiting)) in arrived:
                    add(wire.decode(arrived.pop(first)))
                    waiting.popleft()
        finally:
            cursor.give_back(waiting)

    def first_batch(self) -> Any:
        """The next batch as a worker would load it, left in the buffer; None if there is none."""
        cursor = self._cursor
        while not (batches := cursor.take(1)) and not cursor.finished:
            cursor.read_ahead(1, self._pool.wake)
            self._check_stall()
            self._pool.exchange()
        cursor.give_back(batches)
        if not batches:
            return None
        content = batches[0].content
        if isinstance(content, bytes):
            return pickling.load_at_home(content)
        return Fetcher(cursor.data.dataset, cursor.data.collate_fn)(content)

    def _check_stall(self) -> None:
        timeout = self._pool.placement.timeout_seconds
        if self._cursor.reading_seconds > timeout:
            raise DataError(
                f"The data timed out: it gave no batch for more than {timeout:g} s. "
                "If one batch can take that long, raise timeout(seconds)."
            )
