"""Averaging flat buffers that lie on the workers' devices, in plain torch."""

from collections.abc import Sequence

import torch

from paralleltrain.sync.flat_buffers import Contribution, FlatBuffer, shares_of
from paralleltrain.sync.mean import weighted_mean
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.peers import synchronize

# Bounds the temporaries of a mean, which come out of the memory that training needs.
_BLOCK = 1 << 23


def reduce_own_share(
    flat_buffers: Sequence[FlatBuffer],
    contributions: Sequence[Contribution],
    collective: Collective,
) -> None:
    """Write the mean of this worker's slice to every replica. A barrier must follow."""
    rank, workers = collective.rank, collective.size
    for flat_buffer in flat_buffers if workers > 1 else ():
        dtype = flat_buffer.dtype.to_real()
        for span in flat_buffer.spans:
            shares = shares_of(contributions, span.holders)
            whole = [row[span.start : span.stop].view(dtype) for row in flat_buffer.rows]
            own = [row.tensor_split(workers)[rank] for row in whole]
            for blocks in zip(*(each.split(_BLOCK) for each in own), strict=True):
                _average(blocks, shares, flat_buffer.values.device)
            collective.bytes_sent += whole[0].nbytes + own[0].nbytes * (workers - 2)
    synchronize(row.device for flat_buffer in flat_buffers for row in flat_buffer.rows)


def stage_own_share(flat_buffer: FlatBuffer, rank: int, workers: int) -> None:
    staged = torch.from_numpy(flat_buffer.staged).tensor_split(workers)[rank]
    staged.copy_(flat_buffer.values.tensor_split(workers)[rank])


def _average(blocks: Sequence[torch.Tensor], shares: Sequence[float], device: torch.device) -> None:
    counted = [each.to(device) for each, share in zip(blocks, shares, strict=True) if share]
    mean = weighted_mean(counted, [share for share in shares if share])
    for block in blocks:
        block.copy_(mean)
