"""Placed tables, to and from a checkpoint, with no copy of one in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from paralleltrain.checkpoint.checkpoint import Table
from paralleltrain.embeddings.ids import row_states
from paralleltrain.embeddings.on_disk import filled_like
from paralleltrain.job.job import Job


def tables_to_save(job: Job, optimizers: Sequence[Optimizer]) -> list[Table]:
    tables = []
    for weight in job.placed_tables().values():
        for root, module in job.named_roots().items():
            entries = module.state_dict(keep_vars=True).items()
            if names := [name for name, each in entries if each is weight]:
                tables.append(Table(root, names, None, weight))
                for number, part, each in row_states(weight, optimizers):
                    tables.append(Table(root, names, [number, part], each))
    return tables


def without_tables(job: Job, root: str) -> dict[str, Any]:
    """The `state_dict` of the "model" or the "loss"."""
    placed = {name for each in tables_to_save(job, ()) if each.root == root for name in each.names}
    entries = job.named_roots()[root].state_dict().items()
    return {name: each for name, each in entries if name not in placed}


def with_forms(saved: Mapping[str, Any], tables: Sequence[Table], root: str) -> dict[str, Any]:
    """What `without_tables` gave, with meta tensors for what it left out."""
    weights = (each for each in tables if each.root == root and each.state is None)
    return {**saved, **{name: each.values.form for each in weights for name in each.names}}


def load_tables(
    job: Job, optimizers: Sequence[Optimizer], tables: Sequence[Table]
) -> list[tuple[Optimizer, torch.Tensor, str, torch.Tensor]]:
    """Copy them in, whatever their placement is now.

    Returns:
        Each part of an optimizer's state, with its optimizer, table and name.
    """
    parts = []
    for root, names, state, pieces in tables:
        target = job.named_roots()[root].state_dict(keep_vars=True)[names[0]]
        if state is not None:
            optimizer, weight = optimizers[state[0]], target
            target = optimizer.state.get(weight, {}).get(state[1])
            if target is None or (target.shape, target.dtype) != (weight.shape, weight.dtype):
                target = filled_like(weight, 0).to(weight.device)
            parts.append((optimizer, weight, state[1], target))
        pieces.copy_into(target)
    return parts
