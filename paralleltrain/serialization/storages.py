"""Tensors within a pickle: their memory as buffers, and the functions that rebuild them."""

import pickle
from typing import Any

import numpy as np
import torch
from torch import nn

from paralleltrain.serialization.tensors import tensor_bytes, tensor_from_bytes


class Storage:
    """Stands for one storage, so that the pickle's memo keeps its views together."""

    def __init__(self, tensor: torch.Tensor) -> None:
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        self._bytes = whole.set_(tensor.untyped_storage())
        self.views: list[torch.Tensor] = []

    def __reduce__(self) -> Any:
        return _build_storage, (buffer_of(self._bytes), self._bytes.device.type)


class Aliases(dict[tuple[Any, ...], Storage]):
    """The storages by their place in memory. Pickled last, when all their views have been met."""

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [view for each in self.values() if len(each.views) > 1 for view in each.views]

    def __reduce__(self) -> Any:
        return list, (self.tensors,)


def buffer_of(tensor: torch.Tensor) -> pickle.PickleBuffer:
    # Not of a memoryview: Python crashes if it collects one that is in use, as in a cycle.
    array: Any = tensor_bytes(tensor)
    return pickle.PickleBuffer(array)


def _build_storage(data: Any, device_type: str) -> torch.Tensor:
    if isinstance(data, np.ndarray):
        storage = torch.from_numpy(data)
    else:
        storage = tensor_from_bytes(data, torch.uint8, (len(data),))
    # A worker's current device is its own, whichever one the driver used.
    is_in_use = getattr(getattr(torch, device_type, None), "is_initialized", None)
    return storage.to(device_type) if is_in_use and is_in_use() else storage


def build_view(
    storage: torch.Tensor,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
    is_parameter: bool,
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    tensor.set_(storage.untyped_storage(), offset, shape, stride)
    if is_parameter:
        return nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def set_tensor_state(tensor: torch.Tensor, state: tuple[Any, ...]) -> None:
    attributes, backward_hooks, accumulate_hooks = state
    vars(tensor).update(attributes)
    if tensor.requires_grad:
        for hook in backward_hooks:
            tensor.register_hook(hook)
        for hook in accumulate_hooks:
            tensor.register_post_accumulate_grad_hook(hook)


def build_copy(
    data: Any,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
) -> torch.Tensor:
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device="cpu")
    tensor_bytes(tensor.as_strided((tensor.numel(),), (1,))).data[:] = data
    return tensor.requires_grad_(requires_grad)
