"""The compiled kernel for averaging."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from paralleltrain.sync.compiling import kernel

# Short blocks keep the reads and writes of all rows going at once, which memory serves best.
_BLOCK = 128
_LINE_BYTES = 64


@intrinsic
def _stream_line(_: Any, target: Any, source: Any) -> Any:
    """Copy one cache line between addresses, to an aligned target and past the caches."""

    def generate(_: Any, builder: Any, __: Any, addresses: Any) -> None:
        line = ir.VectorType(ir.IntType(64), _LINE_BYTES // 8).as_pointer()
        target, source = (builder.inttoptr(address, line) for address in addresses)
        store = builder.store(builder.load(source, align=1), target, align=_LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return numba.void(numba.intp, numba.intp), generate


@intrinsic
def _finish_streaming(_: Any) -> Any:
    def generate(_: Any, builder: Any, *__: Any) -> None:
        builder.fence("seq_cst")

    return numba.void(), generate


@kernel
def mean_in_place(
    rows: np.ndarray, weights: np.ndarray, start: int, stop: int, out: np.ndarray
) -> None:
    """`mean.weighted_mean` of columns `start:stop`, bit for bit, into `out` and every row."""
    active = np.flatnonzero(weights)
    mean = np.empty(_BLOCK, rows.dtype)
    same = np.empty(_BLOCK, np.bool_)
    out_address, mean_address = np.intp(out.ctypes.data), np.intp(mean.ctypes.data)
    first, last = active[0], active[-1]
    first_weight, last_weight = weights[first], weights[last]
    # The loop makes no slices, whose reference counts would halve its speed. Its indices are
    # unsigned, as a check for negative ones would keep it from being vectorised.
    for position in range(start, stop, _BLOCK):
        low, count = np.uintp(position), np.uintp(min(_BLOCK, stop - position))
        if len(active) == 2:  # The commonest case needs only one pass.
            for i in range(count):
                kept, other = rows[first, low + i], rows[last, low + i]
                total = kept * first_weight + other * last_weight
                mean[i] = kept if kept == other else total
        else:
            for i in range(count):
                mean[i] = rows[first, low + i] * first_weight
                same[i] = True
            for turn in range(1, len(active)):
                rank = active[turn]
                weight = weights[rank]
                for i in range(count):
                    mean[i] += rows[rank, low + i] * weight
                    same[i] &= rows[rank, low + i] == rows[first, low + i]
            for i in range(count):
                kept, total = rows[first, low + i], mean[i]
                mean[i] = kept if same[i] else total

        for rank in range(rows.shape[0]):
            for i in range(count):
                rows[rank, low + i] = mean[i]
        # Nothing reads `out` soon, so it should not push the replicas out of the caches.
        if count == _BLOCK and out_address % _LINE_BYTES == 0:
            target = out_address + (position - start) * rows.itemsize
            for offset in range(0, _BLOCK * rows.itemsize, _LINE_BYTES):
                _stream_line(target + offset, mean_address + offset)
        else:
            for i in range(count):
                out[np.uintp(position - start) + i] = mean[i]
    _finish_streaming()
