"""A worker's way into a group: meeting its host's other workers, and connecting to other hosts."""

import shutil
from collections.abc import Callable

import zmq

from paralleltrain.protocol import messages
from paralleltrain.system.shared_memory import Block, map_block
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.devices.staged import StagedCollective
from paralleltrain.transport.distributed import TorchCollective
from paralleltrain.transport.shm import SharedMemoryCollective
from paralleltrain.transport.tcp import TcpCollective
from paralleltrain.transport.tiered import TieredCollective
from paralleltrain.transport.zeromq import ZeroMQCollective


class Peers:
    def __init__(
        self, launch: messages.Launch, context: zmq.Context, on_wait: Callable[[], None]
    ) -> None:
        self._launch, self._context, self._on_wait = launch, context, on_wait
        #: None between two groups.
        self.collective: Collective | None = None
        self._between: TcpCollective | None = None
        #: On a remote host, the address by which that reaches the driver's.
        self.driver: str | None = None

    def meet(self, command: messages.JoinGroup) -> Collective:
        collective = self.collective = self._on_this_host(command)
        # The first exchange shows each worker that its peers have reached it, and the second that
        # all have seen this. Only then can the sockets' names go.
        for _ in range(2):
            collective.all_gather(b"")
        if collective.rank == 0:
            shutil.rmtree(command.folder, ignore_errors=True)
        collective.all_gather(b"")
        collective.on_device = StagedCollective(collective)
        collective.bytes_sent = 0
        return collective

    def listen(self, command: messages.Listen) -> int:
        self._between = TcpCollective(command.secret, command.interface, self._on_wait)
        return self._between.port

    def connect(self, command: messages.Connect) -> Collective:
        assert self.collective is not None
        self.driver = command.addresses[0].host if command.host else None
        if self._between is not None:
            self._between.connect(command.host, command.addresses)
        self.collective = TieredCollective(
            self.collective, self._between, command.sizes, command.host
        )
        self.collective.on_device = StagedCollective(self.collective)
        return self.collective

    def leave(self) -> None:
        for each in filter(None, (self.collective, self._between)):
            each.close()
        self.collective = self._between = None

    def _on_this_host(self, command: messages.JoinGroup) -> Collective:
        launch, rank = self._launch, command.slots.index(self._launch.slot)
        if launch.transport == "zmq":
            return ZeroMQCollective(rank, self._context, command.endpoints, self._on_wait)
        if launch.transport == "torch":
            size = len(command.slots)
            return TorchCollective(rank, size, command.folder, launch.device, self._on_wait)
        mailboxes = map_block(launch.file, Block(*launch.mailboxes))
        bells = [launch.doorbells[slot] for slot in command.slots]
        return SharedMemoryCollective(rank, mailboxes, bells, self._on_wait, launch.spin_seconds)
