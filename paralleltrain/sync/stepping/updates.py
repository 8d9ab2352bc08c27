"""SGD with momentum and Adam, in fewer passes over memory than torch makes.

An update serves one parameter, and is made from flat arrays of it and of its `state` tensors.
`settings` gives what a step needs of a parameter group, or None if only torch can take it. A call
steps by the gradient at an address, and returns whether the parameter is still finite.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

# Adam's three passes go over so many floats at a time, which stay in the processor's cache.
_BLOCK = 1 << 15
_FLOAT_BYTES = 4


class Momentum:
    state: tuple[str, ...] = ("momentum_buffer",)

    def __init__(self, *arrays: np.ndarray) -> None:
        self._parameter, self._velocity = arrays
        self._kernel = _kernels().momentum_step

    @staticmethod
    def settings(group: Mapping[str, Any]) -> Any:
        numbers = [group[name] for name in ("lr", "momentum", "dampening", "weight_decay")]
        if not _are_numbers(numbers) or not group["momentum"]:
            return None
        rate, momentum, dampening, decay = numbers
        return np.array((-rate, momentum, 1 - dampening, decay, group["nesterov"]), np.float32)

    def __call__(self, gradient: int, settings: Any) -> bool:
        return self._kernel(self._parameter, gradient, self._velocity, settings)


class Adam:
    """The square root is left to torch, whose own is not correctly rounded on every build."""

    state: tuple[str, ...] = ("exp_avg", "exp_avg_sq", "step")

    def __init__(self, *arrays: np.ndarray) -> None:
        parameter, mean, square, self._count = arrays
        self._blocks: list[tuple[Any, ...]] = []
        for start in range(0, len(parameter), _BLOCK):
            parts = [each[start : start + _BLOCK] for each in (parameter, mean, square)]
            parts.append(_scratch()[: len(parts[0])])
            self._blocks.append((start * _FLOAT_BYTES, *parts, *map(torch.from_numpy, parts[2:])))
        self._moments, self._move = _kernels().adam_moments, _kernels().adam_move

    @staticmethod
    def settings(group: Mapping[str, Any]) -> Any:
        numbers = [group["lr"], *group["betas"], group["eps"], group["weight_decay"]]
        # From a weight of a half, torch's lerp takes another formula.
        if not _are_numbers(numbers) or group["amsgrad"] or np.float32(1 - numbers[1]) >= 0.5:
            return None
        rate, first, second, epsilon, decay = map(float, numbers)
        shrinking, decay = (
            (1 - rate * decay, 0) if group["decoupled_weight_decay"] else (1.0, decay)
        )
        moments = np.array((1 - first, second, 1 - second, decay), np.float32)
        return moments, shrinking, rate, first, second, epsilon

    def __call__(self, gradient: int, settings: Any) -> bool:
        moments, shrinking, rate, first, second, epsilon = settings
        self._count[0] += 1
        count = self._count.item()
        size, correction = -(rate / (1 - first**count)), (1 - second**count) ** 0.5
        is_finite = True
        for offset, parameter, mean, square, root, square_tensor, root_tensor in self._blocks:
            self._moments(parameter, gradient + offset, mean, square, moments)
            torch.sqrt(square_tensor, out=root_tensor)
            is_finite &= self._move(parameter, mean, root, shrinking, size, correction, epsilon)
        return is_finite


Update = Momentum | Adam


def _are_numbers(values: list[Any]) -> bool:
    return all(isinstance(each, int | float) for each in values)


@functools.cache
def _scratch() -> np.ndarray:
    return np.empty(_BLOCK, np.float32)


def _kernels() -> Any:
    # Imported late, as numba is slow to load.
    from paralleltrain.sync.stepping import kernels

    return kernels
