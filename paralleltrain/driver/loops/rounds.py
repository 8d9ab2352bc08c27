"""A fit that the user's loop drives, from one round's event to the next."""

import contextlib
import contextvars
import os
import sys
import threading
from collections.abc import Callable, Generator

from paralleltrain.errors import ParallelTrainError
from paralleltrain.listeners.base import Event
from paralleltrain.results import FitResult


class PausedFit:
    """The fit and the loop's body take turns in the user's thread.

    So signals, and torch's settings for a thread, act on each as they do in a plain loop.
    """

    def __init__(self, events: Generator[Event, None, FitResult], stop: Callable[[], None]) -> None:
        self._events, self._stop = events, stop
        # What the fit sets in it must not reach the body, and each turn may come from another.
        self._context = contextvars.copy_context()
        self.is_open = True
        self.has_begun = self.was_displaced = False
        self.result: FitResult | None = None

    def advance(self) -> Event | None:
        """None once the fit has ended."""
        self.has_begun = True
        try:
            return self._context.run(next, self._events)
        except StopIteration as end:
            self.is_open, self.result = False, end.value
        except BaseException:
            self.is_open = False
            self._context.run(self._events.close)  # Ctrl-C may have come from outside it.
            raise
        return None

    def end(self) -> None:
        self._stop()
        while self.advance() is not None:
            pass


class Rounds:
    """The iterator that `ParallelWrapper.iterate` returns. It gives an `Event` for each round.

    It also works in a `with` block, which closes it.
    """

    def __init__(
        self,
        fit: PausedFit,
        turn: Callable[[], contextlib.AbstractContextManager[None]],
        abandon: Callable[[], None],
    ) -> None:
        self._fit, self._turn, self._abandon = fit, turn, abandon
        self._owner = os.getpid(), threading.get_ident()

    @property
    def result(self) -> FitResult | None:
        """What `fit` would return. None until the fit has ended, and after a failure."""
        return self._fit.result

    def close(self) -> None:
        """End the fit where it is, as `stop_fit` does. Dropping the iterator does so too."""
        if self._fit.has_begun and self._fit.is_open:
            with self._turn():
                self._fit.end()
        self._fit.is_open = self._fit.was_displaced = False

    def __iter__(self) -> "Rounds":
        return self

    def __next__(self) -> Event:
        if self._fit.is_open:
            self._owner = os.getpid(), threading.get_ident()
            with self._turn():
                event = self._fit.advance()
            if event is not None:
                return event
        elif self._fit.was_displaced:
            raise ParallelTrainError(
                "This iterator's fit was ended by a call to fit, iterate or step on the same "
                "wrapper. The body of the loop may call evaluate and predict, but not train."
            )
        raise StopIteration

    def __enter__(self) -> "Rounds":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        # The collector may get here in a fork or in any thread. The wrapper then ends the fit.
        is_at_home = self._owner == (os.getpid(), threading.get_ident())
        if self._fit.has_begun and self._fit.is_open and is_at_home and not sys.is_finalizing():
            self._abandon()


def run_to_end(events: Generator[Event, None, FitResult]) -> FitResult:
    try:
        while True:
            next(events)
    except StopIteration as end:
        return end.value
