"""Row gradients, as pairs of ids and rows: sharing them out, and summing them."""

from collections.abc import Sequence

import torch

from paralleltrain.sync.row_kernels import sum_by_id, take_rows


def shard_of(ids: torch.Tensor, rows: torch.Tensor, shard: int, shards: int) -> list[torch.Tensor]:
    if shards == 1:
        return [ids, rows]
    places = places_in_shard(ids, shard, shards)
    return [ids.index_select(0, places), take_rows(rows, places)]


def places_in_shard(ids: torch.Tensor, shard: int, shards: int) -> torch.Tensor:
    return torch.from_numpy((ids.numpy() % shards == shard).nonzero()[0])


def merged(offers: Sequence[Sequence[torch.Tensor]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's sum is taken in the order of the offers, so its bits depend on nothing else."""
    ids, rows = zip(*offers, strict=True)
    return sum_by_id(torch.cat(ids), torch.cat(rows))
