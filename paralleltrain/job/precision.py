"""Mixed precision: weights stay as they are, and operators compute in 16 bits."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from paralleltrain.input.batches import map_leaves

COMPUTE_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(
    precision: str, device: torch.device, cache: bool = True
) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """A function that gives the context for a forward pass."""
    if precision == "fp32":
        return contextlib.nullcontext
    dtype = COMPUTE_TYPES[precision]
    return functools.partial(torch.autocast, device.type, dtype, cache_enabled=cache)


def outside_autocast(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    return torch.autocast(device.type, enabled=False)(function)


def widened(output: Any, precision: str) -> Any:
    """`output` with float32 in place of the type that autocast computed in."""
    if precision == "fp32":
        return output

    def widen(leaf: Any) -> Any:
        is_narrow = isinstance(leaf, torch.Tensor) and leaf.dtype is COMPUTE_TYPES[precision]
        return leaf.float() if is_narrow else leaf

    return map_leaves(widen, output)


def make_scaler(precision: str) -> torch.amp.GradScaler | None:
    # It keeps its scale wherever the loss is. One for "cuda" would turn itself off without a GPU.
    return torch.amp.GradScaler("cpu") if precision == "fp16" else None
