"""Reading batches ahead of their use, on a thread."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from paralleltrain import checks
from paralleltrain.checks import check_batches
from paralleltrain.errors import DataError, ParallelTrainError

#: How long a pass that is being ended waits for the read in progress.
_PATIENCE_SECONDS = 2.0
_POLL_SECONDS = 0.5


class AsyncDataSetIterator:
    """Gives the batches of `data` in order, while a thread reads up to `queue_size` ahead.

    Every `iter()` is a fresh pass. Its thread starts when the first batch is asked for, and ends
    with the pass, or when nothing refers to the pass any more.
    """

    def __init__(self, data: Iterable[Any], queue_size: int = 8) -> None:
        check_batches(data)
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
        while True:
            try:
                return self._open_queue().take()
            except _ClosedError:
                continue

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


class _ClosedError(Exception):
    """The queue was closed by `reset` or `shutdown`."""


class _Queue:
    """The batches that one thread has read, and then how the reading ended."""

    def __init__(self, data: Iterable[Any], size: int) -> None:
        self.is_closed = False
        self._size = size
        self._changed = threading.Condition()
        self._batches: deque[Any] = deque()
        self._has_ended = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._fill, args=(data,), name="paralleltrain-async-data", daemon=True
        )
        self._thread.start()

    def take(self) -> Any:
        with self._changed:
            while not (self._batches or self._has_ended or self.is_closed):
                if not self._thread.is_alive():
                    raise ParallelTrainError(
                        "A pass cannot go on in a forked process. Start a new one with iter()."
                    )
                self._changed.wait(_POLL_SECONDS)
            if self.is_closed:
                raise _ClosedError
            if self._batches:
                self._changed.notify_all()
                return self._batches.popleft()
        self._thread.join(_PATIENCE_SECONDS)
        try:
            raise StopIteration if self._error is None else self._error
        finally:
            self._error = None

    def close(self) -> None:
        """A thread that is stuck in a read is left to end when the read does."""
        with self._changed:
            self.is_closed = True
            self._batches.clear()
            self._changed.notify_all()
        # The garbage collector may call this on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join(_PATIENCE_SECONDS)

    def _fill(self, data: Iterable[Any]) -> None:
        try:
            for batch in data:
                if not self._put(batch):
                    break
        except BaseException as error:
            self._error = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _put(self, batch: Any) -> bool:
        """Add the batch, and wait for room for the next. False once the queue is closed."""
        with self._changed:
            if not self.is_closed:
                self._batches.append(batch)
                self._changed.notify_all()
            while len(self._batches) >= self._size and not self.is_closed:
                self._changed.wait(_POLL_SECONDS)
            return not self.is_closed
