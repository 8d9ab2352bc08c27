"""Ctrl-C and SIGTERM during a fit that takes checkpoints: it saves first, and then ends."""

import os
import signal
import threading
import time
from typing import Any

_DEFAULTS: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
# Launchers often pass on a signal that the whole process group has had already.
_PATIENCE_SECONDS = 1.0


class SaveOnSignal:
    """Inside this context a signal only sets `received`, and takes effect on leaving.

    A second one takes effect at once. A handler that the user has installed is left alone.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._installed: list[signal.Signals] = []
        self._received_at = 0.0
        self.received: int | None = None

    def __enter__(self) -> "SaveOnSignal":
        if threading.current_thread() is threading.main_thread():
            self._installed = [n for n, usual in _DEFAULTS.items() if signal.getsignal(n) is usual]
        for number in self._installed:
            signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number in self._installed:
            if signal.getsignal(number) == self._note:
                signal.signal(number, _DEFAULTS[number])
        if kind is None and self.received is not None:
            raise self.ending()

    def ending(self) -> BaseException:
        """What the signal that was received would have raised."""
        return _ending_for(self.received or signal.SIGINT)

    def _note(self, number: int, _: Any) -> None:
        # A forked child, such as a DataLoader's, has this handler too.
        if os.getpid() != self._pid:
            raise _ending_for(number)
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
        elif time.monotonic() - self._received_at > _PATIENCE_SECONDS:
            raise _ending_for(number)


def _ending_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
