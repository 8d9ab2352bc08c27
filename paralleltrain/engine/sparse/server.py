"""A parameter server process: it answers requests until it is killed."""

import contextlib
import gc
import os
import signal
from typing import Any

import torch
import zmq

from paralleltrain.engine.finite import NotFiniteError
from paralleltrain.engine.sparse import line
from paralleltrain.engine.sparse.launching import ServerLaunch
from paralleltrain.engine.sparse.shard import Shard
from paralleltrain.errors import NotEnoughMemoryError
from paralleltrain.transport import curve
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.zeromq import open_socket


class Server:
    def __init__(self, launch: ServerLaunch) -> None:
        # A cluster may signal every process of the job, and the caller needs this one to save.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        torch.set_num_threads(launch.threads)
        context = zmq.Context()
        self._doorman = None
        if isinstance(launch.address, str):
            self._socket = open_socket(context, zmq.ROUTER)
            self._socket.use_fd = launch.door
            self._socket.bind(f"ipc://{launch.address}")
        else:
            secret, address = os.read(launch.secret, 4096), Address(*launch.address)
            self._socket, self._doorman = curve.server(context, secret, address, launch.door)
        self._shard = Shard()
        self._session: int | None = None
        #: By rank, who has pushed what for the open round.
        self._pushes: dict[int, tuple[bytes, Any]] = {}

    def serve(self) -> None:
        gc.freeze()
        gc.enable()
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        if self._doorman is not None:
            poller.register(self._doorman.socket, zmq.POLLIN)
        while True:
            if self._doorman is not None and self._socket not in dict(poller.poll()):
                self._doorman.answer()
                continue
            sender, *frames = self._socket.recv_multipart(copy=False)
            self._handle(sender.bytes, *line.message_in(frames))

    def _handle(self, sender: bytes, kind: str, *fields: Any) -> None:
        shard = self._shard
        if kind == line.PUSH:
            return self._push(sender, *fields)
        handlers: dict[str, Any] = {
            line.PULL: shard.pull,
            line.PING: lambda: None,
            line.BEGIN: self._begin,
            line.CREATE: shard.create,
            line.WRITE: shard.write,
            line.SETTLE: shard.settle,
            line.CHANGES: shard.changes,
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
            answer = [line.DONE, action(*arguments)]
        except NotFiniteError as error:
            answer = [line.DIVERGED, str(error)]
        except NotEnoughMemoryError as error:
            answer = [line.NO_MEMORY, str(error)]
        frames = line.frames_of(answer)
        for sender in senders:
            with contextlib.suppress(zmq.ZMQError):  # It has died.
                self._socket.send_multipart([sender, *frames], zmq.DONTWAIT)
