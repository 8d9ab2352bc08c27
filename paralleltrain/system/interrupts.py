"""Holding Ctrl-C back until the books are in order."""

import signal
import threading
import time
from typing import Any

_PATIENCE_SECONDS = 1.0


class DeferredInterrupt:
    """Inside this context, KeyboardInterrupt is raised only by `check`, or on leaving.

    Raised between any two lines, it could lose a batch on its way to the rounds in flight, or tear
    the copy of a round into the driver's model. The user's own handler is left alone.
    """

    def __init__(self) -> None:
        self._pressed_at: float | None = None
        self._is_installed = False
        #: Until this is set, a second Ctrl-C gets through to user code that is stuck.
        self.recovering = False

    def __enter__(self) -> "DeferredInterrupt":
        self._is_installed = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._is_installed:
            signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._is_installed and signal.getsignal(signal.SIGINT) == self._note:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if kind is not KeyboardInterrupt:
            self.check()

    def check(self) -> None:
        if self._pressed_at is not None:
            self.recovering = True
            raise KeyboardInterrupt

    def _note(self, *_: Any) -> None:
        if self._pressed_at is None:
            self._pressed_at = time.monotonic()
        elif not self.recovering and time.monotonic() - self._pressed_at > _PATIENCE_SECONDS:
            self.check()
