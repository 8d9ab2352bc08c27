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
from paralleltrain.errors import NotEnoughMemoryError, NotFiniteError
from paralleltrain.transport import curve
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
            self._socket.use_fd = launch.door
            self._socket.bind(f"ipc://{launch.address}")
        else:
            secret, address = os.read(launch.secret, 4096), Address(*launch.address)
            self._socket, self._authenticator = curve.server(context, secret, address, launch.door)
        self._shard = Shard()
        self._session: int | None = None
        #: By rank, who has pushed what for the open round.
        self._pushes: dict[int, tuple[bytes, Any]] = {}

    def serve(self) -> None:
        gc.freeze()
        gc.enable()
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        if self._authenticator is not None:
            poller.register(self._authenticator.socket, zmq.POLLIN)
        while True:
            if self._authenticator is not None and self._socket not in dict(poller.poll()):
                self._authenticator.answer()
                continue
            sender, *frames = self._socket.recv_multipart(copy=False)
            self._handle(sender.bytes, *client.message_in(frames))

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
            answer = [client.DONE, action(*arguments)]
        except NotFiniteError as error:
            answer = [client.DIVERGED, str(error)]
        except NotEnoughMemoryError as error:
            answer = [client.NO_MEMORY, str(error)]
        frames = client.frames_of(answer)
        for sender in senders:
            with contextlib.suppress(zmq.ZMQError):  # It has died.
                self._socket.send_multipart([sender, *frames], zmq.DONTWAIT)
