"""The optimizers that step each element of a weight by itself, so that any slice can go alone."""

from typing import Any

import torch
from torch import optim

from paralleltrain.compat.optimizer_steps import has_own_step, has_step_hooks

_KINDS = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Rprop, optim.ASGD),
)
#: The names of their state that is one number for a weight. The rest has the weight's shape.
SCALAR_STATE = frozenset(("step", "mu_product", "eta", "mu"))


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """As it is now: a hook, or state that someone else has added, may need whole tensors."""
    if type(optimizer) not in _KINDS or has_step_hooks(optimizer) or has_own_step(optimizer):
        return False
    return not any(group.get("differentiable") for group in optimizer.param_groups) and all(
        isinstance(weight, torch.Tensor) and _is_usual(name, value, weight)
        for weight, state in optimizer.state.items()
        for name, value in state.items()
    )


def _is_usual(name: str, value: Any, weight: torch.Tensor) -> bool:
    if type(value) is not torch.Tensor or value.is_sparse:
        return False
    if name in SCALAR_STATE:
        return value.ndim == 0
    return (value.shape, value.dtype) == (weight.shape, weight.dtype)
