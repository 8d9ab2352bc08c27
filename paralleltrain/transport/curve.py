"""ZeroMQ over TCP. Every such socket is made here, encrypted and closed to all but one key."""

import time

import zmq
from zmq.utils import z85

from paralleltrain.transport import keys
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.messaging import PIECE_BYTES

#: After so long without an acknowledgement, the kernel gives a connection up.
DEAD_LINK_SECONDS = 15
_ZAP = "inproc://zeromq.zap.01"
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
    context: zmq.Context,
    secret: bytes,
    address: Address,
    listening_fd: int = -1,
    wait_seconds: float = 0.0,
) -> tuple[zmq.Socket, Authenticator]:
    """A ROUTER that listens at a resolved address. Port 0 takes any that is free.

    Args:
        wait_seconds: For a port that is in use.
    """
    authenticator, socket = Authenticator(context, secret), _socket(context, zmq.ROUTER, address)
    socket.curve_secretkey = keys.pair_for(secret, "server").secret
    socket.curve_server = socket.router_mandatory = True
    socket.zap_domain, socket.use_fd = b"paralleltrain", listening_fd
    try:
        _bind(socket, address, time.monotonic() + wait_seconds)
    except BaseException:
        socket.close()
        authenticator.socket.close()
        raise
    return socket, authenticator


def client(context: zmq.Context, secret: bytes, address: Address) -> zmq.Socket:
    """A DEALER for that address, still to be connected. It is writable only while connected.

    It connects only once, as connecting again would hide that messages have been lost.
    """
    socket = _socket(context, zmq.DEALER, address)
    socket.curve_publickey, socket.curve_secretkey = keys.pair_for(secret, "client")
    socket.curve_serverkey = keys.pair_for(secret, "server").public
    socket.immediate, socket.reconnect_ivl, socket.connect_timeout = True, -1, 3500
    return socket


def _bind(socket: zmq.Socket, address: Address, deadline: float) -> None:
    while True:
        try:
            socket.bind(address.endpoint)
            return
        except zmq.ZMQError as error:
            if error.errno != zmq.EADDRINUSE or time.monotonic() >= deadline:
                raise
        time.sleep(0.1)


def _socket(context: zmq.Context, kind: int, address: Address) -> zmq.Socket:
    socket = context.socket(kind)
    socket.linger, socket.rcvhwm, socket.sndhwm = 0, 0, _PIECES_IN_FLIGHT
    socket.ipv6 = ":" in address.host
    socket.maxmsgsize = PIECE_BYTES + 1024  # CURVE adds a few dozen bytes.
    # The kernel's probes, unlike ZeroMQ's heartbeats, never wait behind a long transfer.
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 3, 3
    socket.tcp_keepalive_cnt, socket.tcp_maxrt = 4, DEAD_LINK_SECONDS * 1000
    return socket
