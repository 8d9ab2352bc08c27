"""A module's own tables. Unlike the public iterators, they are quick, writable, and hold Nones."""

import collections
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

_Table = Callable[[nn.Module], dict[str, torch.Tensor | None]]
own_parameters: _Table = operator.attrgetter("_parameters")
own_buffers: _Table = operator.attrgetter("_buffers")


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def as_state_dict(weights: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """With the modules' versions, without which they would take it for one of an old torch."""
    ordered: Any = collections.OrderedDict(weights)
    ordered._metadata = getattr(model.state_dict(), "_metadata", None)
    return ordered
