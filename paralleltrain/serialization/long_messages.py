"""Messages of any length, although msgpack counts the bytes of each part in 32 bits.

A long message is 0xc1, which msgpack never uses, the length of its head in 8 bytes, the head, and
a tail. The head is msgpack, in which each long run of bytes is the extension `SPAN`. That holds
the run's offset in the tail and its length, in 8 bytes each.
"""

import struct
from typing import Any

import msgpack

SPAN = 7
MARK = b"\xc1"
_PREFIX, _SPAN = struct.Struct("<cQ"), struct.Struct("<QQ")
_LEAST_SPAN_BYTES = 32


class TailWriter:
    def __init__(self) -> None:
        self._runs: list[memoryview] = []
        self._size = 0

    def extract(self, value: Any) -> Any:
        """`value`, with spans for the bytes in its plain lists and dicts."""
        kind = type(value)
        if kind is list:
            return [self.extract(each) for each in value]
        if kind is dict:
            return {key: self.extract(each) for key, each in value.items()}
        if kind not in (bytes, bytearray, memoryview):
            return value
        if (run := memoryview(value)).nbytes < _LEAST_SPAN_BYTES:
            return value
        span = msgpack.ExtType(SPAN, _SPAN.pack(self._size, run.nbytes))
        self._runs.append(run)
        self._size += run.nbytes
        return span

    def message(self, head: bytes) -> bytes:
        return b"".join([_PREFIX.pack(MARK, len(head)), head, *self._runs])


class TailReader:
    def __init__(self, message: bytes | memoryview) -> None:
        _, length = _PREFIX.unpack_from(message)
        body = memoryview(message)[_PREFIX.size :]
        self.head, self._tail = body[:length], body[length:]
        self._unread = len(self._tail)

    def read(self, span: bytes) -> bytes:
        offset, length = _SPAN.unpack(span)
        # Spans that overlap could make a short message fill the memory.
        self._unread -= length
        if self._unread < 0 or offset + length > len(self._tail):
            raise ValueError("its spans do not fit its tail")
        return bytes(self._tail[offset : offset + length])
