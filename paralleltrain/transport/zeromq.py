"""The collective over ZeroMQ, with a connection between each pair of workers."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import zmq

from paralleltrain.transport.collective import Collective, Reduction
from paralleltrain.transport.messaging import WAIT_MS
from paralleltrain.transport.stripes import Parts, Stripe, cut

# A stripe has this much for each worker, and as much as for 8 if there are fewer. Such messages
# stay in the processor's cache, and their memory is used again.
_MESSAGE_BYTES = 1 << 20


def open_socket(context: zmq.Context, kind: int, rank: int | None = None) -> zmq.Socket:
    """A socket that never drops a message and never delays closing.

    Its queues are unbounded, because every protocol here limits what it has in flight.
    """
    socket = context.socket(kind)
    socket.linger = socket.sndhwm = socket.rcvhwm = 0
    if rank is not None:
        socket.routing_id = b"%d" % rank
    return socket


def _framed(size: int) -> int:
    """A frame's bytes on the wire: ZMTP adds a byte of flags, and one or eight of length."""
    return size + (2 if size < 256 else 9)


class ZeroMQCollective(Collective):
    """Worker `rank` listens on `endpoints[rank]` and connects to all the others."""

    def __init__(
        self, rank: int, context: zmq.Context, endpoints: Sequence[str], on_wait: Callable[[], None]
    ) -> None:
        super().__init__(rank, len(endpoints), on_wait)
        self._inbox = open_socket(context, zmq.ROUTER)
        self._inbox.bind(endpoints[rank])
        self._outboxes = {peer: open_socket(context, zmq.DEALER, rank) for peer in self._peers}
        for peer, socket in self._outboxes.items():
            socket.connect(endpoints[peer])
        self._arrived: dict[int, deque[list[zmq.Frame]]] = defaultdict(deque)

    def all_to_all(self, payloads: Sequence[bytes]) -> list[bytes]:
        for peer in self._peers:
            self._send(peer, [payloads[peer]])
        return [
            payloads[rank] if rank == self.rank else self._receive(rank)[0].tobytes()
            for rank in range(self.size)
        ]

    def close(self) -> None:
        for socket in (self._inbox, *self._outboxes.values()):
            socket.close()

    def all_reduce(self, reductions: Sequence[Reduction]) -> None:
        groups = cut(reductions, _MESSAGE_BYTES * max(self.size, 8))
        stripes = (Stripe(each, self.rank, self.size) for each in groups)
        posted: Stripe | None = None
        combined: Stripe | None = None
        # Three stripes are under way, so that the link is busy while one is combined. Each turn
        # receives what the peers have sent in the turn before.
        for stripe in itertools.chain(stripes, [None, None]):
            if stripe is not None:
                # These go out uncopied. They are overwritten only by the peer's answer to them.
                self._post(stripe.theirs)
            if posted is not None:
                self._post(posted.combine(self._collect(posted.own)))
            if combined is not None:
                combined.store(self._collect(combined.theirs))
            posted, combined = stripe, posted

    def _post(self, outgoing: Parts) -> None:
        for peer in self._peers:
            self._send(peer, outgoing[peer])

    def _collect(self, likes: Parts) -> Parts:
        """Each peer's next arrays, of the dtypes and lengths of `likes`."""
        arrived = {}
        for peer in self._peers:
            frames = self._receive(peer)
            # Kernels trust these lengths.
            if [each.nbytes for each in frames] != [each.nbytes for each in likes[peer]]:
                raise ValueError(f"Worker {peer} sent a share of the wrong length.")
            arrived[peer] = list(map(np.frombuffer, frames, (each.dtype for each in likes[peer])))
        return arrived

    def _send(self, peer: int, frames: Sequence[Any]) -> None:
        # The empty frame makes a message even of no frames, so that every call is a barrier.
        frames = [b"", *frames]
        self._outboxes[peer].send_multipart(frames, copy=False)
        self.bytes_sent += sum(_framed(memoryview(frame).nbytes) for frame in frames)

    def _receive(self, peer: int) -> list[memoryview]:
        while not self._arrived[peer]:
            if self._inbox.poll(WAIT_MS):
                self._take_message()
            else:
                self._on_wait()
        return [frame.buffer for frame in self._arrived[peer].popleft()]

    def _take_message(self) -> None:
        sender, _, *frames = self._inbox.recv_multipart(copy=False)
        self._arrived[int(sender.bytes)].append(frames)
