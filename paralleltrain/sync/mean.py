"""The weighted mean of replicas in plain torch: for any device, and the kernel's oracle."""

from collections.abc import Sequence

import torch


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
