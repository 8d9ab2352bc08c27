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
        return self._pass()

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

    def _pass(self) -> Iterator[Any]:
        """The thread does not refer to this generator, so dropping it ends the thread."""
        # No thread starts before the first read. A sampler then shuffles while the reader waits,
        # and draws from the global generators in the state that the reader, or `fit`, gave them.
        while True:
            queue = self._open_queue()
            close = weakref.finalize(queue, queue.close)  # At exit, if not before.
            try:
                yield from queue
                if not queue.is_closed:  # Else by `reset` or `shutdown`.
                    return
            finally:
                close()  # Waits, so that two threads do not read one source.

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


class _Queue(Prefetcher[Any], Iterator[Any]):
    def __init__(self, data: Iterable[Any], size: int) -> None:
        super().__init__("paralleltrain-async-data", contextlib.nullcontext())
        self.is_closed = False
        # Through `chain`, `iter(data)` runs in the thread too.
        self._batches: Iterator[Any] = itertools.chain(data)
        self.read_ahead(size, self._changed.notify_all)

    def __next__(self) -> Any:
        with self._changed:
            while not self._ready and self._should_read():
                if not (self._thread and self._thread.is_alive()):
                    raise ParallelTrainError(
                        "A pass cannot go on in a forked process. Start a new one with iter()."
                    )
                self._changed.wait(_POLL_SECONDS)
            if self.is_closed:
                raise StopIteration
            if self._ready:
                self._changed.notify_all()
                return self._ready.popleft()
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
