"""`portable`'s operations for contiguous CPU tensors, compiled. See there for what each does.

Kernels do not check bounds, so the codecs check every message first.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from torch import Tensor, from_numpy

from paralleltrain.sync.compiling import kernel, summing_kernel

_WORD = 64
_LINE_BYTES = 64
_AHEAD_BYTES = 4096


def select(values: Tensor, base: Tensor | None, threshold: float) -> tuple[Tensor, Tensor]:
    array, capacity = values.numpy(), len(values) // 128 + _WORD
    arguments = (array, None if base is None else base.numpy(), array.dtype.type(threshold))
    while True:
        indices, hits = np.empty(capacity, np.int64), np.empty(capacity, array.dtype)
        count = _select(*arguments, indices, hits)
        if count <= capacity:
            return from_numpy(indices[:count]), from_numpy(hits[:count])
        capacity = count


def _prefetch(builder: Any, address: Any, length: int) -> None:
    """Each hit is a mispredicted branch, which would otherwise stall the stream from memory."""
    pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
    prefetch = builder.module.declare_intrinsic("llvm.prefetch", fnty=kind)
    for offset in range(_AHEAD_BYTES, _AHEAD_BYTES + length, _LINE_BYTES):
        line = builder.gep(builder.bitcast(address, pointer), [flag(offset)])
        builder.call(prefetch, [line, flag(0), flag(3), flag(1)])


@intrinsic
def _hit_mask(_: Any, values: Any, base: Any, start: Any, threshold: Any) -> Any:
    """A bit for each of `_WORD` elements from `start`. Written as a loop, this is half as fast."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        *arrays, first, limit = arguments
        vector, lanes = ir.VectorType(limit.type, _WORD), ir.VectorType(ir.IntType(32), _WORD)
        loaded = []
        for kind, array in zip(signature.args, arrays, strict=False):
            if kind != numba.none:
                data = context.make_array(kind)(context, builder, array).data
                address = builder.gep(data, [first])
                loaded.append(builder.load(builder.bitcast(address, vector.as_pointer()), align=1))
                _prefetch(builder, address, _WORD * kind.dtype.bitwidth // 8)
        found = builder.fsub(*loaded) if len(loaded) == 2 else loaded[0]
        limits = builder.insert_element(vector(None), limit, ir.IntType(32)(0))
        limits = builder.shuffle_vector(limits, limits, lanes(None))
        above = builder.fcmp_ordered(">=", found, limits)
        below = builder.fcmp_ordered("<=", found, builder.fneg(limits))
        return builder.bitcast(builder.or_(above, below), ir.IntType(_WORD))

    if values.layout == "C" and (base == numba.none or base == values):
        return numba.uint64(values, base, numba.intp, values.dtype), generate
    return None


@kernel
def _select(
    values: np.ndarray,
    base: np.ndarray | None,
    threshold: float,
    indices: np.ndarray,
    hits: np.ndarray,
) -> int:
    """Count all hits, and store those that fit."""
    count, one = 0, np.uint64(1)
    for start in range(0, len(values), _WORD):
        if start + _WORD <= len(values):
            mask = _hit_mask(values, base, start, threshold)
        else:
            mask = np.uint64(0)
            for at in range(start, len(values)):
                value = values[at] if base is None else values[at] - base[at]
                mask |= np.uint64(abs(value) >= threshold) << np.uint64(at - start)
        while mask:
            index = np.uintp(start) + trailing_zeros(mask)
            if count < len(indices):
                indices[count] = index
                hits[count] = values[index] if base is None else values[index] - base[index]
            count += 1
            mask &= mask - one
    return count


def trim(
    indices: Tensor, hits: Tensor, threshold: float, most: int
) -> tuple[Tensor, Tensor, float]:
    kept, negative, mean = _trim(indices.numpy(), hits.numpy(), threshold, most)
    return from_numpy(kept), from_numpy(negative), mean


@kernel
def _trim(
    indices: np.ndarray, hits: np.ndarray, threshold: float, most: int
) -> tuple[np.ndarray, np.ndarray, float]:
    room = most
    for i in range(len(hits)):
        room -= abs(hits[i]) > threshold
    kept, negative = np.empty_like(indices), np.empty(len(hits), np.bool_)
    count, total = 0, 0.0
    for i in range(len(hits)):
        kept[count], negative[count] = indices[i], hits[i] < 0
        fills_room = (abs(hits[i]) == threshold) & (room > 0)
        is_kept = (abs(hits[i]) > threshold) | fills_room
        room, count = room - fills_room, count + is_kept
        total += abs(hits[i]) if is_kept else 0
    return kept[:count], negative[:count], total / count


def add_quanta(target: Tensor, indices: Tensor, negative: Tensor, quantum: float) -> None:
    array = target.numpy()
    _add_quanta(array, indices.numpy(), negative.numpy(), array.dtype.type(quantum))


@kernel
def _add_quanta(
    target: np.ndarray, indices: np.ndarray, negative: np.ndarray, quantum: float
) -> None:
    if len(indices) and indices[-1] >= len(target):
        raise IndexError("An update is longer than its target.")
    for i in range(len(indices)):
        target[indices[i]] += -quantum if negative[i] else quantum


def pack_bits(bits: Tensor) -> Tensor:
    return from_numpy(np.packbits(bits.numpy(), bitorder="little"))


def unpack_bits(packed: Tensor, count: int) -> Tensor:
    return from_numpy(np.unpackbits(packed.numpy(), count=count, bitorder="little").view(bool))


def set_bits(positions: Tensor, length: int) -> Tensor:
    bits = np.zeros(length, bool)
    bits[positions.numpy()] = True
    return pack_bits(from_numpy(bits))


def find_bits(packed: Tensor, _count: int) -> Tensor:
    return from_numpy(np.flatnonzero(unpack_bits(packed, 8 * len(packed)).numpy()))


def pack_indices(indices: Tensor, low_bits: int, high_length: int) -> list[Tensor]:
    low = np.zeros(-(-len(indices) * low_bits // 8), np.uint8)
    high = np.zeros(-(-high_length // 8), np.uint8)
    _pack_indices(indices.numpy(), low_bits, low, high)
    return [from_numpy(low), from_numpy(high)]


@kernel
def _pack_indices(indices: np.ndarray, low_bits: int, low: np.ndarray, high: np.ndarray) -> None:
    held = held_bits = written = 0
    for i in range(len(indices)):
        position = (indices[i] >> low_bits) + i
        high[position >> 3] |= 1 << (position & 7)
        held |= (indices[i] & ((1 << low_bits) - 1)) << held_bits
        held_bits += low_bits
        while held_bits >= 8:
            low[written] = held & 255
            held, held_bits, written = held >> 8, held_bits - 8, written + 1
    if held_bits:
        low[written] = held


def unpack_indices(low: Tensor, high_positions: Tensor, low_bits: int) -> Tensor:
    return from_numpy(_unpack_indices(low.numpy(), high_positions.numpy(), low_bits))


@kernel
def _unpack_indices(low: np.ndarray, high_positions: np.ndarray, low_bits: int) -> np.ndarray:
    indices = np.empty_like(high_positions)
    held = held_bits = read = 0
    for i in range(len(indices)):
        while held_bits < low_bits:
            held |= int(low[read]) << held_bits
            held_bits, read = held_bits + 8, read + 1
        indices[i] = (high_positions[i] - i) << low_bits | held & ((1 << low_bits) - 1)
        held, held_bits = held >> low_bits, held_bits - low_bits
    return indices


def ascend_below(indices: Tensor, size: int) -> bool:
    return _ascend_below(indices.numpy(), size)


@kernel
def _ascend_below(indices: np.ndarray, size: int) -> bool:
    previous = -1
    for index in indices:
        if index <= previous:
            return False
        previous = index
    return previous < size


def round_to_signs(matrix: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    means = torch.empty(len(matrix), 2, dtype=torch.float32)
    negative = torch.empty(matrix.shape, dtype=torch.bool)
    _round_to_signs(matrix.numpy(), residual.numpy(), means.numpy(), negative.numpy())
    return means, negative


@summing_kernel
def _round_to_signs(
    matrix: np.ndarray, residual: np.ndarray, means: np.ndarray, negative: np.ndarray
) -> None:
    rows, width = matrix.shape
    zero = matrix.dtype.type(0)
    for row in range(rows):
        above, below, count = zero, zero, 0
        for i in range(width):
            value = residual[row, i] + matrix[row, i]
            residual[row, i] = value
            above += zero if value < 0 else value
            below += value if value < 0 else zero
            count += value < 0
        means[row, 0], means[row, 1] = above / max(width - count, 1), below / max(count, 1)
        high, low = means[row, 0], means[row, 1]
        for i in range(width):
            value = residual[row, i]
            negative[row, i] = value < 0
            residual[row, i] = value - (low if value < 0 else high)


def add_signs(matrix: Tensor, means: Tensor, negative: Tensor) -> None:
    _add_signs(matrix.numpy(), means.numpy(), negative.numpy())


@kernel
def _add_signs(matrix: np.ndarray, means: np.ndarray, negative: np.ndarray) -> None:
    for row in range(matrix.shape[0]):
        high, low = means[row, 0], means[row, 1]
        for i in range(matrix.shape[1]):
            matrix[row, i] += low if negative[row, i] else high
