"""One pass over the data, read a bounded way ahead."""

import contextlib
import logging
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from paralleltrain.checks import describe
from paralleltrain.compat.openmp import on_one_thread
from paralleltrain.errors import DataError
from paralleltrain.input import positions
from paralleltrain.input.batches import Loaded, count_samples, split_batch
from paralleltrain.input.indices import Fetcher, sampler_batches
from paralleltrain.input.positions import DataPosition
from paralleltrain.input.prefetcher import Prefetcher
from paralleltrain.input.seeds import PrivateRandom, derive_seed
from paralleltrain.input.splitting import Splitter
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.serialization import pickling

logger = logging.getLogger("paralleltrain")


class UnsendableBatchError(DataError):
    """Only the driver can train on it."""

    position: int | None = None


class Batch(NamedTuple):
    """A batch that waits to be trained: its indices in the data set, its pickle, or itself."""

    samples: int
    content: list[Any] | bytes | Loaded
    #: Which of the data's batches it is, and how many samples have been cut off its front.
    place: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, batch: Any, splitter: Splitter | None, copy: bool) -> "Batch":
        """A `copy` is safe from an iterable that fills the same tensor again for its next batch."""
        samples = splitter.count(batch) if splitter else count_samples(batch)
        if copy:
            with contextlib.suppress(TypeError, pickle.PicklingError):  # `pickled` says why.
                return cls(samples, pickling.dump_copy(batch))
        return cls(samples, Loaded(batch))

    def pickled(self) -> list[Any] | bytes:
        """Its content, for a worker."""
        if not isinstance(self.content, Loaded):
            return self.content
        try:
            return pickling.dump_copy(self.content.batch)
        except (TypeError, pickle.PicklingError) as error:
            raise UnsendableBatchError(
                f"A batch, {describe(self.content.batch)}, cannot be sent to a worker ({error}). "
                "Make batches of tensors, arrays and plain values."
            ) from error

    def unpickled(self) -> list[Any] | Loaded:
        """Its content, for the driver."""
        if isinstance(self.content, bytes):
            return Loaded(pickling.load_in_driver(self.content))
        return self.content

    def split(self, count: int, splitter: Splitter | None) -> tuple["Batch", "Batch"]:
        if isinstance(content := self.unpickled(), list):
            head, tail = (Batch(len(p), p) for p in (content[:count], content[count:]))
        else:
            batch = content.batch
            sides = slice(count), slice(count, None)
            halves = (
                [splitter.cut(batch, self.samples, each) for each in sides]
                if splitter
                else split_batch(batch, count)
            )
            head, tail = (Batch.of(each, splitter, copy=True) for each in halves)
        number, cut = self.place
        return head._replace(place=self.place), tail._replace(place=(number, cut + count))


class Cursor(Prefetcher[Batch]):
    """A position in one pass over the data, with the batches that have been read beyond it.

    Args:
        index_lists: Read indices from a DataLoader's sampler, not batches.
        start: Where an earlier process left this pass.
        splitter: Under full_batch, what counts and cuts batches.
    """

    def __init__(
        self,
        data: Any,
        seed: int,
        *,
        index_lists: bool,
        start: DataPosition | None = None,
        splitter: Splitter | None = None,
    ) -> None:
        self._random = PrivateRandom(derive_seed(seed, "reader"))
        super().__init__("paralleltrain-prefetch", self._random)
        self.splitter = splitter
        self.data = data
        self.index_lists = index_lists
        self.position = start.position if start else 0
        #: What the pass has trained so far, over all the fits that shared it.
        self.trained = MetricAccumulator()
        self.length: int | None = None
        with contextlib.suppress(TypeError, NotImplementedError):
            self.length = len(data)
        self._seed = seed
        #: As it was before this pass drew from it.
        self.order_state = positions.order_state(data)
        self._start = start
        self._first_batch = start.first_batch if start else None
        #: Read in a thread, so that a slow iterable never holds up the driver.
        self.background = False
        #: False suits only a caller that has done with each batch before it reads the next.
        self.copies_batches = True
        with self._random, _as_data_error():
            self._iterator: Iterator[Any] = sampler_batches(data) if index_lists else iter(data)
        self.is_one_shot = self._iterator is data
        self._batches_read = 0
        #: The place of the next batch to enter the buffer. Guarded by the lock.
        self._next_place = (start.batches, start.samples) if start else (0, 0)

    def data_position(self) -> DataPosition:
        """Of the first batch that has not been taken."""
        with self._changed:
            place = self._ready[0].place if self._ready else self._next_place
        return DataPosition(
            self._seed, self.position, *place, self.length, self._first_batch, self.index_lists
        )

    def seed_at(self, position: int) -> int:
        # An odd stride gives every position of a pass a different seed.
        return (self._seed + position * 0x9E3779B1) % 2**32

    def read_ahead(self, count: int, on_ready: Callable[[], None]) -> None:
        """In the thread if there is one, and otherwise at once."""
        if self.background and not self.index_lists:
            return super().read_ahead(count, on_ready)
        self._wanted = count
        if self._should_read():
            with self._random, on_one_thread() if self.index_lists else contextlib.nullcontext():
                while self._should_read():
                    self._fill(count - len(self._ready))
            if not isinstance(self._error, Exception):  # Ctrl-C does not wait for its turn.
                self._raise_any_error()

    def take(self, count: int, max_samples: float = math.inf) -> list[Batch]:
        """The next `count` batches if all are ready; fewer at the end, or at `max_samples`.

        The rest of a batch that is cut stays in the buffer.
        """
        with self._lock:
            ready = self._ready
            if count == 1 and ready and ready[0].samples <= max_samples:  # The usual case.
                self._wanted -= 1
                self.position += 1
                return [ready.popleft()]
            is_short = len(ready) < count and not self._exhausted
            if is_short and sum(each.samples for each in ready) < max_samples:
                self._raise_any_error()
                return []
            batches: list[Batch] = []
            while ready and len(batches) < count and max_samples > 0:
                if ready[0].samples > max_samples:
                    try:
                        batch, ready[0] = ready[0].split(int(max_samples), self.splitter)
                    except DataError:
                        ready.extendleft(reversed(batches))
                        raise
                else:
                    batch = ready.popleft()
                batches.append(batch)
                max_samples -= batch.samples
            self._wanted -= len(batches)
            self.position += len(batches)
            return batches

    def loaded(self, batch: Batch) -> Any:
        """What a worker would make of it."""
        if isinstance(content := batch.unpickled(), Loaded):
            return content.batch
        return Fetcher(self.data.dataset, self.data.collate_fn)(content)

    def give_back(self, batches: Sequence[Batch]) -> None:
        """Return the batches taken last, untrained."""
        with self._changed:
            self._ready.extendleft(reversed(batches))
            self.position -= len(batches)

    def drop(self, position: int) -> None:
        """Forget the buffered batch at `position`."""
        with self._changed:
            if 0 <= position - self.position < len(self._ready):
                del self._ready[position - self.position]

    def pause(self) -> None:
        super().pause()
        self._random.leave()

    def close(self) -> None:
        """Let go of the iterator, which ends a DataLoader's processes."""
        self.pause()
        self._iterator = iter(())

    def _read(self, count: int, into: list[Batch]) -> None:
        with _as_data_error():
            for _ in range(count):
                into += self._next_untrained()
            # After the last batch by `len`, read on: a fit that stops there ends its epoch.
            if self._batches_read == self.length:
                into += self._next_untrained()

    def _add(self, items: list[Batch]) -> None:
        if items:
            self._ready.extend(items)
            self._next_place = (items[-1].place[0] + 1, 0)

    def _next_untrained(self) -> list[Batch]:
        """The data's next batch, unless it was trained before the pass was resumed."""
        item, number = next(self._iterator), self._batches_read
        if number == 0:
            self._first_batch = positions.batch_checksum(
                self._pack(item, 0).content if self.index_lists else item
            )
            self._check_replay()
        self._batches_read += 1
        wanted, cut = self._next_place
        if number < wanted:
            return []
        batch = self._pack(item, number)
        if number > wanted or not cut:
            return [batch]
        return [batch.split(cut, self.splitter)[1]] if cut < batch.samples else []

    def _check_replay(self) -> None:
        start = self._start
        if start is None or self._next_place == (0, 0):
            return
        # Indices cannot be compared with a batch.
        begins_alike = (
            start.first_batch == self._first_batch or start.index_lists != self.index_lists
        )
        if begins_alike and start.length == self.length:
            return
        if self.length is None:
            self._next_place = (0, 0)
            logger.warning(
                "The data does not begin as it did before the checkpoint, so it is taken for a "
                "stream that has moved on. Nothing is skipped."
            )
        else:
            logger.warning(
                "The data does not give the batches that it gave before the checkpoint. Its first "
                "%d are skipped all the same, so this epoch may repeat or miss samples.",
                start.batches,
            )

    def _pack(self, item: Any, number: int) -> Batch:
        if not self.index_lists:
            return Batch.of(item, self.splitter, self.copies_batches)._replace(place=(number, 0))
        indices = item.tolist() if isinstance(item, torch.Tensor) else list(item)
        return Batch(len(indices), indices, (number, 0))


def no_batches(cursor: Cursor) -> DataError:
    if cursor.is_one_shot:
        fix = "An iterator or generator can be read only once; pass a DataLoader or a list."
    elif getattr(cursor.data, "drop_last", False):
        fix = "drop_last=True drops a data set that is smaller than batch_size; lower batch_size."
    else:
        fix = "Check that the data set holds samples, and that its iterator starts afresh."
    return DataError(f"The data is empty: it gave no batches. {fix}")


@contextlib.contextmanager
def _as_data_error() -> Iterator[None]:
    try:
        yield
    except (StopIteration, DataError):
        raise
    except Exception as error:
        raise DataError(f"Reading the data raised {type(error).__name__}: {error}") from error
