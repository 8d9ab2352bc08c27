"""Dispatching a pass's steps to the workers, no further ahead than the prefetch buffer."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from paralleltrain.driver.assignment import RoundRobin
from paralleltrain.errors import DataError
from paralleltrain.input.cursor import Batch, Cursor, UnsendableBatchError
from paralleltrain.input.indices import fetcher_for, packed
from paralleltrain.launch.pool import Pool
from paralleltrain.protocol.messages import OWN_PART, Step
from paralleltrain.serialization import wire

# Batches ahead per worker, by default. Index lists are tiny, and more of them mean fewer messages.
_DEFAULT_INDEX_LISTS = 256
_DEFAULT_INDEX_LISTS_OF_LARGE_BATCHES = 64
_LARGE_BATCH = 1024
_DEFAULT_BATCHES = 8
# Steps per worker in the first dispatch. Few, so that workers start at once; later ones grow.
_FIRST_STEPS = 16
_GROWTH = 4


class DispatchedStep(NamedTuple):
    """Consecutive batches that one worker trains on together."""

    #: Of the first.
    position: int
    batches: list[Batch]
    #: None if all workers share it, as under full_batch.
    rank: int | None
    #: False if a limit has cut it short. Its rest then trains at the same learning rate.
    is_complete: bool
    samples: int


class Dispatcher:
    """At most `prefetch` batches are read beyond the step that each worker is busy with.

    Args:
        splits: Each step goes to all workers, and not to one.
    """

    def __init__(
        self,
        pool: Pool,
        cursor: Cursor,
        prefetch: int | None,
        batches_per_step: int = 1,
        assigner: RoundRobin | None = None,
        splits: bool = False,
    ) -> None:
        cursor.background, cursor.copies_batches = prefetch != 0, True
        self._splits = splits
        self.pool = pool
        self.cursor = cursor
        self._assigner = assigner or RoundRobin(pool.size)
        #: The workers that share each step.
        self._sharers = pool.size if splits else 1
        self._batches_per_step = batches_per_step
        if prefetch is None:
            prefetch = pool.size // self._sharers * max(_default_prefetch(cursor), batches_per_step)
        #: In steps, each counted once for every worker that it goes to.
        self._capacity = prefetch // batches_per_step * self._sharers + pool.size
        self._reach = min(_FIRST_STEPS * pool.size, self._capacity)
        self._ahead = 0
        # Any other data set gets the very objects that its sampler gave.
        fetcher = fetcher_for(cursor.data) if cursor.index_lists else None
        self._packs_index_lists = fetcher is not None and fetcher.is_one_gather

    def __enter__(self) -> "Dispatcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.cursor.pause()

    def steps(
        self, max_batches: float = math.inf, max_samples: float = math.inf
    ) -> Iterator[DispatchedStep]:
        """The steps that can be dispatched now, having read no further ahead than the limits."""
        room = (int(min(self._reach, self._assigner.most_ahead)) - self._ahead) // self._sharers
        if room <= 0:
            return
        cursor, size = self.cursor, self._batches_per_step
        # Every batch has a sample, so no more batches are needed than samples are left.
        if cursor.reads_ahead:
            cursor.read_ahead(int(min(room * size, max_batches, max_samples)), self.pool.wake)
        for _ in range(room):
            position = cursor.position
            count = int(min(size - position % size, max_batches))
            if not cursor.reads_ahead:
                cursor.read_ahead(count, self.pool.wake)
            batches = cursor.take(count, max_samples)
            if not batches:
                return self._check_stall()
            samples = sum([each.samples for each in batches])
            self._ahead += self._sharers
            max_batches -= len(batches)
            max_samples -= samples
            is_complete = cursor.position % size == 0 or cursor.finished
            if self._splits:
                self._assigner.take_for_all()
            rank = None if self._splits else self._assigner.take(position // size)
            yield DispatchedStep(position, batches, rank, is_complete, samples)

    def post(
        self, step: DispatchedStep, settings: Mapping[int | None, Any], timed: bool = False
    ) -> None:
        """`settings` has what workers must change first, as `Schedule.dispatch` gives it."""
        batches = step.batches
        if self.cursor.index_lists and (prepare := self.cursor.prepare) is not None:
            batches = prepare(batches, step.position)
        try:
            contents: list[Any] = [each.for_worker() for each in batches]
        except UnsendableBatchError as error:
            error.position = step.position
            raise
        if self._packs_index_lists and batches is step.batches:
            contents = list(map(packed, contents))
        seed = self.cursor.seed_at(step.position)
        part = OWN_PART if self._splits else None
        command = Step(step.position, seed, contents, settings.get(step.rank), timed, part)
        if step.rank is not None:
            self.pool.post(step.rank, command)
        elif len(settings) <= 1:
            self.pool.post_to_all(command)
        else:
            for rank in range(self._sharers):
                self.pool.post(rank, command._replace(settings=settings.get(rank, settings[None])))

    def note_done(self, steps: int) -> None:
        self._ahead -= steps
        self._reach = min(self._reach + _GROWTH * steps, self._capacity)

    def collect_in_order(self, add: Callable[[Any], None]) -> None:
        """Dispatch the rest of the pass to a task. Batches with no result go back to the cursor."""
        cursor = self.cursor
        waiting: deque[Batch] = deque()
        #: By position and rank. A worker that had no part of a batch has an empty list.
        arrived: dict[int, dict[int, list[bytes]]] = defaultdict(dict)
        try:
            while True:
                for step in self.steps():
                    waiting += step.batches
                    self.post(step, {})
                if cursor.finished and not waiting:
                    return
                for rank, (_, steps, results) in self.pool.exchange():
                    self.note_done(steps)
                    for position, result in results:
                        arrived[position][rank] = result
                while len(arrived[first := cursor.position - len(waiting)]) == self._sharers:
                    for _, results in sorted(arrived.pop(first).items()):
                        for result in results:
                            add(wire.decode(result))
                    waiting.popleft()
        finally:
            cursor.give_back(waiting)

    def first_batch(self) -> Any:
        """The next batch as a worker would load it, left in the buffer; None if there is none."""
        cursor = self.cursor
        while not (batches := cursor.take(1)) and not cursor.finished:
            cursor.read_ahead(1, self.pool.wake)
            self._check_stall()
            self.pool.exchange()
        cursor.give_back(batches)
        return cursor.loaded(batches[0]) if batches else None

    def _check_stall(self) -> None:
        timeout = self.pool.placement.timeout_seconds
        if self.cursor.reading_seconds > timeout:
            raise DataError(
                f"The data timed out: it gave no batch for more than {timeout:g} s. "
                "If one batch can take that long, raise timeout(seconds)."
            )


def _default_prefetch(cursor: Cursor) -> int:
    if not cursor.index_lists:
        return _DEFAULT_BATCHES
    size = getattr(cursor.data.batch_sampler, "batch_size", None)
    is_large = not isinstance(size, int) or size >= _LARGE_BATCH
    return _DEFAULT_INDEX_LISTS_OF_LARGE_BATCHES if is_large else _DEFAULT_INDEX_LISTS
