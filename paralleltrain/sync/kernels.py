"""Compiled kernels. They are serial, since each worker already has its share of the cores."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

# Small enough that a block of every row stays in cache between being read and being written.
_BLOCK = 1024


def _compiled(function: Callable[..., None]) -> Any:
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # There is no writable folder for the cache.
        return numba.njit(nogil=True)(function)


@_compiled
def mean_in_place(
    rows: np.ndarray, weights: np.ndarray, start: int, stop: int, out: np.ndarray
) -> None:
    """`mean.weighted_mean` of columns `start:stop`, bit for bit, into `out` and every row."""
    active = np.flatnonzero(weights)
    total = np.empty(_BLOCK, rows.dtype)
    same = np.empty(_BLOCK, np.bool_)
    for low in range(start, stop, _BLOCK):
        high = min(low + _BLOCK, stop)
        count = high - low
        first = rows[active[0], low:high]
        weight = weights[active[0]]
        for i in range(count):
            total[i] = first[i] * weight
            same[i] = True
        for rank in active[1:]:
            row = rows[rank, low:high]
            weight = weights[rank]
            for i in range(count):
                total[i] += row[i] * weight
                same[i] &= row[i] == first[i]
        result = out[low - start : high - start]
        for i in range(count):
            kept, mean = first[i], total[i]
            result[i] = kept if same[i] else mean
        for rank in range(rows.shape[0]):
            row = rows[rank, low:high]
            for i in range(count):
                row[i] = result[i]
