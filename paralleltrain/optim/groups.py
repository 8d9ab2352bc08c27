"""Finding the optimizers and parameters in what the Builder was given."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from paralleltrain.compat.optimizer_steps import BASE_ATTRIBUTES
from paralleltrain.serialization.tensors import is_dense

_TENSORS = (torch.Tensor, torch.nn.Parameter)


def parameters_in(*optimizers: Optimizer) -> list[torch.Tensor]:
    """In the order of their groups."""
    groups = (group for each in optimizers for group in each.param_groups)
    return [parameter for group in groups for parameter in group["params"]]


def optimizers_in(optimizer: Any) -> list[Optimizer]:
    """The one optimizer, or those of a dict."""
    return list(optimizer.values()) if isinstance(optimizer, Mapping) else [optimizer]


def with_inner(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """These, and after them those that they wrap, as SAM and Lookahead do."""
    found = list(optimizers)
    for outer in found:
        for each in vars(outer).values():
            if isinstance(each, Optimizer) and not any(each is known for known in found):
                found.append(each)
    return found


def optimizer_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """The numbers and tensors, also in containers, that a subclass keeps outside its `state`."""
    if type(optimizer).__module__.startswith("torch."):
        return {}
    own = {n: value for n, value in vars(optimizer).items() if n not in BASE_ATTRIBUTES}
    weights = {each.data_ptr() for each in parameters_in(optimizer) if type(each) in _TENSORS}

    def is_plain(value: Any) -> bool:
        if type(value) is dict:
            return all(type(key) in (str, int) and is_plain(each) for key, each in value.items())
        if type(value) in (list, tuple):
            return all(map(is_plain, value))
        if type(value) is torch.Tensor:
            return is_dense(value) and value.data_ptr() not in weights
        return value is None or type(value) in (bool, int, float, str)

    return {name: value for name, value in own.items() if is_plain(value)}
