"""A worker's way into a group: meeting its host's other workers, and connecting to other hosts."""

import concurrent.futures
import shutil
import threading
from collections.abc import Callable, Sequence

import torch
import zmq

from paralleltrain.protocol import messages
from paralleltrain.protocol.control_block import WorkerStatus
from paralleltrain.system.shared_memory import Block, map_block
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.devices.choosing import connect_devices
from paralleltrain.transport.devices.staged import StagedCollective
from paralleltrain.transport.devices.streamed import Owner
from paralleltrain.transport.distributed import TorchCollective
from paralleltrain.transport.machines import MachinesCollective
from paralleltrain.transport.shm import SharedMemoryCollective
from paralleltrain.transport.tcp import TcpCollective
from paralleltrain.transport.tiered import TieredCollective
from paralleltrain.transport.zeromq import ZeroMQCollective

#: Begins the names of threads that exchange while a step runs. They give no signs of life.
BACKGROUND = "paralleltrain-background"
# News of a death reaches every host within this time of the first.
_NEWS_SECONDS = 0.5
_WAIT_SECONDS = 0.1


def is_in_background() -> bool:
    return threading.current_thread().name.startswith(BACKGROUND)


def wait_for_background(
    calls: Sequence[concurrent.futures.Future[None]], status: WorkerStatus
) -> None:
    """It gives signs of life meanwhile, and raises what the last call has raised."""
    while concurrent.futures.wait(calls, _WAIT_SECONDS).not_done:
        status.beat()
    calls[-1].result()


class Peers:
    def __init__(
        self,
        launch: messages.Launch,
        context: zmq.Context,
        status: WorkerStatus,
        on_wait: Callable[[], None],
    ) -> None:
        self._launch, self._context, self._on_wait = launch, context, on_wait
        # By then, the driver has ended any peer that hangs.
        patience = 2 * launch.timeout_seconds
        self._owner = Owner(on_wait, lambda: status.is_disbanded, status.beat, patience)
        self._is_on_loopback = self._trusts_network = self._are_devices_connected = False
        #: None between two groups.
        self.collective: Collective | None = None
        self._between: TcpCollective | None = None
        #: On a remote host, the address by which that reaches the driver's.
        self.driver: str | None = None

    def meet(self, command: messages.JoinGroup) -> Collective:
        collective = self._enter(self._on_this_host(command), self._launch.trusts_network)
        # The first exchange shows each worker that its peers have reached it, and the second that
        # all have seen this. Only then can the sockets' names go.
        for _ in range(2):
            collective.all_gather(b"")
        if collective.rank == 0:
            shutil.rmtree(command.folder, ignore_errors=True)
        collective.all_gather(b"")
        collective.bytes_sent = 0
        return collective

    def listen(self, command: messages.Listen) -> int:
        arguments = command.secret, command.interface, self._on_wait
        self._between = (
            MachinesCollective(*arguments, self._launch.spin_seconds)
            if command.shares_machines
            else TcpCollective(*arguments)
        )
        return self._between.port

    def connect(self, command: messages.Connect) -> Collective:
        assert self.collective is not None
        self.driver = command.addresses[0].host if command.host else None
        self._is_on_loopback = command.addresses[0].host == "127.0.0.1"
        if self._between is not None:
            self._between.connect(command.host, command.addresses)
        tiered = TieredCollective(self.collective, self._between, command.sizes, command.host)
        return self._enter(tiered, command.trusts_network)

    def connect_devices(self) -> None:
        """All workers call this together. Only training needs it, and NCCL takes seconds."""
        assert self.collective is not None
        if not self._are_devices_connected:
            device, transport = torch.device(self._launch.device), self._launch.transport
            sent = self.collective.bytes_sent
            self.collective.on_device = connect_devices(
                self.collective,
                device,
                self._owner,
                transport,
                self._trusts_network,
                self._is_on_loopback,
            )
            self.collective.bytes_sent, self._are_devices_connected = sent, True

    def disconnect_devices(self) -> None:
        """All workers call this together, and get the memory back."""
        if self.collective is not None and self._are_devices_connected:
            self.collective.on_device.confirm()
            self.collective.on_device.close()
            self._enter(self.collective, self._trusts_network).all_gather(b"")

    def raise_if_spoiled(self) -> None:
        """An error may come of the arbitrary values that a peer's death has left on the device."""
        if self.collective is not None:
            self.collective.on_device.raise_if_spoiled(_NEWS_SECONDS)

    def leave(self) -> None:
        if self.collective is not None:
            self.collective.on_device.close()
        for each in filter(None, (self.collective, self._between)):
            each.close()
        self.collective = self._between = None

    def _enter(self, collective: Collective, trusts_network: bool) -> Collective:
        collective.on_device = StagedCollective(collective)
        self.collective, self._trusts_network = collective, trusts_network
        self._are_devices_connected = False
        return collective

    def _on_this_host(self, command: messages.JoinGroup) -> Collective:
        launch, rank = self._launch, command.slots.index(self._launch.slot)
        if launch.transport == "zmq":
            return ZeroMQCollective(rank, self._context, command.endpoints, self._on_wait)
        if launch.transport == "torch":
            size = len(command.slots)
            return TorchCollective(rank, size, command.folder, self._on_wait)
        mailboxes = map_block(launch.file, Block(*launch.mailboxes))
        bells = [launch.doorbells[slot] for slot in command.slots]
        return SharedMemoryCollective(rank, mailboxes, bells, self._on_wait, launch.spin_seconds)
