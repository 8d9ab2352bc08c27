"""Objects written once to shared memory, for every worker to open."""

from typing import Any, NamedTuple

import numpy as np
import torch

from paralleltrain.engine import pickling
from paralleltrain.engine.resources import require_memory
from paralleltrain.transport.memory import Block, SharedFile, map_block, round_up

#: As torch aligns its own tensors: kernels may round differently on other alignments.
ALIGNMENT = 64
_SLACK_BYTES = 1 << 20


class Parcel(NamedTuple):
    """Where a packed object lies: its pickle, then each of its large buffers."""

    block: Block
    extents: list[tuple[int, int]]

    def open(self, fd: int) -> tuple[Any, list[torch.Tensor]]:
        """The object, and those of its tensors that share memory with another.

        Large tensors are mapped copy-on-write: workers share them until one writes.
        """
        memory = map_block(fd, self.block, copy_on_write=True)
        stream, *buffers = (memory[start:stop] for start, stop in self.extents)
        return pickling.load_shared(stream, buffers)


class Shelf:
    """Holds one parcel under each name, reusing the memory of the one that it replaces."""

    def __init__(self, file: SharedFile) -> None:
        self._file = file
        self._parcels: dict[str, Parcel] = {}
        self._mappings: dict[str, np.ndarray] = {}

    def put(self, name: str, stream: bytes, buffers: list[memoryview]) -> Parcel:
        """Store what `pickling.dump_shared` returned. No worker may still use the old parcel."""
        pieces = [memoryview(stream), *buffers]
        extents, size = [], 0
        for piece in pieces:
            extents.append((size, size + piece.nbytes))
            size = round_up(size + piece.nbytes, ALIGNMENT)
        old = self._parcels.get(name)
        if old is not None and size <= old.block.size <= 2 * size + _SLACK_BYTES:
            block = old.block
        else:
            self._remove(name)
            require_memory(size, f"Sharing the {name} with the workers")
            block = self._file.allocate(size)
        parcel = self._parcels[name] = Parcel(block, extents)
        for piece, (start, _) in zip(pieces, extents, strict=True):
            self._file.write(block.offset + start, piece)
        return parcel

    def put_if_changed(self, name: str, stream: bytes, buffers: list[memoryview]) -> Parcel:
        """Like `put`, but returns the old parcel itself if that holds the same bytes.

        Comparing is cheaper than copying, and workers that have the parcel open can keep it.
        """
        old, pieces = self._parcels.get(name), [memoryview(stream), *buffers]
        if old is not None and len(old.extents) == len(pieces):
            if name not in self._mappings:
                self._mappings[name] = map_block(self._file.fd, old.block)
            stored = (self._mappings[name][start:stop] for start, stop in old.extents)
            if all(map(_same_bytes, stored, pieces)):
                return old
        return self.put(name, stream, buffers)

    def clear(self) -> None:
        for name in list(self._parcels):
            self._remove(name)

    def _remove(self, name: str) -> None:
        self._mappings.pop(name, None)
        if name in self._parcels:
            self._file.release(self._parcels.pop(name).block)


def _same_bytes(stored: np.ndarray, piece: memoryview) -> bool:
    if len(stored) != len(piece):
        return False
    # torch compares whole words on all cores, with no temporary; it takes only writable memory.
    fresh = np.frombuffer(piece, np.uint8)
    words = 0 if piece.readonly else len(piece) // 8 * 8
    pair = (torch.from_numpy(each[:words].view(np.int64)) for each in (stored, fresh))
    return (not words or torch.equal(*pair)) and np.array_equal(stored[words:], fresh[words:])
