"""How processes talk over ZeroMQ, be they workers, agents or parameter servers.

A message is `[kind, *fields]` in the wire format. Over TCP it travels in pieces: as the frames of
one ZeroMQ message, or through an Outbox where it must not hold up other connections.
"""

import signal
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import zmq

from paralleltrain.serialization import wire
from paralleltrain.system.resources import installed_memory

#: A peer that announces a longer frame is disconnected.
PIECE_BYTES = 1 << 20
#: A wait looks this often for reasons to give up, and more often while it has something to send.
WAIT_MS, BUSY_WAIT_MS = 100, 2
#: The events of a socket's monitor that mean that its connection has ended.
ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
_MOST_MESSAGE_BYTES = installed_memory()
_MORE, _LAST, _INSTEAD = b"+", b".", b"!"


def destroy(context: zmq.Context[Any], linger: int | None = None) -> None:
    """pyzmq gives up at any handled signal, such as SIGCHLD, and leaks a thread and descriptors."""
    deferred = signal.valid_signals() - {signal.SIGINT, signal.SIGTERM}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, deferred)
    try:
        context.destroy(linger)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def pack(kind: str, *fields: Any) -> bytes:
    return wire.encode([kind, *fields])


def split(data: Any) -> list[memoryview]:
    view = memoryview(data).cast("B")
    return [view[start : start + PIECE_BYTES] for start in range(0, len(view), PIECE_BYTES)]


def join(frames: Sequence[zmq.Frame]) -> memoryview:
    pieces = [each.buffer for each in frames]
    return pieces[0] if len(pieces) == 1 else memoryview(bytearray().join(pieces))


def poller_for(*sockets: Any) -> zmq.Poller:
    poller = zmq.Poller()
    for socket in sockets:
        poller.register(socket, zmq.POLLIN)
    return poller


class SilenceClock:
    """Time for which this process was itself suspended or busy is not held against a peer."""

    def __init__(self, interval: float = 0.0) -> None:
        self._interval, self._read_at = interval, time.monotonic()

    def tick(self) -> float:
        """The seconds since the last tick; 0 until `interval` has passed."""
        now = time.monotonic()
        if now - self._read_at < self._interval:
            return 0.0
        elapsed, self._read_at = now - self._read_at, now
        return min(elapsed, 1.0)


class Outbox:
    """Messages on their way out in pieces, no faster than the connection takes them.

    On a ROUTER, `identity` names the peer.
    """

    def __init__(self, socket: zmq.Socket, *identity: bytes) -> None:
        self._socket, self._identity = socket, identity
        self._waiting: deque[Iterator[bytes]] = deque()
        self._refused: bytes | None = None

    def __bool__(self) -> bool:
        return bool(self._waiting) or self._refused is not None

    def add(self, messages: Iterable[bytes]) -> None:
        """They are read only as their turn comes."""
        self._waiting.append(piece for message in messages for piece in _marked(message))

    def flush(self) -> None:
        """Send what goes without waiting."""
        while self:
            piece, self._refused = self._refused or next(self._waiting[0], None), None
            if piece is None:
                self._waiting.popleft()
                continue
            try:
                self._socket.send_multipart([*self._identity, piece], zmq.DONTWAIT)
            except zmq.Again:
                self._refused = piece
                return


class Inbox:
    """Puts one peer's pieces together again."""

    def __init__(self) -> None:
        self._message = bytearray()

    def add(self, piece: bytes) -> memoryview | None:
        """The message, if this completes one. Raises ValueError for what no Outbox sends."""
        if piece[:1] not in (_MORE, _LAST, _INSTEAD) or len(self._message) > _MOST_MESSAGE_BYTES:
            raise ValueError("a message is malformed, or larger than this machine's memory")
        if piece[:1] == _INSTEAD:
            self._message.clear()
        self._message += memoryview(piece)[1:]
        if piece[:1] == _MORE:
            return None
        message, self._message = self._message, bytearray()
        return memoryview(message)


def interruption(kind: str, *fields: Any) -> bytes:
    """A short message in one piece, which takes the place of any that is half sent."""
    return _INSTEAD + pack(kind, *fields)


def _marked(message: bytes) -> Iterator[bytes]:
    *pieces, last = split(message)
    yield from (_MORE + piece for piece in pieces)
    yield _LAST + last
