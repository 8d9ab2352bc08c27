"""Noticing a train_step that trains nothing."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from paralleltrain.serialization.tensors import is_dense


@contextlib.contextmanager
def watching_for_backward(weights: Iterable[torch.Tensor]) -> Iterator[list[Any]]:
    """The list is empty unless a gradient has reached one of the weights."""
    reached: list[Any] = []
    trained = (each for each in weights if each.requires_grad and _has_values(each))
    with contextlib.ExitStack() as hooks:
        for each in trained:
            hooks.enter_context(each.register_hook(lambda _: reached.append(True)))
        yield reached


def _has_values(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and is_dense(tensor) and not tensor.is_meta
