"""Where each piece of state lies in the flat buffers. The driver decides, for all workers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from paralleltrain.serialization.tensors import dense_strides, dtype_name, named_dtype
from paralleltrain.state.model_state import OPTIMIZER, Key
from paralleltrain.state.values import NUMBERS
from paralleltrain.sync.flat_buffers import Kind
from paralleltrain.system.shared_memory import ALIGNMENT, Block, map_block, round_up

_COUNTER_TYPES = (torch.float32, torch.float64, torch.int64)
_CONTINUOUS_TYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)


class Entry(NamedTuple):
    """One tensor, or one Python number, of the trained state."""

    key: Key
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    is_number: bool

    @classmethod
    def of(cls, key: Key, value: Any) -> "Entry":
        if isinstance(value, torch.Tensor):
            return cls(key, value.dtype, tuple(value.shape), dense_strides(value), False)
        dtype = {bool: torch.bool, int: torch.int64}.get(type(value), torch.float64)
        return cls(key, dtype, (), (), True)

    def to_wire(self) -> list[Any]:
        return [self.key, dtype_name(self.dtype), *self[2:]]

    @classmethod
    def from_wire(cls, fields: Sequence[Any]) -> "Entry":
        return cls(fields[0], named_dtype(fields[1]), *fields[2:])

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def kind(self, private_optimizer: bool) -> Kind:
        if self.key[0] == OPTIMIZER:
            if private_optimizer:
                return Kind.PRIVATE
            if self.key[3] == "step" and self.dtype in _COUNTER_TYPES:
                return Kind.COUNTER
        return Kind.CONTINUOUS if self.dtype in _CONTINUOUS_TYPES else Kind.DISCRETE

    def fits(self, value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return not self.is_number and value.shape == self.shape and value.dtype == self.dtype
        return isinstance(value, NUMBERS) and self == Entry.of(self.key, value)

    def view(self, flat_buffer: np.ndarray | torch.Tensor, offset: int) -> torch.Tensor:
        """The tensor at `offset`. In an array, it has a storage of its own, as torch.save needs."""
        own = as_tensor(flat_buffer[offset : offset + self.size])
        if not self.size:
            return own.new_empty(self.shape, dtype=self.dtype)
        return own.view(self.dtype).as_strided(self.shape, self.stride)


class Bucket(NamedTuple):
    """Entries of one kind, dtype and owner, end to end."""

    kind: Kind
    entries: tuple[Entry, ...]
    #: Every worker's values, where the transport reads them from shared memory.
    replicas: Block | None
    #: Two halves for the agreed values, filled in turn, so the last committed one stays whole.
    stage: Block

    @property
    def owner(self) -> str:
        """What its entries' keys begin with."""
        return self.entries[0].key[0]

    def map_stage(self, fd: int, workers: int) -> np.ndarray:
        """Indexed by half, then by slot for private state or else 0, then byte."""
        shape = stage_shape(self.kind, self.entries, workers)
        return map_block(fd, self.stage)[: math.prod(shape)].reshape(shape)


class Layout(NamedTuple):
    buckets: tuple[Bucket, ...]
    #: For each entry that some workers lack, the workers that have it.
    holders: Mapping[Key, tuple[int, ...]]


class RowEntry(NamedTuple):
    """A table's weights, or optimizer state of the same shape, in this worker's flat buffer."""

    table: Key
    values: torch.Tensor
    #: Its place in each half of the snapshot store.
    staged: tuple[torch.Tensor, ...]
    #: The workers that had it before this round; None for all.
    holders: tuple[int, ...] | None
    is_private: bool
    is_weight: bool


def as_tensor(memory: np.ndarray | torch.Tensor) -> torch.Tensor:
    return memory if isinstance(memory, torch.Tensor) else torch.from_numpy(memory)


def placed(entries: Sequence[Entry]) -> Iterator[tuple[Entry, int]]:
    """Each entry, with its offset in bytes."""
    offset = 0
    for entry in entries:
        yield entry, offset
        offset += round_up(entry.size, ALIGNMENT)


def flat_buffer_size(entries: Sequence[Entry]) -> int:
    return max(sum(round_up(entry.size, ALIGNMENT) for entry in entries), ALIGNMENT)


def stage_shape(kind: Kind, entries: Sequence[Entry], workers: int) -> tuple[int, int, int]:
    return 2, workers if kind is Kind.PRIVATE else 1, flat_buffer_size(entries)


def merge_manifests(
    manifests: Sequence[Sequence[Any]], previous: Sequence[Entry]
) -> tuple[dict[Entry, Kind], dict[Key, tuple[int, ...]]]:
    """The entries that any worker trains, and the holders of those that not all have.

    A manifest lists a worker's entries, each with its kind and whether it is still frozen. Where
    shapes differ, the largest new one is taken, since such a tensor is usually a growing cache,
    and the other workers count as lacking it.
    """
    offers: dict[Key, dict[int, Entry]] = {}
    trained, known, kinds = set(), set(previous), {}
    for rank, manifest in enumerate(manifests):
        for fields, kind, is_frozen in manifest:
            entry = Entry.from_wire(fields)
            kinds[entry] = Kind(kind)
            offers.setdefault(entry.key, {})[rank] = entry
            if not is_frozen:
                trained.add(entry.key)
    entries, holders = {}, {}
    for key, offered in offers.items():
        if key in trained:
            entry = min(offered.values(), key=lambda each: (each in known, -each.size))
            ranks = tuple(rank for rank, each in offered.items() if each[:3] == entry[:3])
            entries[entry] = kinds[entry]
            if len(ranks) < len(manifests):
                holders[key] = ranks
    return entries, holders


class SnapshotId(NamedTuple):
    """A round, and which of the snapshot store's two halves holds it."""

    round: int
    half: int
