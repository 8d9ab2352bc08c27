"""Holding Ctrl-C and SIGTERM back until they can do no harm."""

import contextlib
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, ClassVar

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
# Launchers often pass on a signal that the whole process group has had already.
_PATIENCE_SECONDS = 1.0


class DeferredSignals:
    """Inside this context a signal only sets `received`. It takes effect in `check`, or on leaving.

    A second one takes effect at once, so that stuck code can be ended. A handler that is already
    installed is left alone. If it is an outer context's, the first signal is that one's to act on,
    and the second takes effect as if it were the first here, unless the code is stuck.
    """

    #: The main thread's, the outermost first.
    _entered: ClassVar[list["DeferredSignals"]] = []

    def __init__(self, *numbers: int) -> None:
        self._numbers = numbers
        self._pid = os.getpid()
        self._installed: list[int] = []
        self._outer: list[DeferredSignals] = []
        self._received_at, self._checked_at = 0.0, -math.inf
        self._is_repeated = self._is_entered = False
        self._on_child: Any = None
        self.received: int | None = None
        #: Set this to hold a second signal back too.
        self.is_critical = False

    def __enter__(self) -> "DeferredSignals":
        self._is_entered = True
        if threading.current_thread() is threading.main_thread():
            self._installed = [
                n for n in self._numbers if signal.getsignal(n) in (_DEFAULTS[n], _exit)
            ]
            self._outer = list(self._entered)
            self._entered.append(self)
        for number in self._installed:
            signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_entered = False
        if self in self._entered:
            self._entered.remove(self)
        for number in self._installed:
            if signal.getsignal(number) == self._note:
                signal.signal(number, _DEFAULTS[number])
        if self._on_child is not None:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            for child in multiprocessing.active_children():  # It may take a moment to end.
                child.join(max(deadline - time.monotonic(), 0))
            signal.signal(signal.SIGCHLD, self._on_child)
        if kind is None:
            self.check()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Meanwhile a signal raises at once. So does SIGTERM, so that there is time to clean up."""
        if not self._is_entered:
            yield
            return
        self.__exit__(BaseException)
        if signal.SIGTERM in self._installed:
            signal.signal(signal.SIGTERM, _exit)
        try:
            yield
        finally:
            self._installed = []
            self.__enter__()

    def check(self) -> None:
        """Raise what the signal would have, if there has been one."""
        if self.received is not None:
            self._raise(self.received)
        for outer in self._outer:
            if outer.received is not None:
                self._checked_at = time.monotonic()
                if outer._is_repeated:
                    outer._raise(outer.received)

    def _note(self, number: int, _: Any) -> None:
        # A forked child, such as a DataLoader's, has this handler too.
        if os.getpid() != self._pid:
            self._raise(number)
        now = time.monotonic()
        if self.received is None:
            self.received, self._received_at = number, now
            if number == signal.SIGTERM:
                self._let_children_end()
        elif now - self._received_at > _PATIENCE_SECONDS:
            self._is_repeated = True
            contexts = [self, *(each for each in self._entered if self in each._outer)]
            if not any(c.is_critical or now - c._checked_at < _PATIENCE_SECONDS for c in contexts):
                self._raise(number)

    def _let_children_end(self) -> None:
        """The signal may end a DataLoader's processes too, for which torch raises at any line."""
        if callable(usual := signal.getsignal(signal.SIGCHLD)):
            self._on_child = usual

            def quietly(*given: Any) -> None:
                with contextlib.suppress(RuntimeError):
                    usual(*given)

            signal.signal(signal.SIGCHLD, quietly)

    def _raise(self, number: int) -> None:
        self.is_critical = True  # Whoever cleans up after it must not be interrupted.
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _exit(number: int, _: Any) -> None:
    raise SystemExit(128 + number)
