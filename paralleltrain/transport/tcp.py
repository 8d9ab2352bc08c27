"""The collective between hosts, of which each has one worker in it."""

import builtins
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import zmq

from paralleltrain.transport import curve
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.zeromq import ZeroMQCollective, routing_id

_WAIT_MS = 100
# A dead peer's connection drops too, and its own host's report of that is the better one.
_GRACE_SECONDS = 3.0


class CutOff(BaseException):
    """The connection to a peer has dropped, or was never made. A user's step must not catch it."""

    def __init__(self, peer: int) -> None:
        self.peer = peer


class _Frame(NamedTuple):
    """The part of `zmq.Frame` that the collective reads."""

    buffer: memoryview

    @property
    def bytes(self) -> builtins.bytes:
        return self.buffer.tobytes()


class TcpCollective(ZeroMQCollective):
    """It listens on `port` at once, and works after `connect`."""

    def __init__(self, secret: bytes, interface: str, on_wait: Callable[[], None]) -> None:
        self._secret, self._on_wait = secret, on_wait
        self._outboxes = {}
        self._context = zmq.Context()
        try:
            self._inbox, self._authenticator = curve.server(
                self._context, secret, Address(interface, 0)
            )
        except BaseException:
            self.close()
            raise
        self.port = int(self._inbox.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._poller = zmq.Poller()
        for socket in (self._inbox, self._authenticator.socket):
            self._poller.register(socket, zmq.POLLIN)

    def connect(self, rank: int, addresses: Sequence[Address]) -> None:
        Collective.__init__(self, rank, len(addresses), self._on_wait)
        self._arrived: dict[int, deque[Any]] = {peer: deque() for peer in self._peers}
        for peer in self._peers:
            socket = curve.client(self._context, self._secret, addresses[peer])
            socket.routing_id, socket.sndhwm = routing_id(rank), 0
            curve.connect(socket, addresses[peer])
            self._outboxes[peer] = socket
        for peer in self._peers:
            self._wait_for(peer, lambda p=peer: self._is_connected(p), curve.DEAD_LINK_SECONDS, 5)
        self.all_gather(b"")  # Until each has been admitted by all, each must answer its door.

    def close(self) -> None:
        self._context.destroy()

    def _send(self, peer: int, frames: Sequence[Any]) -> None:
        pieces: list[Any] = [b""]
        for frame in frames:  # An empty piece ends each.
            view = memoryview(frame).cast("B")
            starts = range(0, len(view), curve.PIECE_BYTES)
            pieces += [*(view[start : start + curve.PIECE_BYTES] for start in starts), b""]
            self.bytes_sent += len(view)
        try:
            self._outboxes[peer].send_multipart(pieces, zmq.DONTWAIT, copy=False)
        except zmq.Again:
            self._wait_for(peer, lambda: False)

    def _receive(self, peer: int) -> list[Any]:
        self._wait_for(peer, lambda: bool(self._arrived[peer]))
        frames, parts = [], []
        for piece in self._arrived[peer].popleft():
            if len(piece):
                parts.append(piece.buffer)
            else:
                frames.append(
                    _Frame(parts[0] if len(parts) == 1 else memoryview(bytearray().join(parts)))
                )
                parts = []
        return frames

    def _is_connected(self, peer: int) -> bool:
        return bool(self._outboxes[peer].poll(0, zmq.POLLOUT))

    def _wait_for(
        self,
        peer: int,
        is_done: Callable[..., bool],
        patience: float = _GRACE_SECONDS,
        wait_ms: int = _WAIT_MS,
    ) -> None:
        deadline = math.inf
        while not is_done():
            events = dict(self._poller.poll(wait_ms))
            if self._authenticator.socket in events:
                self._authenticator.answer()
            if self._inbox in events:
                sender, _, *pieces = self._inbox.recv_multipart(copy=False)
                self._arrived[int(sender.bytes)].append(pieces)
                continue
            self._on_wait()
            if not self._is_connected(peer):
                deadline = min(deadline, time.monotonic() + patience)
            if time.monotonic() > deadline and not is_done():
                raise CutOff(peer)
