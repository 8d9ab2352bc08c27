"""Keeping the driver's OpenMP threads asleep.

After any operator that woke them, they spin for many milliseconds on the workers' cores.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

import torch


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """Unlike `torch.set_num_threads`, this holds for the calling thread alone."""
    set_threads, threads = _openmp_setter(), torch.get_num_threads()
    set_threads(1)
    try:
        yield
    finally:
        set_threads(threads)


@functools.cache
def _openmp_setter() -> Callable[[int], object]:
    try:
        return ctypes.CDLL(torch._C.__file__).omp_set_num_threads
    except (AttributeError, OSError):  # This build of torch has no OpenMP.
        return lambda _: None
