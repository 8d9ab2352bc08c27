"""The weighted mean of replicas in plain torch: for any device, and the kernel's oracle."""

from collections.abc import Sequence
from typing import Any

import torch

from paralleltrain.sync.flat_buffers import Contribution, shares_of


def weighted_mean(
    rows: torch.Tensor | Sequence[torch.Tensor], weights: Sequence[float]
) -> torch.Tensor:
    """The mean of `rows` under `weights`, which sum to 1.

    Rows of weight 0 are not read. The others are summed in rank order, in at least float32.
    Where they are all equal the value is kept as it is: rounding would otherwise move what no
    worker changed.
    """
    wide = torch.promote_types(rows[0].dtype, torch.float32)
    (first, weight), *others = [(r, w) for r, w in zip(rows, weights, strict=True) if w > 0]
    total = first.to(wide) * weight
    same = torch.ones_like(first, dtype=torch.bool)
    for row, weight in others:
        total += row.to(wide) * weight
        same &= row == first
    return torch.where(same, first, total.to(first.dtype))


def nested_mean(values: Sequence[Any], contributions: Sequence[Contribution]) -> Any:
    """The mean of workers' containers of tensors and numbers, by the rules of flat buffers.

    Integers take the largest. What differs in form comes from the worker with the most steps.
    """

    def mean(held: dict[int, Any], name: Any = None) -> Any:
        lead = held[max(held, key=lambda rank: (contributions[rank].steps, -rank))]
        held = {rank: each for rank, each in held.items() if _form(each) == _form(lead)}
        if isinstance(lead, dict):
            keys = dict.fromkeys(key for each in held.values() for key in each)
            return {k: mean({r: v[k] for r, v in held.items() if k in v}, k) for k in keys}
        if type(lead) in (list, tuple):
            return type(lead)(mean({r: v[n] for r, v in held.items()}) for n in range(len(lead)))
        if type(lead) is int or (name == "step" and isinstance(lead, float | torch.Tensor)):
            return max(held.values())
        shares = shares_of(contributions, list(held))
        rows, weights = list(held.values()), [shares[rank] for rank in held]
        if type(lead) is float:
            return weighted_mean(torch.tensor(rows, dtype=torch.float64), weights).item()
        if not isinstance(lead, torch.Tensor) or not (
            lead.is_floating_point() or lead.is_complex()
        ):
            return lead
        if lead.is_sparse:
            parts = [row * weight for row, weight in zip(rows, weights, strict=True)]
            return sum(parts[1:], parts[0]).coalesce()
        return weighted_mean(rows, weights)

    return mean(dict(enumerate(values)))


def _form(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.layout
    return type(value), len(value) if isinstance(value, list | tuple) else None
