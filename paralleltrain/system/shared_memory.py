"""Shared memory: one nameless file, which the kernel frees with its last user."""

import contextlib
import ctypes
import errno
import itertools
import mmap
import os
import tempfile
import weakref
from typing import NamedTuple

import numpy as np

from paralleltrain.errors import NotEnoughMemoryError
from paralleltrain.system.mappings import map_large

#: As torch aligns its own tensors: kernels may round differently on other alignments.
ALIGNMENT = 64

_CLOSE_ON_EXEC = 1
_CHUNK_BYTES = 1 << 26
# Other hosts map a block at the same offset, and their pages may be as large as this.
_OFFSET_MULTIPLE = max(1 << 16, mmap.ALLOCATIONGRANULARITY)


class Block(NamedTuple):
    """A page-aligned range of the shared file."""

    offset: int
    size: int


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def map_block(fd: int, block: Block, *, copy_on_write: bool = False) -> np.ndarray:
    """The block's bytes. The mapping lasts as long as the array or any view of it."""
    access = mmap.ACCESS_COPY if copy_on_write else mmap.ACCESS_WRITE
    return np.frombuffer(mmap.mmap(fd, block.size, access=access, offset=block.offset), np.uint8)


def reserve(fd: int, block: Block) -> None:
    """Take the space now, or raise OSError. What the block held may be lost."""
    if hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(fd, block.offset, block.size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # Some file systems lack it.
                raise
    for start in range(0, block.size, _CHUNK_BYTES):
        write_at(fd, block.offset + start, memoryview(bytes(min(_CHUNK_BYTES, block.size - start))))


def write_at(fd: int, offset: int, data: memoryview) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(fd, data[written : written + _CHUNK_BYTES], offset + written)


def _file_in_memory(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    # A Python that was built for an old C library lacks the call, as conda's does.
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return fd


class SharedFile:
    """Hands out blocks of a file whose descriptor the workers inherit."""

    def __init__(self) -> None:
        try:
            # Unlike /dev/shm, which containers cap at 64 MB, a memfd has no limit of its own.
            self.fd = _file_in_memory("paralleltrain")
        except (AttributeError, OSError):
            with tempfile.TemporaryFile(prefix="paralleltrain-") as file:
                self.fd = os.dup(file.fileno())
        #: The blocks in use, each with a number that changes when its content is replaced.
        self.versions: dict[Block, int] = {}
        self._numbers = itertools.count()
        self._retained: dict[Block, weakref.ref[np.ndarray]] = {}

    def allocate(self, size: int, is_sparse: bool = False) -> Block:
        """Reserve a block now, so that a shortage is an exception and not a bus error later.

        Args:
            is_sparse: Little of it will be written, so only that is to take memory.
        """
        for block in list(self._retained):
            self.release(block)
        size = round_up(max(size, 1), mmap.ALLOCATIONGRANULARITY)
        offset = 0
        for used in sorted(self.versions):
            if used.offset - offset >= size:
                break
            offset = round_up(used.offset + used.size, _OFFSET_MULTIPLE)
        if not is_sparse:
            return self.claim(Block(offset, size))
        os.ftruncate(self.fd, max(os.fstat(self.fd).st_size, offset + size))
        self.note_rewritten(Block(offset, size))
        return Block(offset, size)

    def map_retained(self, block: Block) -> np.ndarray:
        """Its bytes. It is kept for as long as they are in use, even beyond `close`."""
        memory = map_large(self.fd, *block)
        self._retained[block] = weakref.ref(memory)
        return memory

    def is_retained(self, block: Block) -> bool:
        return block in self._retained and self._retained[block]() is not None

    def claim(self, block: Block) -> Block:
        """Reserve this very block, which must be free."""
        try:
            reserve(self.fd, block)
        except OSError as error:
            held = sum(used.size for used in self.versions)
            raise NotEnoughMemoryError(
                f"Could not reserve {format_bytes(block.size)} of shared memory beside the "
                f"{format_bytes(held)} in use ({error.strerror or error}). Use fewer workers or a "
                "smaller model, or raise this process's memory limit."
            ) from error
        self.note_rewritten(block)
        return block

    def note_rewritten(self, block: Block) -> None:
        self.versions[block] = next(self._numbers)

    def write(self, offset: int, data: memoryview) -> None:
        write_at(self.fd, offset, data)

    def release(self, block: Block) -> None:
        """Free the block for reuse, and give its pages back where the system can."""
        if self.is_retained(block):
            return
        self._retained.pop(block, None)
        del self.versions[block]
        with (
            contextlib.suppress(AttributeError, OSError),
            mmap.mmap(self.fd, block.size, offset=block.offset) as mapping,
        ):
            mapping.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        # A forked child of the driver, or a stored traceback, may hold the file for longer.
        for block in list(self.versions):
            self.release(block)
        os.close(self.fd)
