"""The collective between hosts, of which each has one worker in it."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import zmq

from paralleltrain.transport import curve, messaging
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.zeromq import ZeroMQCollective, routing_id

# A dead peer's connection drops too, and its own host's report of that is the better one.
_GRACE_SECONDS = 3.0


class CutOff(BaseException):
    """The connection to a peer has dropped, or was never made. A user's step must not catch it."""

    def __init__(self, peer: int) -> None:
        self.peer = peer


class TcpCollective(ZeroMQCollective):
    """It listens on `port` at once, and works after `connect`."""

    def __init__(self, secret: bytes, interface: str, on_wait: Callable[[], None]) -> None:
        self._secret, self._on_wait = secret, on_wait
        self._outboxes, self._arrived = {}, defaultdict(deque)
        self._context = zmq.Context()
        try:
            self._inbox, self._authenticator = curve.server(
                self._context, secret, Address(interface, 0)
            )
        except BaseException:
            self.close()
            raise
        self.port = int(self._inbox.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._poller = messaging.poller_for(self._inbox, self._authenticator.socket)

    def connect(self, rank: int, addresses: Sequence[Address]) -> None:
        Collective.__init__(self, rank, len(addresses), self._on_wait)
        for peer in self._peers:
            socket = curve.client(self._context, self._secret, addresses[peer])
            socket.routing_id, socket.sndhwm = routing_id(rank), 0
            socket.connect(addresses[peer].endpoint)
            self._outboxes[peer] = socket
        for peer in self._peers:
            self._wait_for(peer, lambda p=peer: self._is_connected(p), curve.DEAD_LINK_SECONDS, 5)
        self.all_gather(b"")  # Each must go on authenticating peers until all are admitted.

    def close(self) -> None:
        messaging.destroy(self._context)

    def _send(self, peer: int, frames: Sequence[Any]) -> None:
        pieces: list[Any] = [b""]
        for frame in frames:  # An empty piece ends each.
            pieces += [*messaging.split(frame), b""]
            self.bytes_sent += memoryview(frame).nbytes
        try:
            self._outboxes[peer].send_multipart(pieces, zmq.DONTWAIT, copy=False)
        except zmq.Again:
            self._wait_for(peer, lambda: False)

    def _receive(self, peer: int) -> list[memoryview]:
        self._wait_for(peer, lambda: bool(self._arrived[peer]))
        frames, pieces = [], []
        for piece in self._arrived[peer].popleft():
            if len(piece):
                pieces.append(piece)
            else:
                frames.append(messaging.join(pieces))
                pieces = []
        return frames

    def _is_connected(self, peer: int) -> bool:
        return bool(self._outboxes[peer].poll(0, zmq.POLLOUT))

    def _wait_for(
        self,
        peer: int,
        is_done: Callable[..., bool],
        grace: float = _GRACE_SECONDS,
        wait_ms: int = messaging.WAIT_MS,
    ) -> None:
        deadline = math.inf
        while not is_done():
            events = dict(self._poller.poll(wait_ms))
            if self._authenticator.socket in events:
                self._authenticator.answer()
            if self._inbox in events:
                self._take_message()
                continue
            self._on_wait()
            if not self._is_connected(peer):
                deadline = min(deadline, time.monotonic() + grace)
            if time.monotonic() > deadline and not is_done():
                raise CutOff(peer)
