"""Cutting parameters into buckets of equal size, which pass through two small buffers in turn."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from paralleltrain.state.layout import Entry
from paralleltrain.system.shared_memory import round_up
from paralleltrain.transport.device_collective import Pending

# In elements. Kernels take their vectorised path only from aligned addresses.
_ALIGNMENT = 64
# More buckets mean less scratch memory and an earlier start, but each costs a few launches.
_BUCKETS, _LEAST_BYTES, _MOST_BYTES = 16, 1 << 20, 1 << 26


class Piece(NamedTuple):
    """Elements `start:stop` of a parameter, in the order of its memory."""

    number: int
    form: Entry
    start: int
    stop: int
    #: Where it begins in its bucket.
    offset: int

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == math.prod(self.form.shape)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its part of a tensor that is `laid_out` like the parameter."""
        if self.is_whole:
            return tensor
        first = int(tensor.storage_offset()) + self.start
        return tensor.as_strided((self.stop - self.start,), (1,), first)

    def within(self, flat: torch.Tensor, origin: int = 0) -> torch.Tensor:
        """Its place in a tensor that holds the bucket from `origin` on, shaped as `of` gives it."""
        own = flat[self.offset - origin :][: self.stop - self.start]
        return own.as_strided(self.form.shape, self.form.stride) if self.is_whole else own


class Bucket(NamedTuple):
    number: int
    dtype: torch.dtype
    #: A multiple of the number of workers. What lies between pieces is never used.
    length: int
    pieces: list[Piece]

    def share(self, rank: int, workers: int) -> list[Piece]:
        """What lies in one of its equal parts."""
        low, high, found = self.length // workers * rank, self.length // workers * (rank + 1), []
        for each in self.pieces:
            shift = each.start - each.offset
            start, stop = max(each.start, low + shift), min(each.stop, high + shift)
            if start < stop:
                found.append(each._replace(start=start, stop=stop, offset=start - shift))
        return found


def cut(forms: Mapping[int, Entry], workers: int) -> list[Bucket]:
    """From the last parameter to the first, as a backward pass tends to reach them."""
    total, unit = sum(each.size for each in forms.values()), workers * _ALIGNMENT
    size = min(max(total // _BUCKETS, _LEAST_BYTES), _MOST_BYTES)
    filled: list[list[Piece]] = []
    last: dict[torch.dtype, list[Piece]] = {}
    for number, form in sorted(forms.items(), reverse=True):
        start, count = 0, math.prod(form.shape)
        capacity = round_up(size // form.dtype.itemsize, unit)
        while start < count:
            if form.dtype not in last or _end_of(last[form.dtype]) >= capacity:
                filled.append([])
                last[form.dtype] = filled[-1]
            offset = _end_of(last[form.dtype])
            stop = min(count, start + capacity - offset)
            last[form.dtype].append(Piece(number, form, start, stop, offset))
            start = stop
    return [
        Bucket(number, pieces[0].form.dtype, round_up(_end_of(pieces), unit), pieces)
        for number, pieces in enumerate(filled)
    ]


def _end_of(pieces: list[Piece]) -> int:
    if not pieces:
        return 0
    return round_up(pieces[-1].offset + pieces[-1].stop - pieces[-1].start, _ALIGNMENT)


def laid_out(tensor: torch.Tensor, form: Entry) -> torch.Tensor:
    """The tensor with the form's strides. A copy only if its elements are in another order."""
    strides = tensor.stride()
    if strides == form.stride:
        return tensor
    if all(a == b or n == 1 for a, b, n in zip(strides, form.stride, form.shape, strict=True)):
        return tensor.as_strided(form.shape, form.stride)
    return tensor.new_empty_strided(form.shape, form.stride).copy_(tensor)


class Scratch:
    """One buffer is filled or emptied while the other's bucket travels."""

    def __init__(self, buckets: Sequence[Bucket], device: torch.device) -> None:
        size = max((each.length * each.dtype.itemsize for each in buckets), default=0)
        count = min(len(buckets), 2)
        self._buffers = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(count)]
        self._views: dict[tuple[int, int], tuple[torch.Tensor, list[torch.Tensor]]] = {}
        self._travelling: deque[tuple[Pending, Callable[[], object] | None]] = deque()
        self._turn = 0

    def take(self, bucket: Bucket) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """A free buffer of the bucket's length, and each piece's place in it."""
        self.finish(but=len(self._buffers) - 1)
        self._turn = (self._turn + 1) % len(self._buffers)
        if (key := (self._turn, bucket.number)) not in self._views:
            size = bucket.length * bucket.dtype.itemsize
            flat = self._buffers[self._turn][:size].view(bucket.dtype)
            self._views[key] = flat, [each.within(flat) for each in bucket.pieces]
        return self._views[key]

    def send(self, pending: Pending, on_arrival: Callable[[], object] | None = None) -> None:
        """The buffer that was taken last is in use until then."""
        self._travelling.append((pending, on_arrival))

    def finish(self, but: int = 0) -> None:
        """Order the current stream after all calls, `but` so many of the latest."""
        while len(self._travelling) > but:
            pending, on_arrival = self._travelling.popleft()
            pending.wait()
            if on_arrival is not None:
                on_arrival()
