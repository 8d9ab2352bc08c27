"""ZeroMQ over TCP. Every such socket is made here, encrypted and closed to all but one key."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import zmq
from zmq.utils import z85

from paralleltrain.transport import keys
from paralleltrain.transport.addresses import Address

#: Longer messages travel in pieces. A peer that announces a longer frame is disconnected.
PIECE_BYTES = 1 << 20
MOST_MESSAGE_BYTES = 1 << 32
#: After so long without an acknowledgement, the kernel gives a connection up.
DEAD_LINK_SECONDS = 15
_ZAP = "inproc://zeromq.zap.01"
_MORE, _LAST, _INSTEAD = b"+", b".", b"!"
_PIECES_IN_FLIGHT = 16


class Authenticator:
    """Admits the clients that hold the secret. Until `answer` is called, they wait.

    A context can have one. Without it, ZeroMQ would admit anyone who knows the server's key.
    """

    def __init__(self, context: zmq.Context, secret: bytes) -> None:
        self._allowed = [b"CURVE", z85.decode(keys.pair_for(secret, "client").public)]
        self.socket = context.socket(zmq.REP)
        self.socket.linger = 0
        self.socket.bind(_ZAP)

    def answer(self) -> None:
        while self.socket.poll(0):
            version, request, _domain, _address, _identity, *proof = self.socket.recv_multipart()
            status = b"200" if proof == self._allowed else b"400"
            self.socket.send_multipart([version, request, status, b"", b"", b""])


def server(
    context: zmq.Context, secret: bytes, address: Address, listening_fd: int = -1
) -> tuple[zmq.Socket, Authenticator]:
    """A ROUTER that listens at a resolved address. Port 0 takes any that is free."""
    authenticator, socket = Authenticator(context, secret), _socket(context, zmq.ROUTER, address)
    socket.curve_secretkey = keys.pair_for(secret, "server").secret
    socket.curve_server = socket.router_mandatory = True
    socket.zap_domain, socket.use_fd = b"paralleltrain", listening_fd
    try:
        socket.bind(f"tcp://{address}")
    except zmq.ZMQError:
        socket.close()
        authenticator.socket.close()
        raise
    return socket, authenticator


def client(context: zmq.Context, secret: bytes, address: Address) -> zmq.Socket:
    """A DEALER to `connect`. It is writable only while connected, and connects only once.

    Connecting again would hide that messages have been lost.
    """
    socket = _socket(context, zmq.DEALER, address)
    socket.curve_publickey, socket.curve_secretkey = keys.pair_for(secret, "client")
    socket.curve_serverkey = keys.pair_for(secret, "server").public
    socket.immediate, socket.reconnect_ivl, socket.connect_timeout = True, -1, 3500
    return socket


def connect(socket: zmq.Socket, address: Address) -> None:
    socket.connect(f"tcp://{address}")


def _socket(context: zmq.Context, kind: int, address: Address) -> zmq.Socket:
    socket = context.socket(kind)
    socket.linger, socket.rcvhwm, socket.sndhwm = 0, 0, _PIECES_IN_FLIGHT
    socket.ipv6 = ":" in address.host
    socket.maxmsgsize = PIECE_BYTES + 1024  # CURVE adds a few dozen bytes.
    # The kernel's probes, unlike ZeroMQ's heartbeats, never wait behind a long transfer.
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 3, 3
    socket.tcp_keepalive_cnt, socket.tcp_maxrt = 4, DEAD_LINK_SECONDS * 1000
    return socket


class Outbox:
    """Messages on their way out in pieces, no faster than the connection takes them."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send = send
        self._waiting: deque[Iterator[bytes]] = deque()
        self._refused: bytes | None = None

    def __bool__(self) -> bool:
        return bool(self._waiting) or self._refused is not None

    def add(self, messages: Iterable[bytes]) -> None:
        """They are read only as their turn comes."""
        self._waiting.append(piece for message in messages for piece in _pieces(message))

    def flush(self) -> None:
        """Send what goes without waiting. `send` raises zmq.Again when nothing more does."""
        while self:
            piece, self._refused = self._refused or next(self._waiting[0], None), None
            if piece is None:
                self._waiting.popleft()
                continue
            try:
                self._send(piece)
            except zmq.Again:
                self._refused = piece
                return


class Inbox:
    """Puts one peer's pieces together again."""

    def __init__(self) -> None:
        self._message = bytearray()

    def add(self, piece: bytes) -> bytearray | None:
        """The message, if this completes one. Raises ValueError for what no Outbox sends."""
        if piece[:1] not in (_MORE, _LAST, _INSTEAD) or len(self._message) > MOST_MESSAGE_BYTES:
            raise ValueError("a message is malformed, or longer than 4 GiB")
        if piece[:1] == _INSTEAD:
            self._message.clear()
        self._message += memoryview(piece)[1:]
        if piece[:1] == _MORE:
            return None
        message, self._message = self._message, bytearray()
        return message


def interruption(message: bytes) -> bytes:
    """A short message in one piece, which takes the place of any that is half sent."""
    return _INSTEAD + message


def _pieces(message: bytes) -> Iterator[bytes]:
    view = memoryview(message)
    for start in range(0, max(len(view), 1), PIECE_BYTES):
        stop = start + PIECE_BYTES
        yield (_MORE if stop < len(view) else _LAST) + view[start:stop]
