"""The connections to the parameter servers.

A request is a message of `transport.messaging` that names a public method of `shard.Shard`, or
`server.Server.push`. Its answer is `[outcome, value]`. A server answers each connection in order.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import zmq

from paralleltrain.errors import NotEnoughMemoryError, NotFiniteError, ServerError
from paralleltrain.serialization import wire
from paralleltrain.transport import curve, messaging
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.zeromq import open_socket

#: The outcome of a request that has succeeded. That of any other is the name of one of the ERRORS.
DONE = "done"
ERRORS = {kind.__name__: kind for kind in (NotFiniteError, NotEnoughMemoryError)}


class ServerClient:
    """One connection to each server. After an exception they can only be closed."""

    def __init__(
        self,
        addresses: Sequence[str | Address],
        secret: bytes,
        timeout_seconds: float,
        on_wait: Callable[[], None] = lambda: None,
    ) -> None:
        self.timeout_seconds, self._on_wait = timeout_seconds, on_wait
        #: In both directions.
        self.bytes_sent = 0
        self._context = zmq.Context()
        self._connections = [self._connect(each, secret) for each in addresses]

    def _connect(self, address: str | Address, secret: bytes) -> tuple[zmq.Socket, zmq.Socket]:
        if isinstance(address, str):
            socket, endpoint = open_socket(self._context, zmq.DEALER), f"ipc://{address}"
        else:
            socket, endpoint = curve.client(self._context, secret, address), address.endpoint
        # A server's port is open before it has started. A second connection would lose answers.
        socket.immediate, socket.handshake_ivl, socket.reconnect_ivl = False, 0, -1
        monitor = socket.get_monitor_socket(messaging.ENDINGS)
        monitor.linger = 0
        socket.connect(endpoint)
        return socket, monitor

    def __len__(self) -> int:
        return len(self._connections)

    def ask_all(self, *request: Any) -> list[Any]:
        return self.ask({server: list(request) for server in range(len(self))})

    def ask(self, requests: Mapping[int, list[Any]]) -> list[Any]:
        """The answers, in the order of the requests."""
        for server, request in requests.items():
            frames = messaging.split(wire.encode(request))
            self.bytes_sent += sum(map(len, frames))
            try:
                self._connections[server][0].send_multipart(frames, zmq.DONTWAIT)
            except zmq.Again:
                raise ServerError(server, "has closed its connection") from None
        return [self._answer(server) for server in requests]

    def _answer(self, server: int) -> Any:
        socket, monitor = self._connections[server]
        clock, silent_seconds = messaging.SilenceClock(), 0.0
        while not socket.poll(messaging.WAIT_MS):
            self._on_wait()
            silent_seconds += clock.tick()
            if monitor.poll(0):
                raise ServerError(server, "has closed its connection")
            if silent_seconds > self.timeout_seconds:
                raise ServerError(server, f"was silent for more than {self.timeout_seconds:g} s")
        frames = socket.recv_multipart(copy=False)
        self.bytes_sent += sum(map(len, frames))
        outcome, value = wire.decode(messaging.join(frames))
        if outcome != DONE:
            raise ERRORS[outcome](str(value))
        return value

    def close(self) -> None:
        messaging.destroy(self._context, linger=0)
