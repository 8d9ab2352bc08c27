"""Mappings for large tables. Python's own hold their file open, and cannot be aligned."""

import ctypes
import mmap
import os
import weakref

import numpy as np

HUGE_PAGE_BYTES = 1 << 21
_MADV_COLLAPSE = 25  # Since Linux 6.1.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        form = {"version": 3, "typestr": "|u1", "shape": (size,)}
        self.__array_interface__ = {**form, "data": (address, False)}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def map_large(fd: int, offset: int, size: int) -> np.ndarray:
    """Shared and writable. It lasts as long as the array or any view of it."""
    room = _libc.mmap(None, size + HUGE_PAGE_BYTES, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
    if room != -1:
        _libc.munmap(room, size + HUGE_PAGE_BYTES)
    # Only a wish, so nothing is lost if another thread takes that place first.
    place = room + (offset - room) % HUGE_PAGE_BYTES
    address = _libc.mmap(place, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Mapping(address, size))


def ask_for_huge_pages(memory: np.ndarray) -> None:
    """For a part of what `map_large` gave. In small pages, rows are slow to find."""
    start = -(-memory.ctypes.data // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
    stop = (memory.ctypes.data + len(memory)) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
    if hasattr(mmap, "MADV_HUGEPAGE") and start < stop:
        _libc.madvise(start, stop - start, _MADV_COLLAPSE)
