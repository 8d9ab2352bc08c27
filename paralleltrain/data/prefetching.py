"""Reading batches ahead of their use, on a thread."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from paralleltrain import checks
from paralleltrain.errors import DataError, ParallelTrainError
from paralleltrain.input.prefetcher import Prefetcher

_POLL_SECONDS = 0.5
#: In place of a batch, from a queue that `reset` or `shutdown` has closed.
_CLOSED = object()


class AsyncDataSetIterator:
    """Gives the batches of `data` in order, while a thread reads up to `queue_size` ahead.

    Every `iter()` is a fresh pass. Its thread starts when the first batch is asked for, and ends
    with the pass, or when nothing refers to the pass any more.
    """

    def __init__(self, data: Iterable[Any], queue_size: int = 8) -> None:
        checks.check_batches(data)
        self._data = data
        self._queue_size = checks.whole_number("queue_size", queue_size, 1)
        self._lock = threading.Lock()
        self._queues: weakref.WeakSet[_Queue] = weakref.WeakSet()
        self._has_been_read = False
        self._is_shut_down = False

    def __iter__(self) -> Iterator[Any]:
        self._check_usable()
        return _Pass(self)

    def __len__(self) -> int:
        return len(self._data)  # type: ignore[arg-type]

    def reset(self) -> None:
        """Drop what was read ahead. Passes that are under way start again at the first batch."""
        self._check_usable()
        checks.repeatable("Data that is reset", self._data)
        self._close_queues()

    def shutdown(self) -> None:
        """End every pass and its thread, for good. Safe from any thread, and repeatable."""
        self._is_shut_down = True
        self._close_queues()

    def __enter__(self) -> AsyncDataSetIterator:
        self._check_usable()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _check_usable(self) -> None:
        if self._is_shut_down:
            raise ParallelTrainError(
                "This AsyncDataSetIterator has been shut down. Make a new one."
            )

    def _open_queue(self) -> _Queue:
        with self._lock:
            self._check_usable()
            if self._has_been_read and isinstance(self._data, Iterator):
                raise DataError(
                    "This AsyncDataSetIterator wraps a generator or iterator, which gives only one "
                    "pass. Wrap a DataLoader, a list, or an object whose __iter__ starts afresh."
                )
            self._has_been_read = True
            queue = _Queue(self._data, self._queue_size)
            self._queues.add(queue)
            return queue

    def _close_queues(self) -> None:
        with self._lock:
            queues = list(self._queues)
        for queue in queues:
            queue.close()


class _Pass(Iterator[Any]):
    """The reader's end. The thread does not refer to it, so dropping it can end the thread."""

    def __init__(self, owner: AsyncDataSetIterator) -> None:
        self._owner = owner
        self._queue: _Queue | None = None
        self._lock = threading.Lock()

    def __next__(self) -> Any:
        while (batch := self._open_queue().take()) is _CLOSED:
            pass
        return batch

    def _open_queue(self) -> _Queue:
        # Not before the first read: a sampler then shuffles while the reader waits for it, so it
        # draws from the global generators in the state that the reader, or `fit`, gave them.
        with self._lock:
            if self._queue is None or self._queue.is_closed:
                if self._queue is not None:
                    self._queue.close()  # Waits, so that two threads do not read one source.
                self._queue = self._owner._open_queue()
                weakref.finalize(self, self._queue.close)
            return self._queue


class _Queue(Prefetcher[Any]):
    def __init__(self, data: Iterable[Any], size: int) -> None:
        super().__init__("paralleltrain-async-data", contextlib.nullcontext())
        self.is_closed = False
        # Through `chain`, `iter(data)` runs in the thread too.
        self._batches: Iterator[Any] = itertools.chain(data)
        self.read_ahead(size, self._changed.notify_all)

    def take(self) -> Any:
        with self._changed:
            while not self._ready and self._should_read():
                if not (self._thread and self._thread.is_alive()):
                    raise ParallelTrainError(
                        "A pass cannot go on in a forked process. Start a new one with iter()."
                    )
                self._changed.wait(_POLL_SECONDS)
            if self.is_closed:
                return _CLOSED
            if self._ready:
                self._changed.notify_all()
                return self._ready.popleft()
        self.pause()
        self._raise_any_error()
        raise StopIteration

    def close(self) -> None:
        """A thread that is stuck in a read is left to end when the read does."""
        self.is_closed = True
        self.pause()
        self._ready.clear()
        self._batches = iter(())

    def _read(self, count: int, into: list[Any]) -> None:
        into.append(next(self._batches))
