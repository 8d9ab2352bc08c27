"""Keeping glibc from giving a step's memory back, only to fault it in again for the next step."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator

#: Smaller blocks come from the heap. It is the most that glibc chooses by itself. With more, the
#: gradients of large layers fragment the heap, and a fit takes half as much memory again.
LARGEST_KEPT_BYTES = 1 << 25
#: So much free memory may stay at the heap's end. glibc would keep twice the largest block.
MOST_KEPT_BYTES = 1 << 30
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Unless the environment has settings for malloc."""
    is_set = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if is_set or "threshold" in os.environ.get("GLIBC_TUNABLES", ""):
        yield
        return
    set_option = _mallopt()
    set_option(_MMAP_THRESHOLD, LARGEST_KEPT_BYTES)
    set_option(_TRIM_THRESHOLD, MOST_KEPT_BYTES)
    try:
        yield
    finally:
        set_option(_TRIM_THRESHOLD, 2 * LARGEST_KEPT_BYTES)


@functools.cache
def _mallopt() -> Callable[[int, int], int]:
    return getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
