"""Updates in which each element is +q, -q or nothing.

A message is a header, then sections of bits. Each is filled from the low bit of a byte upwards,
and padded to a whole byte:

    header   form (1 byte), size (8), hits (8), q (float32); little-endian
    signs    a bit for each hit, set if it is negative
    bitmap   a bit for each element, set if it is a hit
      or
    sparse   Elias-Fano code: each index's low L = floor(log2(size / hits)) bits; then a bit
             vector in which hit number i sets bit (index >> L) + i

The smaller form is sent. At a density of 0.1%, a hit takes 13 bits.
"""

import functools
import math
import struct
from typing import Any, NamedTuple

import numpy as np
import torch

from paralleltrain.sync.codecs import (
    MessageError,
    operations_for,
    require_length,
    to_bytes,
    to_device,
)

_HEADER = struct.Struct("<BQQf")
_SPARSE, _BITMAP = range(2)
# The sample holds this many of the largest elements, and its bound lets twice as many through.
_HITS_IN_SAMPLE = 10
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Update(NamedTuple):
    #: In ascending order.
    indices: torch.Tensor
    negative: torch.Tensor
    quantum: float

    def add_to(self, *targets: torch.Tensor) -> None:
        for target in targets:
            operations_for(target).add_quanta(target, *self)


def beyond(values: torch.Tensor, threshold: float) -> Update:
    """±threshold for each element whose magnitude reaches it."""
    quantum = _as_sent(threshold)
    indices, hits = operations_for(values).select(values, None, quantum)
    return Update(indices, hits < 0, quantum)


def largest(
    values: torch.Tensor, base: torch.Tensor | None, density: float
) -> tuple[Update, float]:
    """The largest share of `values - base` as ± their mean magnitude, and the least of them.

    A sample bounds the search, so in rare rounds there are fewer. Zeros are never sent.
    """
    wanted = math.ceil(density * len(values))
    positions = _sample_positions(len(values), density, values.device)
    bound: Any = torch.finfo(torch.float32).tiny
    if positions is not None:
        sample = values.index_select(0, positions)
        if base is not None:
            sample.sub_(base.index_select(0, positions))
        least = _kth_largest(sample, 2 * _HITS_IN_SAMPLE)
        bound = max(least, bound) if values.is_cpu else least.clamp(min=bound)
    operations = operations_for(values)
    indices, hits = operations.select(values, base, bound)
    if not len(hits):
        return Update(indices, hits < 0, 0.0), 0.0
    threshold = float(_kth_largest(hits, min(wanted, len(hits))))
    indices, negative, mean = operations.trim(indices, hits, threshold, wanted)
    return Update(indices, negative, _as_sent(mean)), threshold


def encode(update: Update, size: int) -> bytes:
    count = len(update.indices)
    form = min(_SPARSE, _BITMAP, key=lambda each: sum(_section_bytes(each, size, count)))
    operations = operations_for(update.indices)
    sections = [operations.pack_bits(update.negative)]
    if form == _BITMAP:
        sections.append(operations.set_bits(update.indices, size))
    elif count:
        sections += operations.pack_indices(update.indices, *_sparse_bits(size, count))
    return _HEADER.pack(form, size, count, update.quantum) + to_bytes(sections)


def decode(message: bytes, size: int, device: torch.device | str = "cpu") -> Update:
    """The update for a tensor of `size` elements. Raises MessageError for any other bytes."""
    require_length(message[: _HEADER.size], _HEADER.size)
    form, stated_size, count, quantum = _HEADER.unpack_from(message)
    if form not in (_SPARSE, _BITMAP) or stated_size != size or count > size:
        raise MessageError(
            f"A message of form {form} has {count} of {stated_size} elements, where there are "
            f"{size}."
        )
    if not 0 <= quantum < math.inf:
        raise MessageError(f"A message has the quantum {quantum}.")
    lengths = _section_bytes(form, size, count)
    require_length(message, _HEADER.size + sum(lengths))
    if (held := int.from_bytes(message[len(message) - lengths[-1] :], "big").bit_count()) != count:
        raise MessageError(f"A message names {count} hits, but holds {held}.")
    whole = to_device(torch.frombuffer(bytearray(message), dtype=torch.uint8), device)
    _, signs, *sections = whole.split([_HEADER.size, *lengths])
    operations = operations_for(whole)
    indices = operations.find_bits(sections[-1], count)
    if form == _SPARSE and count:
        indices = operations.unpack_indices(sections[0], indices, _sparse_bits(size, count)[0])
    if not operations.ascend_below(indices, size):
        raise MessageError(f"A message has indices that are out of order, or not below {size}.")
    return Update(indices, operations.unpack_bits(signs, count), quantum)


def _section_bytes(form: int, size: int, count: int) -> list[int]:
    if form == _BITMAP:
        bits = [count, size]
    else:
        low, high = _sparse_bits(size, count) if count else (0, 0)
        bits = [count, low * count, high]
    return [-(-each // 8) for each in bits]


def _sparse_bits(size: int, count: int) -> tuple[int, int]:
    """The low bits of each index, and the length of the vector that holds the high ones."""
    low = (size // count).bit_length() - 1
    return low, ((size - 1) >> low) + count


def _as_sent(quantum: float) -> float:
    if not quantum <= torch.finfo(torch.float32).max:
        raise FloatingPointError(f"An update of {quantum:g} is too large to send.")
    return float(np.float32(quantum))


def _kth_largest(values: torch.Tensor, k: int) -> Any:
    """Of the magnitudes: a number, or on a device a tensor."""
    if not values.is_cpu:
        return values.abs().topk(k, sorted=False).values.min()
    # NumPy's partition is several times faster than torch's kthvalue.
    magnitudes = np.abs(values.numpy())
    magnitudes.partition(-k)
    return float(magnitudes[-k])


@functools.lru_cache(8)
def _sample_positions(size: int, density: float, device: torch.device) -> torch.Tensor | None:
    """Evenly spread, but with no stride that could fall in step with a matrix's width."""
    count = math.ceil(_HITS_IN_SAMPLE / density)
    if not 2 * _HITS_IN_SAMPLE < count < size // 2:
        return None
    fractions = np.sort(np.arange(count) * _GOLDEN_RATIO % 1)
    return torch.from_numpy((fractions * size).astype(np.int64)).to(device)
