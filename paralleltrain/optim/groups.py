"""Finding the optimizers and parameters in what the Builder was given."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer


def parameters_in(*optimizers: Optimizer) -> list[torch.Tensor]:
    """In the order of their groups."""
    groups = (group for each in optimizers for group in each.param_groups)
    return [parameter for group in groups for parameter in group["params"]]


def optimizers_in(optimizer: Any) -> list[Optimizer]:
    """The one optimizer, or those of a dict."""
    return list(optimizer.values()) if isinstance(optimizer, Mapping) else [optimizer]
