"""The compiled kernels behind `slices`. Their loops make no slices, and use unsigned indices."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from paralleltrain.sync.compiling import dividing_kernel, kernel, summing_kernel
from paralleltrain.sync.stepping.slices import (
    ADAM,
    BLOCK,
    COLUMNS,
    COUNT,
    DECAY,
    EMA_SHARE,
    EPSILON,
    FIRST,
    KIND,
    MOMENTUM,
    RATE,
    SCALE,
    SECOND,
    SIGN,
    SKIP,
    VARIANT,
)


@intrinsic
def _pointer(_: Any, address: Any, like: Any) -> Any:
    """To elements of the array `like`'s type."""
    kind = numba.types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return kind(numba.intp, like), generate


@intrinsic
def _keep_order(_: Any) -> Any:
    """The compiler moves no write across this. A killed process's writes all land, in order."""

    def generate(_: Any, builder: Any, *__: Any) -> None:
        builder.fence("release")

    return numba.void(), generate


@kernel
def _at(table: np.ndarray, row: int, column: int) -> Any:
    address = np.intp(table.ctypes.data) + row * table.strides[0] + column * table.itemsize
    return _pointer(address, table)


@kernel
def store(row: np.ndarray, address: int, adds: bool) -> bool:
    """Copy or add the gradient at that address, and return whether it is finite."""
    gradient, is_finite = _pointer(address, row), True
    limit = np.full(1, np.inf, row.dtype)[0]
    if adds:
        for i in range(np.uintp(len(row))):
            row[i] += gradient[i]
            is_finite &= abs(gradient[i]) < limit
    else:
        for i in range(np.uintp(len(row))):
            row[i] = gradient[i]
            is_finite &= abs(gradient[i]) < limit
    return is_finite


@kernel
def _add_up(gradients: np.ndarray, start: int, count: int, total: np.ndarray) -> None:
    first = _at(gradients, 0, start)
    if len(gradients) == 1:
        for i in range(np.uintp(count)):
            total[i] = first[i]
        return
    second = _at(gradients, 1, start)
    for i in range(np.uintp(count)):
        total[i] = first[i] + second[i]
    for rank in range(2, len(gradients)):
        row = _at(gradients, rank, start)
        for i in range(np.uintp(count)):
            total[i] += row[i]


@summing_kernel
def square_of_sum(gradients: np.ndarray, start: int, stop: int) -> float:
    """The squared norm of those columns of the rows' sum."""
    total, square = np.empty(BLOCK, gradients.dtype), 0.0
    for position in range(start, stop, BLOCK):
        count = min(BLOCK, stop - position)
        _add_up(gradients, position, count, total)
        for i in range(np.uintp(count)):
            square += np.float64(total[i]) ** 2
    return square


@dividing_kernel
def _new_values(
    values: np.ndarray,
    start: int,
    count: int,
    slope: np.ndarray,
    kind: int,
    numbers: np.ndarray,
    journal: np.ndarray,
) -> None:
    weight, new_weight = _at(values, 0, start), _at(journal, 0, 0)
    first, new_first = _at(values, 1, start), _at(journal, 1, 0)
    scale, decay, kept, rate = numbers[0], numbers[1], numbers[2], numbers[3]
    memory, gain, a, b, root, epsilon = (
        numbers[4],
        numbers[5],
        numbers[6],
        numbers[7],
        numbers[8],
        numbers[9],
    )
    if decay == 0:  # Zero times a mask's infinite weight would be NaN.
        for i in range(np.uintp(count)):
            slope[i] *= scale
    else:
        for i in range(np.uintp(count)):
            slope[i] = slope[i] * scale + weight[i] * decay
    if kind == ADAM:
        second, new_second = _at(values, 2, start), _at(journal, 2, 0)
        for i in range(np.uintp(count)):
            new_first[i] = first[i] + (slope[i] - first[i]) * gain
        for i in range(np.uintp(count)):
            new_second[i] = second[i] * a + slope[i] * slope[i] * b
        for i in range(np.uintp(count)):
            step = new_first[i] / (np.sqrt(new_second[i]) * root + epsilon)
            new_weight[i] = weight[i] * kept - step * rate
    elif kind == MOMENTUM:
        for i in range(np.uintp(count)):
            new_first[i] = speed = first[i] * memory + slope[i] * gain
            new_weight[i] = weight[i] - (slope[i] * a + speed * b) * rate
    else:
        for i in range(np.uintp(count)):
            new_weight[i] = weight[i] - slope[i] * rate


@kernel
def _new_averages(
    values: np.ndarray, start: int, count: int, kind: int, share: Any, journal: np.ndarray
) -> None:
    weight = _at(values, 0, start) if kind == SKIP else _at(journal, 0, 0)
    average, new_average = _at(values, len(values) - 1, start), _at(journal, 3, 0)
    if share == 1:
        for i in range(np.uintp(count)):
            new_average[i] = weight[i]
    else:
        for i in range(np.uintp(count)):
            new_average[i] = average[i] + (weight[i] - average[i]) * share


@dividing_kernel
def _read_numbers(row: np.ndarray, numbers: np.ndarray) -> None:
    """What `_new_values` multiplies by, in the weights' own type."""
    rate, decay, first, second = row[RATE], row[DECAY], row[FIRST], row[SECOND]
    numbers[0], numbers[1], numbers[2], numbers[3] = row[SCALE] * row[SIGN], decay, 1, rate
    numbers[10] = row[EMA_SHARE]
    if row[KIND] == ADAM:
        if row[VARIANT]:
            numbers[1], numbers[2] = 0, 1 - rate * decay
        numbers[3] = rate / (1 - first ** row[COUNT])
        numbers[5], numbers[6], numbers[7] = 1 - first, second, 1 - second
        numbers[8], numbers[9] = 1 / np.sqrt(1 - second ** row[COUNT]), row[EPSILON]
    else:
        # The first gradient becomes the momentum as it is.
        numbers[4], numbers[5] = first, 1.0 if row[COUNT] == 1 else 1 - second
        numbers[6], numbers[7] = row[VARIANT], first if row[VARIANT] else 1.0


@kernel
def step(
    values: np.ndarray,
    gradients: np.ndarray,
    table: np.ndarray,
    bounds: np.ndarray,
    stop: int,
    mark: np.ndarray,
    journal: np.ndarray,
) -> None:
    """Step from the mark to column `stop`. A call that is killed can be made again.

    Args:
        values: The weights, and below them their moments and any moving average.
        bounds: The column at which each parameter begins, and the last one's end.
        mark: Twice the next column, plus 1 if the journal holds the new values from there on.
    """
    slope, numbers = np.empty(BLOCK, values.dtype), np.zeros(11, values.dtype)
    for number in range(len(table)):
        kind, end = int(table[number, KIND]), min(bounds[number + 1], stop)
        if mark[0] // 2 >= end:
            continue
        _read_numbers(table[number], numbers)
        share = numbers[10]
        for start in range(mark[0] // 2, end if kind != SKIP or share else 0, BLOCK):
            count = min(BLOCK, end - start)
            if mark[0] % 2 == 0:
                if kind != SKIP:
                    _add_up(gradients, start, count, slope)
                    _new_values(values, start, count, slope, kind, numbers, journal)
                if share:
                    _new_averages(values, start, count, kind, share, journal)
                _keep_order()
                mark[0] = 2 * start + 1
                _keep_order()
            for row in range(kind):  # Each kind has one moment more than the one before it.
                target, source = _at(values, row, start), _at(journal, row, 0)
                for i in range(np.uintp(count)):
                    target[i] = source[i]
            if share:
                target, source = _at(values, len(values) - 1, start), _at(journal, 3, 0)
                for i in range(np.uintp(count)):
                    target[i] = source[i]
            _keep_order()
            mark[0] = 2 * (start + count)
            _keep_order()
        mark[0] = 2 * end


def compile_for(dtype: np.dtype) -> None:
    values, bounds = np.zeros((1, 0), dtype), np.zeros(1, np.int64)
    store(values[0], 0, False)
    square_of_sum(values, 0, 0)
    step(values, values, np.zeros((0, COLUMNS)), bounds, 0, bounds, values)
