"""The check that this machine has what the compiler builds its kernels with."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterable

import torch

from paralleltrain.errors import ParallelTrainError


def check_toolchain(devices: Iterable[str | torch.device]) -> None:
    """It imports none of the compiler, which takes seconds."""
    kinds = {torch.device(each).type for each in devices}
    program = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if "cpu" in kinds and shutil.which(program) is None:
        raise _lacking(
            f"a C++ compiler, and {program!r} is not one that can be found",
            "Install one, as with `apt install g++`, or name yours in the variable CXX",
        )
    if "cuda" in kinds and importlib.util.find_spec("triton") is None:
        raise _lacking("Triton for a GPU, and it is not installed", "Install triton")
    folders = (sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix"))
    if not any(os.path.isfile(os.path.join(each, "Python.h")) for each in folders):
        raise _lacking(
            f"Python's C headers, and {folders[0]} has no Python.h",
            "Install them, as with `apt install python3-dev`",
        )


def _lacking(cause: str, fix: str) -> ParallelTrainError:
    return ParallelTrainError(f"compile(True) needs {cause}. {fix}, or leave compile off.")
