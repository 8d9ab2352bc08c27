"""The progress display: a bar that is redrawn in a terminal or notebook, whole lines in a log."""

import logging
import sys
import threading
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from paralleltrain.listeners.output import as_text
from paralleltrain.listeners.trigger import Trigger

logger = logging.getLogger("paralleltrain")

_LOG_SECONDS = 30.0
_NOTEBOOK_SECONDS = 0.5
_TERMINAL_SECONDS = 0.1
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
_COUNT = "{desc}: {n_fmt} batches [{elapsed}{postfix}]"


class _Bar(tqdm):
    # tqdm's defaults would leave a thread behind, and fix multiprocessing's start method.
    monitor_interval = 0
    _lock = threading.RLock()


class Progress:
    """Shows one epoch at a time, on standard error; in a notebook, on standard output."""

    def __init__(self) -> None:
        in_notebook = type(sys.stdout).__module__.startswith(("ipykernel", "google.colab"))
        self._stream: Any = sys.stdout if in_notebook else sys.stderr
        self._redraws = in_notebook or (self._stream is not None and self._stream.isatty())
        redraw_seconds = _NOTEBOOK_SECONDS if in_notebook else _TERMINAL_SECONDS
        self._trigger = Trigger(seconds=redraw_seconds if self._redraws else _LOG_SECONDS)
        self._bar: Any = None
        self._title = ""
        self._total: int | None = None
        self._done = 0
        self._figures: Mapping[str, float] = {}
        self._speed = 0.0

    def begin_epoch(self, title: str, total: int | None) -> None:
        self._title, self._total, self._done = title, total, 0
        self._trigger.restart()
        if self._redraws:
            self._bar = _Bar(
                desc=title,
                total=total,
                file=self._stream,
                bar_format=_BAR if total else _COUNT,
                dynamic_ncols=self._stream.isatty(),
                ncols=100,
            )
            logger.addFilter(self._clear_for_log)

    def update(self, batches: int, samples_per_second: float, figures: Mapping[str, float]) -> None:
        self._done, self._speed, self._figures = batches, samples_per_second, figures
        if self._trigger.fires():
            self._show()

    def end_epoch(self, figures: Mapping[str, float] | None = None) -> None:
        """Leave the epoch's last state on the screen. Without a begun epoch, it does nothing."""
        self._figures = figures or self._figures
        if self._done:
            self._show()
        if self._bar is not None:
            logger.removeFilter(self._clear_for_log)
            self._bar.leave = bool(self._done)
            self._bar.close()
        self._bar, self._done = None, 0

    def _clear_for_log(self, _: logging.LogRecord) -> bool:
        """Wipe the bar before a log line is written. The next update draws it again."""
        if (bar := self._bar) is not None:
            bar.clear()
        return True

    def _show(self) -> None:
        speed = f"{self._speed:,.0f}" if self._speed >= 10 else f"{self._speed:.2g}"
        text = as_text(self._figures, f"{speed} samples/s", digits=4)
        if self._bar is not None:
            self._bar.n = self._done
            if self._total and self._done > self._total:
                self._bar.total = self._done
            self._bar.set_postfix_str(text)
        elif self._stream is not None:
            total = f"/{max(self._total, self._done)}" if self._total else ""
            line = f"{self._title}: {self._done}{total} batches, {text}"
            print(line, file=self._stream, flush=True)
