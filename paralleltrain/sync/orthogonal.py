"""Evening out the singular values of a change to the weights, as Muon does to its steps.

A few directions take up most of a change. Giving the others more of its length gains accuracy,
which makes up for what rare or sparse messages lose.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

# The cost for each weight grows with both. Larger blocks and more steps gain little.
_BLOCK_ROWS, _STEPS = 64, 3
# Muon's Newton-Schulz polynomial. Each step raises small singular values 3.4 times.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
# Of an element. One that training leaves alone, or only decays, must not get the others' changes.
_MOST_GROWTH = 16
# Bounds the temporaries.
_MOST_ELEMENTS = 1 << 21


class Blocks(NamedTuple):
    """Consecutive matrices of one shape in a flat tensor."""

    start: int
    stop: int
    rows: int
    columns: int


def blocks_of(parameters: Sequence[slice], rows: Sequence[int]) -> list[Blocks]:
    """Vectors are left out, as they have only one singular value."""
    found = []
    for place, count in zip(parameters, rows, strict=True):
        columns, rest = (place.stop - place.start) // max(count, 1), count % _BLOCK_ROWS
        end = place.stop - rest * columns
        if columns > 1 and end > place.start:
            found.append(Blocks(place.start, end, _BLOCK_ROWS, columns))
        if columns > 1 and rest > 1:
            found.append(Blocks(end, place.stop, rest, columns))
    return found


def edge_near(position: int, blocks: Sequence[Blocks]) -> int:
    """The nearest position that is inside no block."""
    for start, stop, rows, columns in blocks:
        if start < position < stop:
            return start + round((position - start) / (rows * columns)) * rows * columns
    return position


def orthogonalize(values: torch.Tensor, blocks: Sequence[Blocks], origin: int = 0) -> None:
    """In place. Each block keeps its zeros, and about its norm.

    Args:
        origin: Where `values` begins in the flat tensor. Both its ends must be edges of blocks.
    """
    for start, stop, rows, columns in blocks:
        if len(own := values[max(start - origin, 0) : max(stop - origin, 0)]):
            matrices = own.view(-1, rows, columns)
            for each in matrices.split(max(_MOST_ELEMENTS // (rows * columns), 1)):
                _even_out(each if rows <= columns else each.mT)


def _even_out(matrices: torch.Tensor) -> None:
    tiny = torch.finfo(matrices.dtype).tiny
    norms = torch.linalg.matrix_norm(matrices, keepdim=True)
    even = matrices / norms.clamp(min=tiny**0.5)
    for _ in range(_STEPS):
        gram = even @ even.mT
        factor = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        even = factor @ even
    even.mul_(norms / torch.linalg.matrix_norm(even, keepdim=True).clamp(min=tiny))
    bounds = matrices.abs_().mul_(_MOST_GROWTH)
    matrices.copy_(even.clamp_(-bounds, bounds))
