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

_REQUESTS = {name: each for name, each in vars(Shard).items() if not name.startswith("_")}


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
            kind, *fields = wire.decode(messaging.join(frames))
            if kind == "push":
                self.push(sender.bytes, *fields)
            else:
                self._answer([sender.bytes], _REQUESTS[kind], self._shard, *fields)

    def push(
        self, sender: bytes, session: int, number: int, rank: int, workers: int, steps: Any
    ) -> None:
        """One worker's gradients for round `number`. All are answered once the last has come."""
        if session != self._shard.session:  # Its group has been disbanded.
            return
        waiting = self._shard.pushes
        waiting[rank] = sender, steps
        if len(waiting) == workers:
            senders, pushes = zip(*map(waiting.pop, range(workers)), strict=True)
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
