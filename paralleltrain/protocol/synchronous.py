"""The shared memory that the driver sets aside for the synchronous mode."""

import struct
from typing import NamedTuple

from paralleltrain.errors import NotSplitError
from paralleltrain.state.layout import Entry
from paralleltrain.state.shared_weights import WeightLayout
from paralleltrain.system.shared_memory import Block, map_block, write_at

_LENGTH = struct.Struct("<Q")


class ChangeStore(NamedTuple):
    """For each half of the snapshot store, what steps have changed that is in no flat buffer.

    Workers report that when a segment ends. This copy is for a segment that a death cuts short.
    """

    block: Block

    def write(self, fd: int, half: int, data: bytes) -> None:
        if _LENGTH.size + len(data) > self.block.size // 2:
            raise NotSplitError(
                f"The step keeps {len(data):,} bytes outside parameters, buffers and the "
                "optimizer's tensors, which is too much to save often. Keep them in buffers."
            )
        write_at(fd, self._start(half), memoryview(_LENGTH.pack(len(data)) + data))

    def read(self, fd: int, half: int) -> bytes:
        memory = map_block(fd, self.block)[self._start(half) - self.block.offset :]
        return memory[_LENGTH.size :][: _LENGTH.unpack_from(memory.data)[0]].tobytes()

    def _start(self, half: int) -> int:
        return self.block.offset + half * (self.block.size // 2)


class SynchronousMemory(NamedTuple):
    changes: ChangeStore
    #: If the workers use one copy of the weights.
    weights: WeightLayout | None = None
    #: Otherwise, the parameters whose gradients are averaged in flat buffers, and those buffers
    #: if workers read each other's.
    entries: tuple[Entry, ...] = ()
    gradients: Block | None = None
