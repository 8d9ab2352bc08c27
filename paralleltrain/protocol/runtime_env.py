"""What workers take over from the driver's process at each call."""

import functools
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paralleltrain.compat.switches import read_switches, set_switches


class RuntimeEnv(NamedTuple):
    """Settings of the driver's process that decide how its code imports and computes."""

    search_path: list[str]
    folder: str
    switches: Mapping[str, Any]
    #: Of the loggers that have one, by name, and the level up to which all are disabled.
    log_levels: Mapping[str, int]
    disabled_level: int

    @classmethod
    def capture(cls) -> "RuntimeEnv":
        disabled = logging.root.manager.disable
        return cls(search_path(), os.getcwd(), read_switches(), _log_levels(), disabled)

    def apply(self, own_path: Sequence[str] | None = None) -> None:
        """`own_path` is that of a remote host, which may lack the driver's folders."""
        sys.path[:] = [*(own_path or ()), *self.search_path]
        if own_path is None or os.path.isdir(self.folder):
            os.chdir(self.folder)
        set_switches(self.switches)
        own = _log_levels()
        for name in own.keys() | self.log_levels.keys():
            if own.get(name) != self.log_levels.get(name):
                logging.getLogger(name).setLevel(self.log_levels.get(name, logging.NOTSET))
        if logging.root.manager.disable != self.disabled_level:
            logging.disable(self.disabled_level)


def _log_levels() -> dict[str, int]:
    """But for torch's, which sets those of its compiler as it imports that."""
    loggers = [("", logging.root), *logging.root.manager.loggerDict.items()]
    return {
        name: each.level
        for name, each in loggers
        if isinstance(each, logging.Logger) and each.level and not name.startswith("torch.")
    }


def search_path() -> list[str]:
    """Where a worker looks for modules: where the driver does, then where this package is."""
    return list(_absolute(os.getcwd(), *(entry for entry in sys.path if isinstance(entry, str))))


@functools.lru_cache(1)
def _absolute(_folder: str, *entries: str) -> tuple[str, ...]:
    package_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    return tuple(map(os.path.abspath, (*entries, package_root)))
