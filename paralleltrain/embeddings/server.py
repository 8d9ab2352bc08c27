"""A parameter server process: it answers requests until it is killed."""

import contextlib
import gc
import os
import signal
from typing import Any

import torch
import zmq

from paralleltrain.embeddings import client
from paralleltrain.embeddings.access import ServerLaunch
from paralleltrain.embeddings.shard import Shard
from paralleltrain.serialization import wire
from paralleltrain.transport import curve, messaging
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.zeromq import open_socket


class Server:
    def __init__(self, launch: ServerLaunch) -> None:
        # A cluster may signal every process of the job, and the driver needs this one to save.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        torch.set_num_threads(launch.threads)
        context = zmq.Context()
        self._authenticator = None
        if isinstance(launch.address, str):
            self._socket = open_socket(context, zmq.ROUTER)
            self._socket.use_fd = launch.listener
            self._socket.bind(f"ipc://{launch.address}")
        else:
            secret, address = os.read(launch.secret, 4096), Address(*launch.address)
            self._socket, self._authenticator = curve.server(
                context, secret, address, launch.listener
            )
        self._shard = Shard()
        self._session: int | None = None
        #: By rank, who has pushed what for the open round.
        self._pushes: dict[int, tuple[bytes, Any]] = {}

    def serve(self) -> None:
        gc.freeze()
        gc.enable()
        authenticator = self._authenticator
        poller = messaging.poller_for(self._socket)
        if authenticator is not None:
            poller.register(authenticator.socket, zmq.POLLIN)
        while True:
            if authenticator is not None and self._socket not in dict(poller.poll()):
                authenticator.answer()
                continue
            sender, *frames = self._socket.recv_multipart(copy=False)
            self._handle(sender.bytes, *wire.decode(messaging.join(frames)))

    def _handle(self, sender: bytes, kind: str, *fields: Any) -> None:
        shard = self._shard
        if kind == client.PUSH:
            return self._push(sender, *fields)
        handlers: dict[str, Any] = {
            client.PULL: shard.pull,
            client.PING: lambda: None,
            client.BEGIN: self._begin,
            client.CREATE: shard.create,
            client.WRITE: shard.write,
            client.SETTLE: shard.settle,
            client.CHANGES: shard.changes,
        }
        self._answer([sender], handlers[kind], *fields)

    def _begin(self, session: int | None) -> None:
        self._session, self._pushes = session, {}

    def _push(
        self, sender: bytes, session: int, number: int, rank: int, workers: int, steps: Any
    ) -> None:
        if session != self._session:  # Its group has been disbanded.
            return
        self._pushes[rank] = sender, steps
        if len(self._pushes) == workers:
            senders, pushes = zip(*(self._pushes.pop(r) for r in range(workers)), strict=True)
            self._answer(list(senders), self._shard.step, number, pushes)

    def _answer(self, senders: list[bytes], action: Any, *arguments: Any) -> None:
        try:
            answer = messaging.pack(client.DONE, action(*arguments))
        except tuple(client.ERRORS.values()) as error:
            answer = messaging.pack(type(error).__name__, str(error))
        frames = messaging.split(answer)
        for sender in senders:
            with contextlib.suppress(zmq.ZMQError):  # It has died.
                self._socket.send_multipart([sender, *frames], zmq.DONTWAIT)
