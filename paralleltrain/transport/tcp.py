"""The collective between hosts, of which each has one worker in it."""

import itertools
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import zmq

from paralleltrain.transport import curve, messaging
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.zeromq import ZeroMQCollective

# A dead peer's connection drops too, and its own host's report of that is the better one.
_GRACE_SECONDS = 3.0
# ZeroMQ encrypts a connection on one thread, so there are at least as many connections as these.
_IO_THREADS = 4
# The first frame of a segment says whether its message goes on in the next.
_MORE, _LAST = b"+", b""


class CutOff(BaseException):
    """The connection to a peer has dropped, or was never made. A user's step must not catch it."""

    def __init__(self, peer: int) -> None:
        self.peer = peer


class TcpCollective(ZeroMQCollective):
    """It listens on `port` at once, and works after `connect`.

    A message travels in segments, for which the connections to its peer take turns.
    """

    uses_network = True

    def __init__(self, secret: bytes, interface: str, on_wait: Callable[[], None]) -> None:
        self._secret, self._on_wait = secret, on_wait
        self._connections: dict[int, list[zmq.Socket]] = {}
        #: For each peer, the connection of the next segment to it, and the queue of that from it.
        self._next_out: dict[int, Iterator[zmq.Socket]] = {}
        self._next_in: dict[int, Iterator[deque[list[zmq.Frame]]]] = {}
        self._segments: dict[bytes, deque[list[zmq.Frame]]] = defaultdict(deque)
        self._context = zmq.Context(_IO_THREADS)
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
        numbers = range(math.ceil(_IO_THREADS / max(len(self._peers), 1)))
        threads = itertools.cycle(range(_IO_THREADS))
        for peer in self._peers:
            sockets = [curve.client(self._context, self._secret, addresses[peer]) for _ in numbers]
            for number, socket in enumerate(sockets):
                socket.routing_id, socket.sndhwm = _routing_id(rank, number), 0
                socket.affinity = 1 << next(threads)
                socket.connect(addresses[peer].endpoint)
            self._connections[peer], self._next_out[peer] = sockets, itertools.cycle(sockets)
            queues = [self._segments[_routing_id(peer, number)] for number in numbers]
            self._next_in[peer] = itertools.cycle(queues)
        for peer in self._peers:
            self._wait_for(peer, lambda p=peer: self._is_connected(p), curve.DEAD_LINK_SECONDS, 5)
        self.all_gather(b"")  # Each must go on authenticating peers until all are admitted.

    def close(self) -> None:
        messaging.destroy(self._context)

    def _send(self, peer: int, frames: Sequence[Any]) -> None:
        self.bytes_sent += sum(memoryview(frame).nbytes for frame in frames)
        try:
            for segment in _segments_of(frames):
                next(self._next_out[peer]).send_multipart(segment, zmq.DONTWAIT, copy=False)
        except zmq.Again:
            self._wait_for(peer, lambda: False)

    def _receive(self, peer: int) -> list[memoryview]:
        frames, pieces = [], []
        while True:
            queue = next(self._next_in[peer])
            self._wait_for(peer, queue.__len__)
            mark, *segment = queue.popleft()
            for piece in segment:
                if len(piece):
                    pieces.append(piece)
                else:
                    frames.append(messaging.join(pieces))
                    pieces = []
            if mark.bytes == _LAST:
                return frames

    def _take_message(self) -> None:
        sender, *segment = self._inbox.recv_multipart(copy=False)
        self._segments[sender.bytes].append(segment)

    def _is_connected(self, peer: int) -> bool:
        return all(each.poll(0, zmq.POLLOUT) for each in self._connections[peer])

    def _wait_for(
        self,
        peer: int,
        is_done: Callable[..., object],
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


def _routing_id(rank: int, connection: int) -> bytes:
    return b"%d.%d" % (rank, connection)


def _segments_of(frames: Sequence[Any]) -> Iterator[list[Any]]:
    """ZeroMQ messages of up to `PIECE_BYTES` of the frames. An empty piece ends each frame."""
    pieces: list[Any] = []
    room = messaging.PIECE_BYTES
    for frame in frames:
        for piece in messaging.split(frame):
            if len(piece) > room:
                yield [_MORE, *pieces]
                pieces, room = [], messaging.PIECE_BYTES
            pieces.append(piece)
            room -= len(piece)
        pieces.append(b"")
    yield [_LAST, *pieces]
