"""Compiling kernels. They are serial, since each worker already has its share of the cores.

Whatever a kernel calls stays in its own file, as numba's cache notices no edits in others.
"""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    try:
        return numba.njit(nogil=True, cache=True, **options)(function)
    except RuntimeError:  # There is no writable folder for the cache.
        return numba.njit(nogil=True, **options)(function)


def summing_kernel(function: Callable[..., Any]) -> Any:
    """A kernel whose sums may be taken in another order, so that they can be vectorised."""
    return kernel(function, fastmath={"reassoc", "nsz"})


def dividing_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that divides by zero as torch does. A check would keep it from being vectorised."""
    return kernel(function, error_model="numpy")
