"""The codecs' operations in plain torch: for any device, and the oracle of `compiled`.

Only `select`, and what returns a Python number, waits for the device.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


def select(values: Tensor, base: Tensor | None, threshold: float | Tensor) -> tuple[Tensor, Tensor]:
    """Where the magnitude of `values - base` reaches `threshold`, and the differences there."""
    is_hit = (values.abs() if base is None else (values - base).abs_()) >= threshold
    indices = is_hit.nonzero().view(-1)
    return indices, values[indices] if base is None else values[indices] - base[indices]


def trim(
    indices: Tensor, hits: Tensor, threshold: float, most: int
) -> tuple[Tensor, Tensor, float]:
    """Keep the hits above `threshold`, and as many of the first that equal it as `most` allows.

    `threshold` is the least of the `most` largest magnitudes. Returns the kept indices, which are
    negative, and their mean magnitude.
    """
    kept = hits.abs().argsort(descending=True, stable=True)[:most].sort().values
    hits = hits[kept]
    return indices[kept], hits < 0, hits.abs().double().mean().item()


def add_quanta(target: Tensor, indices: Tensor, negative: Tensor, quantum: float) -> None:
    target[indices] += (1 - 2 * negative.to(target.dtype)) * quantum


def pack_bits(bits: Tensor) -> Tensor:
    octets = pad(bits.to(torch.uint8), (0, -len(bits) % 8)).view(-1, 8)
    return (octets << _places(8, bits, torch.uint8)).sum(1, dtype=torch.uint8)


def unpack_bits(packed: Tensor, count: int) -> Tensor:
    return (packed[:, None] >> _places(8, packed, torch.uint8) & 1).view(-1)[:count].bool()


def set_bits(positions: Tensor, length: int) -> Tensor:
    return pack_bits(positions.new_zeros(length, dtype=torch.bool).index_fill_(0, positions, True))


def find_bits(packed: Tensor, count: int) -> Tensor:
    """So many are set."""
    seen = unpack_bits(packed, 8 * len(packed)).cumsum(0)
    return torch.searchsorted(seen, _places(count, packed), right=True)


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


def _places(count: int, like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.arange(count, dtype=dtype, device=like.device)
