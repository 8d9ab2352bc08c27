"""The compiled kernel for averaging."""

from collections.abc import Sequence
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


@intrinsic
def _pointer(_: Any, address: Any, like: Any) -> Any:
    """To elements of the array `like`'s type."""
    kind = numba.types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return kind(numba.intp, like), generate


def mean_in_place(
    rows: np.ndarray | Sequence[np.ndarray],
    weights: np.ndarray,
    start: int,
    stop: int,
    out: np.ndarray,
) -> None:
    """`mean.weighted_mean` of columns `start:stop`, bit for bit, into `out` and every row."""
    if isinstance(rows, np.ndarray):
        _mean_of_table(rows, weights, start, stop, out)
    else:
        _mean_at(np.array([row.ctypes.data for row in rows], np.intp), weights, start, stop, out)


@kernel
def _mean_of_table(
    rows: np.ndarray, weights: np.ndarray, start: int, stop: int, out: np.ndarray
) -> None:
    addresses = np.empty(len(rows), np.intp)
    for rank in range(len(rows)):
        addresses[rank] = np.intp(rows.ctypes.data) + rank * rows.strides[0]
    _mean_at(addresses, weights, start, stop, out)


@kernel
def _mean_at(
    addresses: np.ndarray, weights: np.ndarray, start: int, stop: int, out: np.ndarray
) -> None:
    active = np.flatnonzero(weights)
    mean = np.empty(_BLOCK, out.dtype)
    same = np.empty(_BLOCK, np.bool_)
    out_address, mean_address = np.intp(out.ctypes.data), np.intp(mean.ctypes.data)
    first_weight, last_weight = weights[active[0]], weights[active[-1]]
    # The loop makes no slices, whose reference counts would halve its speed. Its indices are
    # unsigned, as a check for negative ones would keep it from being vectorised.
    for position in range(start, stop, _BLOCK):
        offset, count = position * out.itemsize, np.uintp(min(_BLOCK, stop - position))
        first = _pointer(addresses[active[0]] + offset, out)
        if len(active) == 2:  # The commonest case needs only one pass.
            last = _pointer(addresses[active[1]] + offset, out)
            for i in range(count):
                kept, other = first[i], last[i]
                total = kept * first_weight + other * last_weight
                mean[i] = kept if kept == other else total
        else:
            for i in range(count):
                mean[i] = first[i] * first_weight
                same[i] = True
            for turn in range(1, len(active)):
                row, weight = _pointer(addresses[active[turn]] + offset, out), weights[active[turn]]
                for i in range(count):
                    mean[i] += row[i] * weight
                    same[i] &= row[i] == first[i]
            for i in range(count):
                kept, total = first[i], mean[i]
                mean[i] = kept if same[i] else total

        for rank in range(len(addresses)):
            row = _pointer(addresses[rank] + offset, out)
            for i in range(count):
                row[i] = mean[i]
        # Nothing reads `out` soon, so it should not push the replicas out of the caches.
        if count == _BLOCK and out_address % _LINE_BYTES == 0:
            target = out_address + (position - start) * out.itemsize
            for line in range(0, _BLOCK * out.itemsize, _LINE_BYTES):
                _stream_line(target + line, mean_address + line)
        else:
            for i in range(count):
                out[np.uintp(position - start) + i] = mean[i]
    _finish_streaming()
