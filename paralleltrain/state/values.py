"""Comparing and copying hyperparameters and state."""

from typing import Any

import torch

NUMBERS = (bool, int, float)


def same_value(first: Any, second: Any) -> bool:
    """Equality for hyperparameters and state, under which NaN equals itself."""
    if first is second:
        return True
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        second = second.to(first.device)
        if first.is_sparse or second.is_sparse:
            pair = (each.to_sparse().coalesce() for each in (first, second))
            return same_value(*((each.indices(), each.values()) for each in pair))
        return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(same_value, first, second))
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same_value(first[k], second[k]) for k in first)
    equal = first == second
    return bool(equal.all() if hasattr(equal, "all") else equal)


def copy_of(value: Any) -> Any:
    """A copy of tensors and plain containers. Other objects are taken to be constant."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if type(value) is dict:
        return {key: copy_of(part) for key, part in value.items()}
    return type(value)(map(copy_of, value)) if type(value) in (list, tuple) else value
