"""Where requests wait for a worker.

Callers hold only plain locks, and briefly. A Condition's methods are written in Python, and Ctrl-C
inside one can leave its lock in the wrong hands.
"""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from paralleltrain.inference.requests import ClosedError, Request


class RequestQueue:
    """The first `limit` requests are in the queue. The others wait for a place, in order."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._waiting: deque[Request] = deque()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._idle_workers = 0
        self._is_closed = False

    def put(self, request: Request) -> None:
        with self._lock:
            if self._is_closed:
                raise ClosedError
            self._waiting.append(request)
            if self._idle_workers:
                self._wakeups.put(None)
                self._idle_workers -= 1

    def withdraw(self, request: Request) -> str:
        """Take a request back if no worker has it yet, and say how far it had come."""
        with self._lock:
            if request not in self._waiting:
                return "the model is still running this request"
            had_place = self._waiting.index(request) < self._limit
            self._waiting.remove(request)
        return "every worker is busy" if had_place else f"the queue of {self._limit} is full"

    def take(self, limit_for: Callable[[Request], int]) -> list[Request]:
        """Wait for the oldest request, and add others of its kind. Empty once all is over."""
        while True:
            with self._lock:
                if self._waiting:
                    return self._gather(limit_for(self._waiting[0]))
                if self._is_closed:
                    break
                self._idle_workers += 1
            self._wakeups.get()
        self._wakeups.put(None)  # For the next worker.
        return []

    def stop(self) -> None:
        """Let workers end once the queue is empty. It takes no lock, for a finalizer's sake."""
        self._is_closed = True
        self._wakeups.put(None)

    def close(self) -> None:
        """Stop, and refuse the requests that have no place yet."""
        with self._lock:
            self.stop()
            while len(self._waiting) > self._limit:
                refused = self._waiting.pop()
                refused.error = ClosedError()
                refused.answered.release()

    def _gather(self, most: int) -> list[Request]:
        waiting = self._waiting
        taken = [waiting.popleft()]
        passed: list[Request] = []
        kind = taken[0].kind
        # Each request that is taken frees a place, and each that is passed over keeps one.
        while waiting and len(taken) < most and len(passed) < self._limit:
            request = waiting.popleft()
            (taken if request.kind == kind else passed).append(request)
        waiting.extendleft(reversed(passed))
        return taken
