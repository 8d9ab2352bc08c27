"""A buffer that a thread keeps filled, a bounded way ahead of its use."""

import contextlib
import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

#: How long a pause waits for the read in progress.
_PAUSE_SECONDS = 2.0

Item = TypeVar("Item")


class Prefetcher(ABC, Generic[Item]):
    """A subclass reads items in `_read`, and takes them from `_ready` under the lock.

    Args:
        context: The thread enters it for each read.
    """

    def __init__(self, thread_name: str, context: contextlib.AbstractContextManager[None]) -> None:
        #: Reading has raised, after which most iterators yield nothing more.
        self.has_failed = False
        self._thread_name, self._context = thread_name, context
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._ready: deque[Item] = deque()
        self._wanted = 0
        self._exhausted = False
        self._error: BaseException | None = None
        self._on_ready: Callable[[], None] | None = None
        self._thread: threading.Thread | None = None
        self._reading_since = math.inf

    @property
    def finished(self) -> bool:
        with self._changed:
            return self._exhausted and not self._ready

    @property
    def reading_seconds(self) -> float:
        """For how long the current read, if any, has been going on."""
        return time.monotonic() - self._reading_since

    def read_ahead(self, count: int, on_ready: Callable[[], None]) -> None:
        """Fill the buffer to `count` items. The thread calls `on_ready` after each read."""
        with self._changed:
            self._wanted, self._on_ready = count, on_ready
            self._changed.notify_all()
            if self._thread is None and self._should_read():
                self._thread = threading.Thread(
                    target=self._run, name=self._thread_name, daemon=True
                )
                self._thread.start()

    def pause(self) -> None:
        """End the thread. A read that outlasts a short wait adds its item whenever it ends."""
        with self._changed:
            self._wanted, self._on_ready, thread = 0, None, self._thread
            self._changed.notify_all()
        # The garbage collector may call this on the thread itself.
        if (
            thread
            and thread is not threading.current_thread()
            and self.reading_seconds < _PAUSE_SECONDS
        ):
            thread.join(_PAUSE_SECONDS)

    @abstractmethod
    def _read(self, count: int, into: list[Item]) -> None:
        """Read `count` items, or raise StopIteration at the end. Those before an error are kept."""

    def _add(self, items: list[Item]) -> None:
        """Called with the lock held."""
        self._ready.extend(items)

    def _should_read(self) -> bool:
        return len(self._ready) < self._wanted and not self._exhausted and self._error is None

    def _raise_any_error(self) -> None:
        if self._error is not None:
            error, self._error, self.has_failed = self._error, None, True
            raise error

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._should_read() or self._on_ready is None)
                if not self._should_read():
                    self._thread = None
                    return
                self._reading_since = time.monotonic()
            with self._context:
                self._fill(1)
            with self._changed:
                self._reading_since = math.inf
                if self._on_ready is not None:
                    self._on_ready()

    def _fill(self, count: int) -> None:
        items: list[Item] = []
        exhausted, failure = False, None
        try:
            self._read(count, items)
        except StopIteration:
            exhausted = True
        except BaseException as error:
            failure = error
        with self._changed:
            self._add(items)
            self._exhausted, self._error = exhausted, failure
