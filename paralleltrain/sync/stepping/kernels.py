"""Compiled updates of one parameter. Those that write it return whether it is still finite.

A gradient is new in every step, and comes as an address, since making an array of it is slow.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from paralleltrain.sync.compiling import dividing_kernel, kernel

_INFINITY = np.float32(np.inf)


@intrinsic
def _multiply_add(_: Any, first: Any, second: Any, addend: Any) -> Any:
    """Rounded once, as in torch's `add(addend, first, alpha=second)`."""
    return first(first, first, first), lambda _, builder, __, values: builder.fma(*values)


@intrinsic
def _floats_at(_: Any, address: Any) -> Any:
    pointer = numba.types.CPointer(numba.float32)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(pointer))

    return pointer(numba.intp), generate


@kernel
def momentum_step(
    parameter: np.ndarray, address: int, velocity: np.ndarray, settings: np.ndarray
) -> bool:
    """`settings`: -lr, momentum, 1 - dampening, weight decay, Nesterov."""
    rate, momentum, gain, decay = settings[0], settings[1], settings[2], settings[3]
    nesterov, gradient = settings[4] != 0, numba.carray(_floats_at(address), len(parameter))
    is_finite = True
    for i in range(len(parameter)):
        value, slope = parameter[i], gradient[i]
        if decay != 0:
            slope = _multiply_add(value, decay, slope)
        speed = _multiply_add(slope, gain, velocity[i] * momentum)
        velocity[i] = speed
        if nesterov:
            speed = _multiply_add(speed, momentum, slope)
        parameter[i] = value = _multiply_add(speed, rate, value)
        is_finite &= abs(value) < _INFINITY
    return is_finite


@kernel
def adam_moments(
    parameter: np.ndarray, address: int, mean: np.ndarray, square: np.ndarray, settings: np.ndarray
) -> None:
    """`settings`: 1 - beta1 (below a half), beta2, 1 - beta2, coupled weight decay."""
    gain, memory, square_gain, decay = settings[0], settings[1], settings[2], settings[3]
    gradient = numba.carray(_floats_at(address), len(parameter))
    for i in range(len(parameter)):
        slope = gradient[i]
        if decay != 0:
            slope = _multiply_add(parameter[i], decay, slope)
        mean[i] = _multiply_add(gain, slope - mean[i], mean[i])
        square[i] = _multiply_add(square_gain * slope, slope, square[i] * memory)


@dividing_kernel
def adam_move(
    parameter: np.ndarray,
    mean: np.ndarray,
    root: np.ndarray,
    shrinking: float,
    rate: float,
    correction: float,
    epsilon: float,
) -> bool:
    kept, size = np.float32(shrinking), np.float32(rate)
    scale, floor = np.float32(correction), np.float32(epsilon)
    is_finite = True
    for i in range(len(parameter)):
        parameter[i] = value = parameter[i] * kept + size * mean[i] / (root[i] / scale + floor)
        is_finite &= abs(value) < _INFINITY
    return is_finite
