"""Changing how the driver's weights lie in memory, but not their values."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from paralleltrain.serialization.tensors import is_dense


def to_channels_last(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """In place. A weight's optimizer state goes with it, as fused steps take them to lie alike."""
    weights = [each for each in model.parameters() if not nn.parameter.is_lazy(each)]
    weights = [each for each in weights if is_dense(each) and each.dim() == 4]
    if not weights:
        raise ValueError(
            "channels_last has no effect, as the model has no 4-D weights, such as a Conv2d's. "
            "Leave it out, also from PARALLELTRAIN_CHANNELS_LAST. Lazy layers need their shapes "
            "first: call the model once."
        )
    for weight in weights:
        tensors = [value for each in optimizers for value in each.state.get(weight, {}).values()]
        tensors += (weight, weight.grad)
        for tensor in tensors:
            if is_dense(tensor) and tensor.shape == weight.shape:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)
