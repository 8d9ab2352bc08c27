"""Showing in the driver what workers have printed and logged."""

import collections
import logging
import sys
from typing import Any

from paralleltrain.protocol import messages

_REMEMBERED = 4096


class OutputRelay:
    """What several workers say in the same step is shown once."""

    def __init__(self) -> None:
        self._counts: dict[tuple[Any, ...], collections.Counter[Any]] = {}

    def show(self, sender: Any, kind: str, step: int | None, content: Any) -> None:
        text = content if kind == messages.PRINTED else content["msg"]
        if step is not None and self._is_repeated(sender, (kind, step, text)):
            return
        if kind == messages.PRINTED:
            sys.stdout.write(text)
        else:
            logging.getLogger(content["name"]).handle(logging.makeLogRecord(content))

    def forget(self) -> None:
        """The next call may have steps with the same seeds."""
        self._counts.clear()

    def _is_repeated(self, sender: Any, key: tuple[Any, ...]) -> bool:
        counts = self._counts.setdefault(key, collections.Counter())
        if len(self._counts) > _REMEMBERED:
            del self._counts[next(iter(self._counts))]
        shown = max(counts.values(), default=0)
        counts[sender] += 1
        return counts[sender] <= shown
