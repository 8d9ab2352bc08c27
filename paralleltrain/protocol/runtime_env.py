"""What workers take over from the driver's process at each call."""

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

    @classmethod
    def capture(cls) -> "RuntimeEnv":
        return cls(search_path(), os.getcwd(), read_switches())

    def apply(self, own_path: Sequence[str] | None = None) -> None:
        """`own_path` is that of a remote host, which may lack the driver's folders."""
        sys.path[:] = [*(own_path or ()), *self.search_path]
        if own_path is None or os.path.isdir(self.folder):
            os.chdir(self.folder)
        set_switches(self.switches)


def search_path() -> list[str]:
    """Where a worker looks for modules: where the driver does, then where this package is."""
    package_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    return [os.path.abspath(entry) for entry in (*sys.path, package_root) if isinstance(entry, str)]
