"""Objects written once to shared memory, for every worker to open."""

import concurrent.futures
import ctypes
import pickle
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
import torch

from paralleltrain.system.resources import require_memory, usable_cores
from paralleltrain.system.shared_memory import ALIGNMENT, Block, SharedFile, map_block, round_up

_SLACK_BYTES = 1 << 20
_BYTES_FOR_A_THREAD = 1 << 24

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class _Box(NamedTuple):
    """Pieces of bytes, end to end in one block."""

    block: Block
    extents: tuple[tuple[int, int], ...]

    def open(self, fd: int, copy_on_write: bool) -> list[np.ndarray]:
        memory = map_block(fd, self.block, copy_on_write=copy_on_write)
        return [memory[start:stop] for start, stop in self.extents]


class ObjectRef(NamedTuple):
    """Where a packed object lies: its pickle, then each of its large buffers."""

    own: _Box
    #: The buffers of frozen weights, which other objects may use too, and their numbers.
    frozen: _Box | None = None
    frozen_numbers: tuple[int, ...] = ()
    #: The same for buffers that lay in the shared file already.
    resident: _Box | None = None
    resident_numbers: tuple[int, ...] = ()

    @property
    def blocks(self) -> list[Block]:
        return [box.block for box in (self.own, self.frozen) if box]

    def open(self, fd: int) -> tuple[Any, list[torch.Tensor]]:
        """The object, and those of its tensors that share memory with another.

        Large tensors are mapped copy-on-write: workers share them until one writes.
        """
        stream, *buffers = self.own.open(fd, copy_on_write=True)
        others: dict[int, np.ndarray] = {}
        for box, numbers in (self[1:3], self[3:5]):
            others.update(zip(numbers, box.open(fd, True) if box else (), strict=True))
        for number in sorted(others):
            buffers.insert(number, others[number])
        return pickle.loads(stream.data, buffers=buffers)


class ObjectStore:
    """Holds one object under each name, reusing the memory of the one that it replaces."""

    def __init__(self, file: SharedFile) -> None:
        self._file = file
        self._refs: dict[str, ObjectRef] = {}
        self._mappings: dict[_Box, list[np.ndarray]] = {}
        #: A block in which some of the driver's own tensors lie, and its address in the driver.
        self.resident: tuple[Block, int] | None = None

    def put(
        self, name: str, stream: bytes, buffers: list[memoryview], frozen: Container[int] = ()
    ) -> ObjectRef:
        """Store what `pickling.dump_shared` returned. No worker may still use the old object.

        Args:
            frozen: The addresses of buffers that another object is likely to hold already.
        """
        numbers = tuple(n for n, each in enumerate(buffers) if _address(each) in frozen)
        constant = [buffers[number] for number in numbers]
        extents = {n: e for n, e in enumerate(map(self._extent, buffers)) if e and n not in numbers}
        others = (each for n, each in enumerate(buffers) if n not in numbers and n not in extents)
        pieces = [memoryview(stream), *others]
        boxes = dict.fromkeys(each.frozen for each in self._refs.values())
        shared = next((box for box in boxes if box and self._holds(box, constant)), None)
        old = self._refs.pop(name, None)
        if old and old.frozen not in (shared, *(each.frozen for each in self._refs.values())):
            self._release(old.frozen)
        ref = self._refs[name] = ObjectRef(self._fill(name, pieces, old and old.own))
        if constant:
            shared = shared or self._fill("frozen weights", constant, None)
            ref = self._refs[name] = ObjectRef(ref.own, shared, numbers)
        if extents and self.resident:
            box = _Box(self.resident[0], tuple(extents.values()))
            ref = self._refs[name] = ref._replace(resident=box, resident_numbers=tuple(extents))
        return ref

    def put_if_changed(self, name: str, stream: bytes, buffers: list[memoryview]) -> ObjectRef:
        """Like `put`, but returns the old object itself if that holds the same bytes.

        Comparing is cheaper than copying, and workers that have the object open can keep it.
        """
        old = self._refs.get(name)
        if old is not None and self._holds(old.own, [memoryview(stream), *buffers]):
            return old
        return self.put(name, stream, buffers)

    def blocks(self) -> list[Block]:
        return [block for ref in self._refs.values() for block in ref.blocks]

    def unmap(self) -> None:
        self._mappings.clear()

    def clear(self) -> None:
        boxes = {box for each in self._refs.values() for box in (each.own, each.frozen)}
        self._refs.clear()
        for box in boxes:
            self._release(box)

    def _extent(self, buffer: memoryview) -> tuple[int, int] | None:
        """Where it lies in the resident block, if it does."""
        if self.resident is None:
            return None
        start = _address(buffer) - self.resident[1]
        return (start, start + buffer.nbytes) if 0 <= start < self.resident[0].size else None

    def _holds(self, box: _Box, pieces: list[memoryview]) -> bool:
        if [stop - start for start, stop in box.extents] != [each.nbytes for each in pieces]:
            return False
        if box not in self._mappings:
            self._mappings[box] = box.open(self._file.fd, copy_on_write=False)
        return all(map(_same_bytes, self._mappings[box], pieces))

    def _fill(self, name: str, pieces: list[memoryview], old: _Box | None) -> _Box:
        extents, size = [], 0
        for piece in pieces:
            extents.append((size, size + piece.nbytes))
            size = round_up(size + piece.nbytes, ALIGNMENT)
        if old is not None and size <= old.block.size <= 2 * size + _SLACK_BYTES:
            block = old.block
            self._mappings.pop(old, None)
            self._file.note_rewritten(block)
        else:
            self._release(old)
            require_memory(size, f"Sharing the {name} with the workers")
            block = self._file.allocate(size)
        for piece, (start, _) in zip(pieces, extents, strict=True):
            self._file.write(block.offset + start, piece)
        return _Box(block, tuple(extents))

    def _release(self, box: _Box | None) -> None:
        if box is not None:
            self._mappings.pop(box, None)
            self._file.release(box.block)


def _address(buffer: memoryview) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data


def _same_bytes(stored: np.ndarray, piece: memoryview) -> bool:
    """Both have one length. Large ones are compared on several cores, with no temporary."""
    first, second, size = stored.ctypes.data, _address(piece), len(stored)

    def is_same(start: int, stop: int) -> bool:
        return not _memcmp(first + start, second + start, stop - start)

    if size < 2 * _BYTES_FOR_A_THREAD:
        return is_same(0, size)
    parts = min(size // _BYTES_FOR_A_THREAD, usable_cores())
    bounds = [size * part // parts for part in range(parts + 1)]
    with concurrent.futures.ThreadPoolExecutor(parts) as threads:
        return all(threads.map(is_same, bounds, bounds[1:]))
