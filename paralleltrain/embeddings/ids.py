"""Finding a model's tables, and checking the ids that are looked up in them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paralleltrain.compat.modules import own_parameters
from paralleltrain.errors import DataError
from paralleltrain.optim.updates import update_name
from paralleltrain.serialization.tensors import is_dense

_TORCHS_FORWARDS = (nn.Embedding.forward, nn.EmbeddingBag.forward)


def is_table(module: nn.Module) -> bool:
    return (
        isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and module.sparse
        and own_parameters(module).get("weight") is not None
    )


def named_modules(roots: Mapping[str, nn.Module]) -> Iterator[tuple[str, Any]]:
    """Each with the prefix of its parameters' names, which for the model's own is their path."""
    for prefix, root in roots.items():
        for path, module in root.named_modules(prefix="" if prefix == "model" else prefix):
            yield f"{path}." if path else "", module


def tables_in(roots: Mapping[str, nn.Module]) -> dict[str, nn.Parameter]:
    """The weights of embeddings with sparse=True, each under its first name."""
    found: dict[int, tuple[str, nn.Parameter]] = {}
    for prefix, module in named_modules(roots):
        if is_table(module):
            found.setdefault(id(module.weight), (f"{prefix}weight", module.weight))
    return dict(found.values())


def other_use(weight: torch.Tensor, roots: Mapping[str, nn.Module]) -> str | None:
    """Its name in a layer that is no sparse embedding, such as a tied output layer."""
    for prefix, module in named_modules(roots):
        for name, each in own_parameters(module).items():
            if each is weight and not is_table(module):
                return prefix + name
    return None


def followed_tables(
    roots: Mapping[str, nn.Module], optimizers: Sequence[Optimizer]
) -> list[nn.Parameter]:
    """The tables whose gradients tell which of their rows change. Others are weights like any."""
    return [
        weight
        for weight in tables_in(roots).values()
        if all(update_name(each) for each, _ in groups_holding(weight, optimizers))
        and not other_use(weight, roots)
    ]


def groups_holding(
    weight: torch.Tensor, optimizers: Sequence[Optimizer]
) -> list[tuple[Optimizer, dict[str, Any]]]:
    return [
        (optimizer, group)
        for optimizer in optimizers
        for group in optimizer.param_groups
        if any(each is weight for each in group["params"])
    ]


def row_states(
    weight: torch.Tensor, optimizers: Sequence[Optimizer]
) -> Iterator[tuple[int, str, torch.Tensor]]:
    """Its optimizer state that has a row for each id, with the optimizer's number and its name."""
    for number, optimizer in enumerate(optimizers):
        for name, each in optimizer.state.get(weight, {}).items():
            if isinstance(each, torch.Tensor) and each.ndim == 2:
                yield number, name, each


def check_ids(table: str, rows: int, ids: torch.Tensor) -> None:
    if ids.dtype not in (torch.int64, torch.int32):
        raise DataError(f"The table {table} takes ids of torch.int64 or int32, not {ids.dtype}.")
    low, high = map(int, ids.aminmax()) if ids.numel() else (0, -1)
    if low < 0 or high >= rows:
        raise DataError(
            f"The table {table} has ids from 0 to {rows - 1}, and was asked for "
            f"{low if low < 0 else high}. Give it more rows, or map the ids into that range."
        )


def check_ids_on_lookup(roots: Mapping[str, nn.Module]) -> None:
    """For replicated tables, as torch's own error names neither the table nor the id."""
    for prefix, module in named_modules(roots):
        # A forward of the user's may map its input to other ids.
        if is_table(module) and getattr(module.forward, "__func__", None) in _TORCHS_FORWARDS:
            module.register_forward_pre_hook(functools.partial(_check_input, f"{prefix}weight"))


def _check_input(table: str, module: Any, inputs: tuple[Any, ...]) -> None:
    if inputs and is_dense(inputs[0]) and not torch.compiler.is_compiling():
        check_ids(table, len(module.weight), inputs[0])
