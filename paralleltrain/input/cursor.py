"""One pass over the data, read a bounded way ahead."""

import contextlib
import logging
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.utils.data import DataLoader, IterableDataset

from paralleltrain.checks import describe
from paralleltrain.compat.dataloader import return_workers, take_workers
from paralleltrain.compat.openmp import on_one_thread
from paralleltrain.errors import DataError
from paralleltrain.input import positions, probing
from paralleltrain.input.batches import Collated, Loaded, count_samples, leaves_of, split_batch
from paralleltrain.input.indices import Fetcher, sampler_batches
from paralleltrain.input.loaders import OnlyRank
from paralleltrain.input.positions import DataPosition
from paralleltrain.input.prefetcher import Prefetcher
from paralleltrain.input.seeds import PrivateRandom, derive_seed, has_drawn_since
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
    #: How many of a data set's items the driver has collated into it, if that is known.
    indices: int | None = None

    @classmethod
    def of(cls, loaded: Loaded, splitter: Splitter | None, copy: bool) -> "Batch":
        """A `copy` is safe from an iterable that fills the same tensor again for its next batch."""
        batch, indices = loaded
        samples = splitter.count(batch, indices) if splitter else count_samples(batch, indices)
        if copy:
            with contextlib.suppress(TypeError, pickle.PicklingError):  # `_pickled` says why.
                return cls(samples, pickling.dump_copy(batch), indices=indices)
        return cls(samples, loaded, indices=indices)

    def for_worker(self) -> list[Any] | bytes | Collated:
        content = self._pickled()
        is_collated = self.indices is not None and isinstance(content, bytes)
        return Collated(cast(bytes, content), self.indices or 0) if is_collated else content

    def _pickled(self) -> list[Any] | bytes:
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
            return Loaded(pickling.load_in_driver(self.content), self.indices)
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
            head, tail = (Batch.of(Loaded(each), splitter, copy=True) for each in halves)
        number, cut = self.place
        return head._replace(place=self.place), tail._replace(place=(number, cut + count))


class Cursor(Prefetcher[Batch]):
    """A position in one pass over the data, with the batches that have been read beyond it.

    Args:
        index_lists: Read indices from a DataLoader's sampler, not batches, if that can be done.
        random: What the data draws from, if not from a sequence that follows from `seed`.
        start: Where an earlier process left this pass.
        loaders: What can load index lists, in the place of a DataLoader's own processes.
        splitter: Under full_batch, what counts and cuts batches.
    """

    def __init__(
        self,
        data: Any,
        seed: int,
        *,
        index_lists: bool,
        random: PrivateRandom | None = None,
        start: DataPosition | None = None,
        splitter: Splitter | None = None,
        loaders: probing.Loaders = probing.NO_LOADERS,
    ) -> None:
        self.random = random or PrivateRandom(derive_seed(seed, "reader"))
        super().__init__("paralleltrain-prefetch", self.random)
        self.splitter = splitter
        self.data = data
        self._fetcher = probing.fetcher_among(loaders, data)
        # Persistent workers take a draw only when they start, which only the loader keeps track of.
        if self._fetcher and random and data.persistent_workers and not self._fetcher.processes:
            self._fetcher = None
        has_position = probing.has_position(data)
        self._fetcher = self._fetcher if index_lists or has_position else None
        self.index_lists = self._fetcher is not None and not has_position
        self.position = start.position if start else 0
        #: What the pass has trained so far, over all the fits that shared it.
        self.trained = MetricAccumulator()
        self._only_rank = OnlyRank(data)
        self.length: int | None = None
        with self._only_rank, contextlib.suppress(TypeError, NotImplementedError):
            self.length = len(data)
        self._seed = seed
        #: As it was before this pass drew from it.
        self.order_state = positions.order_state(data)
        #: Until the first batch has shown whether this is the same data.
        self._start = start
        self._first_batch = start.first_batch if start else None
        self._first_indices: list[Any] = []
        self._content = start.content if start else None
        self._collated_sizes: tuple[int, int] | None = None
        #: Read in a thread, so that a slow iterable never holds up the driver.
        self.background = False
        #: False suits only a caller that has done with each batch before it reads the next.
        self.copies_batches = True
        #: For data that depends on the run: whether batches may be read before they are sent, and
        #: whether the workers' copy of the data set would be out of date.
        self.reads_ahead, self.loads_in_driver = True, False
        #: Given a step's index lists and its position, what to send the workers in their place.
        self.prepare: Callable[[list[Batch], int], list[Batch]] | None = None
        #: Near a limit of samples, an index list is loaded to see how many it gives.
        self.counts_loaded = False
        with self.random, self._only_rank, _as_data_error():
            own = self._fetcher
            self._iterator: Iterator[Any] = sampler_batches(data, own) if own else iter(data)
        self._loader_workers = take_workers(data)
        self.is_one_shot = self._iterator is data
        is_indexed = isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)
        self._may_be_stream = not (is_indexed or isinstance(data, Sequence))
        #: Whether a checkpoint is known to lose none of the batches that are read ahead.
        self.can_store_buffer = not self._may_be_stream
        self._batches_read = 0
        #: The place of the next batch to enter the buffer. Guarded by the lock.
        self._next_place = (start.batches, start.samples) if start else (0, 0)

    def is_at(self, start: DataPosition | None) -> bool:
        own = (self._seed, self.position, *self._place())
        return start is not None and start[: len(own)] == own

    def stored_position(self) -> dict[str, Any]:
        """Of the first batch that has not been taken."""
        with self._changed:
            place, ready, start = self._place(), list(self._ready), self._start
        buffer = list(start.buffer) if start else []
        if self._may_be_stream and self.can_store_buffer:
            batches = (self.loaded(each) for each in ready)
            buffer += [positions.storable_batch(b) for b in batches if positions.is_storable(b)]
        if self._content is None and self.index_lists and self._first_indices:
            self._content = positions.content_checksums(self.data, self._first_indices)
        marks = self.length, self._first_batch, self._fetcher is not None
        fields = self._seed, self.position, *place, *marks, self._content, buffer
        return DataPosition._make(fields).stored()

    def _place(self) -> tuple[int, int]:
        with self._changed:
            return self._ready[0].place if self._ready else self._next_place

    def probe(self) -> None:
        """Before anyone relies on `index_lists`: read the first batch, if that may change it."""
        fetcher = self._fetcher if self.index_lists and not self._batches_read else None
        if fetcher and (probing.needs_probe(self.data, fetcher) or fetcher.may_resize):
            with self.random, on_one_thread():
                self._fill(1)
            if not isinstance(self._error, Exception):
                self._raise_any_error()

    def collated_sizes(self) -> tuple[int, int] | None:
        """The first batch's indices and samples, if a collate_fn may make those differ."""
        if not (self.index_lists and self._first_indices and self.fetcher.may_resize):
            return None
        if self._collated_sizes is None:
            first = Batch(len(self._first_indices), self._first_indices)
            self._collated_sizes = first.samples, self._counted(first, 0).samples
        return self._collated_sizes

    def load_here(self, batches: Sequence[Batch], position: int) -> tuple[list[Batch], bool]:
        """A step's batches as a worker would load them, and whether that drew any numbers."""
        fetcher, seed = self.fetcher, self.seed_at(position)

        def load(batch: Batch) -> Batch:
            if not isinstance(indices := batch.content, list):
                return batch
            loaded = Loaded(fetcher(indices), len(indices))
            return Batch.of(loaded, self.splitter, len(batches) > 1)._replace(place=batch.place)

        with contextlib.nullcontext() if fetcher.is_plain else PrivateRandom(seed):
            with on_one_thread(), _as_data_error():
                loaded = list(map(load, batches))
            return loaded, not fetcher.is_plain and has_drawn_since(seed)

    @property
    def fetcher(self) -> Fetcher:
        return Fetcher(self.data.dataset, self.data.collate_fn)

    def _counted(self, batch: Batch, position: int) -> Batch:
        """An index list stays one if it gives as many samples, or raises for whoever loads it."""
        if not isinstance(batch.content, list) or not self.fetcher.may_resize:
            return batch
        with contextlib.suppress(DataError):
            (loaded,), _ = self.load_here([batch], position)
            return batch if loaded.samples == batch.samples else loaded
        return batch

    def seed_at(self, position: int) -> int:
        # An odd stride gives every position of a pass a different seed.
        return (self._seed + position * 0x9E3779B1) % 2**32

    def read_ahead(self, count: int, on_ready: Callable[[], None]) -> None:
        """In the thread if there is one, and otherwise at once."""
        if self.background and not self.index_lists:
            return super().read_ahead(count, on_ready)
        self._wanted = count
        if self._should_read():
            with self.random, on_one_thread() if self.index_lists else contextlib.nullcontext():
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
            for number in range(min(count, len(ready))) if self.counts_loaded else ():
                ready[number] = self._counted(ready[number], self.position + number)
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
        return self.fetcher(content)

    def buffered(self) -> list[Batch]:
        with self._changed:
            return list(self._ready)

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
        self.random.leave()

    def close(self) -> None:
        """Let go of the iterator, which ends a DataLoader's processes."""
        self.pause()
        self._iterator = iter(())
        if (taken := self._loader_workers) is not None:
            self._loader_workers = None
            return_workers(self.data, taken)

    def _read(self, count: int, into: list[Batch]) -> None:
        with self._only_rank, _as_data_error():
            if not self._batches_read:
                count -= 1
                self._read_first(into)
            for _ in range(count):
                into += self._next_untrained()
            # After the last batch by `len`, read on: a fit that stops there ends its epoch.
            if self._batches_read == self.length:
                into += self._next_untrained()

    def _add(self, items: list[Batch]) -> None:
        if items:
            self._ready.extend(items)
            self._next_place = (items[-1].place[0] + 1, 0)

    def _read_first(self, into: list[Batch]) -> None:
        start = self._start
        try:
            item = self._next_item()
        except StopIteration:
            self._start = None
            into += self._buffered(start, None) if start else []
            raise
        if self._fetcher:
            self._first_indices = item
        else:
            self.can_store_buffer |= positions.is_storable(item)
        self._first_batch = positions.batch_checksum(item)
        if self._fetcher and self.index_lists and probing.needs_probe(self.data, self._fetcher):
            with self.random.suspended():
                before = self.random.state
            loaded = probing.probe(self.data, self._fetcher, item)
            with self.random.suspended():  # The draws count only if the batch is used.
                self.random.state = self.random.state if loaded else before
            item, self.index_lists = loaded or item, loaded is None
        self._start = self._content = None
        if self._fetcher and not self.index_lists:  # It cannot be asked for this batch again.
            item = item if isinstance(item, Loaded) else Loaded(self._fetcher(item), len(item))
            self._content = [None, *map(positions.batch_checksum, leaves_of(item.batch))]
        if start and not self._is_replay(start):
            self._next_place = (0, 0)
            into += self._buffered(start, item) if start.length == self.length else []
        into += self._untrained(item)

    def _next_item(self) -> Any:
        item = next(self._iterator)
        if self._fetcher is None:
            return item
        return item.tolist() if isinstance(item, torch.Tensor) else list(item)

    def _next_untrained(self) -> list[Batch]:
        return self._untrained(self._next_item())

    def _untrained(self, item: Any) -> list[Batch]:
        """The data's next batch, unless it was trained before the pass was resumed."""
        number, (wanted, cut) = self._batches_read, self._next_place
        self._batches_read += 1
        if self._fetcher and not self.index_lists and not isinstance(item, Loaded):
            item = Loaded(self._fetcher(item), len(item))  # Skipping it moves the data set on too.
        if number < wanted:
            return []
        batch = self._pack(item, number)
        if number > wanted or not cut:
            return [batch]
        with self.random.suspended():
            batch = self._counted(batch, self.position - 1)
        return [batch.split(cut, self.splitter)[1]] if cut < batch.samples else []

    def _is_replay(self, start: DataPosition) -> bool:
        """Whether this is the data that the pass began on, and it gives the same batches again."""
        # Indices cannot be compared with a batch.
        is_alike = start.first_batch == self._first_batch
        is_alike |= start.index_lists != (self._fetcher is not None)
        if is_alike and start.content and self._fetcher:
            if self._content is None:
                with self.random.suspended():
                    self._content = positions.content_checksums(self.data, self._first_indices)
            is_alike = positions.are_alike(start.content, self._content)
        if is_alike and start.length == self.length:
            return True
        if self.length is not None and self._next_place != (0, 0):
            logger.warning(
                "The data is not what the checkpoint's unfinished epoch was reading, so it is "
                "trained from its beginning."
            )
        return False

    def _buffered(self, start: DataPosition, like: Any) -> list[Batch]:
        """What a stream that has moved on had given before the checkpoint."""
        batches = (Loaded(positions.shaped_like(like, each)) for each in start.buffer)
        self.can_store_buffer |= like is None
        return [Batch.of(each, self.splitter, copy=True) for each in batches]

    def _pack(self, item: Any, number: int) -> Batch:
        if self.index_lists:
            return Batch(len(item), item, (number, 0))
        if self._fetcher is None:
            item = Loaded(item, 0 if item is None and isinstance(self.data, DataLoader) else None)
        return Batch.of(item, self.splitter, self.copies_batches)._replace(place=(number, 0))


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
