"""What workers take over from the caller's process at each call."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch


class Ambience(NamedTuple):
    """Settings of the caller's process that decide how its code imports and computes."""

    search_path: list[str]
    folder: str
    default_dtype: torch.dtype
    deterministic: tuple[bool, bool]
    detect_anomaly: bool
    cudnn: Mapping[str, bool]
    matmul_precision: str | None

    @classmethod
    def capture(cls) -> "Ambience":
        try:
            precision = torch.get_float32_matmul_precision()
        except RuntimeError:  # It was set for each back end apart, and has no one value.
            precision = None
        return cls(
            search_path(),
            os.getcwd(),
            torch.get_default_dtype(),
            (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            torch.is_anomaly_enabled(),
            {name: getattr(torch.backends.cudnn, name) for name in ("benchmark", "deterministic")},
            precision,
        )

    def apply(self, own_path: Sequence[str] | None = None) -> None:
        """`own_path` is that of a remote host, which may lack the caller's folders."""
        sys.path[:] = [*(own_path or ()), *self.search_path]
        if own_path is None or os.path.isdir(self.folder):
            os.chdir(self.folder)
        torch.set_default_dtype(self.default_dtype)
        if self.deterministic[0] or torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(
                self.deterministic[0], warn_only=self.deterministic[1]
            )
        torch.set_anomaly_enabled(self.detect_anomaly)
        for name, value in self.cudnn.items():
            setattr(torch.backends.cudnn, name, value)
        if self.matmul_precision not in (None, torch.get_float32_matmul_precision()):
            torch.set_float32_matmul_precision(str(self.matmul_precision))


def search_path() -> list[str]:
    """Where a worker looks for modules: where the caller does, then where this package is."""
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    return [os.path.abspath(entry) for entry in (*sys.path, home) if isinstance(entry, str)]
