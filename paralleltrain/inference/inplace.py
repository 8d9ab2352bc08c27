"""The INPLACE mode: each caller borrows a replica, and runs it in its own thread."""

from queue import Empty, SimpleQueue
from typing import Any

from paralleltrain.inference.replicas import Replicas
from paralleltrain.inference.requests import Request, timed_out


class InPlace:
    def __init__(self, replicas: Replicas, timeout_seconds: float) -> None:
        self._replicas, self._timeout = replicas, timeout_seconds
        self._free: SimpleQueue[int] = SimpleQueue()
        for worker in range(len(replicas.devices)):
            self._free.put(worker)

    def answer(self, request: Request) -> Any:
        self._replicas.get(0)  # Once closed, refuse without a wait.
        borrowed: list[int] = []
        try:
            try:
                # One call, so that Ctrl-C cannot fall between taking a replica and noting it.
                borrowed.extend(map(self._free.get, [True], [self._timeout]))
            except Empty:
                raise timed_out(self._timeout, "every replica is in use") from None
            return self._replicas.get(borrowed[0]).answer(request)
        finally:
            if borrowed:
                self._free.put(borrowed[0])

    def close(self) -> None:
        """Passes that have begun go on to their end, in their callers' threads."""
        self._replicas.release()

    def abandon(self) -> None:
        """There is no thread to end."""
