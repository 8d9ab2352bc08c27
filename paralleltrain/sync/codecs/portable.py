"""The codecs' operations in plain torch: for any device, and the oracle of `compiled`."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def select(values: Tensor, base: Tensor | None, threshold: float) -> tuple[Tensor, Tensor]:
    """Where the magnitude of `values - base` reaches `threshold`, and the differences there."""
    differences = values if base is None else values - base
    indices = (differences.abs() >= threshold).nonzero().view(-1)
    return indices, differences[indices]


def trim(
    indices: Tensor, hits: Tensor, threshold: float, most: int
) -> tuple[Tensor, Tensor, float]:
    """Keep the hits above `threshold`, and as many of the first that equal it as `most` allows.

    Returns their indices, which are negative, and their mean magnitude.
    """
    above, level = hits.abs() > threshold, hits.abs() == threshold
    kept = above | (level & (level.cumsum(0) <= most - above.sum()))
    return indices[kept], hits[kept] < 0, hits[kept].abs().double().mean().item()


def add_quanta(target: Tensor, indices: Tensor, negative: Tensor, quantum: float) -> None:
    target[indices] += (1 - 2 * negative.to(target.dtype)) * quantum


def pack_bits(bits: Tensor) -> Tensor:
    octets = pad(bits.to(torch.uint8), (0, -len(bits) % 8)).view(-1, 8)
    return (octets << _places(8, bits)).sum(1).to(torch.uint8)


def unpack_bits(packed: Tensor, count: int) -> Tensor:
    return (packed[:, None] >> _places(8, packed) & 1).view(-1)[:count].bool()


def set_bits(positions: Tensor, length: int) -> Tensor:
    return pack_bits(positions.new_zeros(length, dtype=torch.bool).index_fill_(0, positions, True))


def find_bits(packed: Tensor) -> Tensor:
    return unpack_bits(packed, 8 * len(packed)).nonzero().view(-1)


def pack_indices(indices: Tensor, low_bits: int, high_length: int) -> list[Tensor]:
    """The two sections of the Elias-Fano code."""
    low = indices[:, None] >> _places(low_bits, indices) & 1
    high = (indices >> low_bits) + _places(len(indices), indices)
    return [pack_bits(low.view(-1)), set_bits(high, high_length)]


def unpack_indices(low: Tensor, high_positions: Tensor, low_bits: int) -> Tensor:
    count = len(high_positions)
    bits = unpack_bits(low, count * low_bits).view(count, low_bits).long()
    high = high_positions - _places(count, low)
    return high << low_bits | (bits << _places(low_bits, low)).sum(1)


def ascend_below(indices: Tensor, size: int) -> bool:
    return bool((pad(pad(indices, (1, 0), value=-1), (0, 1), value=size).diff() > 0).all())


def round_to_signs(matrix: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's two means, and which elements are negative. `residual` gets the error."""
    negative = residual.add_(matrix) < 0
    means = torch.stack(
        [(residual * side).sum(1) / side.sum(1).clamp(min=1) for side in (~negative, negative)], 1
    ).float()
    add_signs(residual, -means, negative)
    return means, negative


def add_signs(matrix: Tensor, means: Tensor, negative: Tensor) -> None:
    matrix += torch.where(negative, means[:, 1:], means[:, :1])


def _places(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)
