"""Averaging the replicas of a table, over only the rows that some worker has changed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from paralleltrain.sync.group import Group
from paralleltrain.sync.mean import weighted_mean


class Rows(NamedTuple):
    """One worker's values of some rows, which all workers list in the same order."""

    values: torch.Tensor
    #: Each worker's part in the mean.
    shares: Sequence[float]
    #: By worker and row, whether it counts for that row; None if all do.
    touched: torch.Tensor | None


def average_rows(parts: Sequence[Rows], group: Group) -> list[torch.Tensor]:
    """Each part's mean. A worker reduces one stripe of each, so all get the same bits."""
    rank, workers = group.rank, group.workers
    stripes = [each.values.tensor_split(workers) for each in parts]
    received = group.all_to_all(
        [None if peer == rank else [each[peer] for each in stripes] for peer in range(workers)]
    )
    received[rank] = [each[rank] for each in stripes]
    means = []
    for part, rows in zip(parts, zip(*received, strict=True), strict=True):
        mean = weighted_mean(rows, part.shares)
        if part.touched is not None:
            touched = part.touched.tensor_split(workers, 1)[rank]
            mean = _mean_where_touched(rows, part.shares, touched, mean)
        means.append(mean)
    return [torch.cat(each) for each in zip(*group.all_gather(means), strict=True)]


def _mean_where_touched(
    rows: Sequence[torch.Tensor],
    shares: Sequence[float],
    touched: torch.Tensor,
    otherwise: torch.Tensor,
) -> torch.Tensor:
    wide = torch.promote_types(otherwise.dtype, torch.float32)
    weights = (touched * torch.tensor(shares, dtype=wide.to_real())[:, None]).unsqueeze(2)
    total = weights.sum(0)
    mean = sum(each.to(wide) * (weight / total) for each, weight in zip(rows, weights, strict=True))
    return torch.where(total > 0, torch.as_tensor(mean).to(otherwise.dtype), otherwise)
