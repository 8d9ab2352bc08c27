"""Taking nested inputs and outputs apart into their leaves, and putting them together again."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from paralleltrain.input.batches import parts_of, rebuild


def flatten(value: Any) -> tuple[list[Any], Hashable]:
    """The leaves of `value`, and its form, which is equal for values that nest alike."""
    leaves: list[Any] = []
    return leaves, _collect(value, leaves)


def _collect(value: Any, leaves: list[Any]) -> Hashable:
    if (parts := _parts(value)) is None:
        leaves.append(value)
        return None
    kind: type = type(value)
    return kind, tuple([(key, _collect(part, leaves)) for key, part in parts.items()])


def unflatten(like: Any, leaves: Iterator[Any]) -> Any:
    """New containers that nest as `like` does, holding the next of `leaves`."""
    if (parts := _parts(like)) is None:
        return next(leaves)
    return rebuild(like, {key: unflatten(part, leaves) for key, part in parts.items()})


def own_copy(output: Any, device: torch.device) -> Any:
    """A model may return its own state, or a buffer that its next pass writes to."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return (leaf.detach() if leaf.requires_grad else leaf).to(device, copy=True)
        if isinstance(leaf, PackedSequence):
            order = copied(leaf.sorted_indices), copied(leaf.unsorted_indices)
            return PackedSequence(copied(leaf.data), leaf.batch_sizes.clone(), *order)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    if isinstance(output, torch.Tensor):
        return copied(output)
    leaves, _ = flatten(output)
    return unflatten(output, map(copied, leaves))


def has_rows(leaf: Any) -> bool:
    """Whether it is a tensor that can be joined and cut along an axis."""
    return (
        isinstance(leaf, torch.Tensor)
        and leaf.layout is torch.strided
        and not (leaf.is_nested or leaf.is_quantized)
        and leaf.ndim > 0
    )


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """Stricter than `parts_of`, as two callers' answers must share nothing that can change."""
    if type(value) is torch.Tensor:
        return None
    is_custom_mapping = isinstance(value, MutableMapping) and not isinstance(value, dict)
    if is_custom_mapping and not hasattr(value, "__copy__"):
        return None  # Filling a shallow copy of it could change the original.
    if not dataclasses.is_dataclass(value) or isinstance(value, type | Mapping):
        return parts_of(value)
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return {name: getattr(value, name) for name in (*names, *getattr(value, "__dict__", ()))}
