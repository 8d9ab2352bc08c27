"""This machine's workers: a process in each slot, their shared memory, and a watch on them."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import zmq

from paralleltrain.config.placement import Placement
from paralleltrain.launch import processes
from paralleltrain.launch.channel import Channel
from paralleltrain.launch.processes import WATCH_SECONDS, WorkerProcess, pipe, socket_folder
from paralleltrain.protocol import messages
from paralleltrain.protocol.control_block import ControlBlock, control_block_bytes
from paralleltrain.protocol.runtime_env import search_path
from paralleltrain.system.resources import usable_cores
from paralleltrain.system.shared_memory import SharedFile
from paralleltrain.transport import messaging
from paralleltrain.transport.shm import mailbox_bytes

_SPIN_SECONDS = 0.002
READY = messaging.pack(messages.READY)


class Member(NamedTuple):
    """One worker process, on any host."""

    host: Any
    slot: int
    #: No other process of its host has had it.
    identity: int


class Reply(NamedTuple):
    sender: Member
    data: bytes


class WorkerDeath(NamedTuple):
    member: Member
    pid: int
    cause: str
    advice: str
    #: Of the batch that it was busy with.
    position: int | None


class LocalHost:
    """Starts its workers at once, without waiting. They end when `resources` is closed.

    Args:
        mirror: On a remote host, the copy of the driver's shared file. Its workers form no
            group by themselves.
    """

    name = ""

    def __init__(
        self,
        placement: Placement,
        resources: contextlib.ExitStack,
        mirror: SharedFile | None = None,
        preload: Sequence[str] = (),
    ) -> None:
        self.placement = placement
        #: What a worker that joins later imports first, so as to hold no one up.
        self.preload = preload
        self.workers: dict[int, WorkerProcess] = {}
        self._identities = itertools.count()
        self._clock = messaging.SilenceClock(WATCH_SECONDS)
        self._mirror = mirror
        with processes.starting(placement.workers, "worker"):
            self._start(resources)

    def _start(self, resources: contextlib.ExitStack) -> None:
        slots = self.placement.workers
        self.file = resources.enter_context(contextlib.closing(SharedFile()))
        self._control_memory = self.file.allocate(control_block_bytes(slots))
        self._mailboxes = self.file.allocate(mailbox_bytes(slots))
        self.control_block = ControlBlock(self.file.fd, self._control_memory, slots)
        resources.callback(self.control_block.close)
        self._doorbells = [pipe(resources) for _ in range(slots) if self.placement.shared_memory]
        context = zmq.Context()
        resources.callback(messaging.destroy, context)
        self.channel = Channel(context, self.file, self.control_block)
        self.socket = self.channel.socket
        resources.callback(self.socket.close)
        self._group_folder = resources.enter_context(contextlib.ExitStack())
        folder = None if self._mirror else self._listen(resources)
        resources.callback(self._close_workers)
        for slot in range(slots):
            self._launch(slot, folder)

    def _listen(self, resources: contextlib.ExitStack) -> str:
        folder = socket_folder(resources)
        resources.enter_context(self.socket.bind(messages.endpoint(folder)))
        return folder

    def _launch(self, slot: int, group_folder: str | None) -> None:
        """The first workers form a group in that folder. Later ones wait to be told."""
        placement, identity = self.placement, next(self._identities)
        has_own_cores = placement.workers * placement.threads <= usable_cores()
        store, slots = (self._mirror or self.file).fd, range(placement.workers)
        with contextlib.ExitStack() as resources:
            parent_fd, _ = pipe(resources)
            launch = messages.Launch(
                slot=slot,
                slots=placement.workers,
                identity=identity,
                device=placement.devices[slot],
                flat_buffers_on_device=placement.flat_buffers_on_device,
                threads=placement.threads,
                has_large_model=placement.has_large_model,
                transport=placement.transport,
                timeout_seconds=max(placement.timeout_seconds, processes.START_SECONDS),
                trusts_network=bool(placement.listening and placement.listening.trusts_network),
                search_path=search_path(),
                folder=group_folder or self._listen(resources),
                parent_fd=parent_fd,
                file=self.file.fd,
                store=store,
                control_block=self._control_memory,
                mailboxes=self._mailboxes,
                doorbells=self._doorbells,
                spin_seconds=_SPIN_SECONDS if has_own_cores else 0.0,
                endpoints=_endpoints(group_folder, slots) if group_folder else [],
                preload=list(self.preload),
            )
            bells = [fd for doorbell in self._doorbells for fd in doorbell]
            process = processes.start_worker(launch, {parent_fd, self.file.fd, store, *bells})
            if launch.device != "cpu":
                resources.callback(processes.remove_handle_counters, process)
            resources.callback(processes.kill, [process])
            status, held = self.control_block.statuses[slot], resources.pop_all()
        self.workers[slot] = WorkerProcess(identity, process, status, held, not group_folder)

    @property
    def members(self) -> list[Member]:
        return [Member(self, slot, each.identity) for slot, each in self.workers.items()]

    @property
    def ready(self) -> list[Member]:
        return [each for each in self.members if self.workers[each.slot].ready]

    @property
    def is_starting(self) -> bool:
        return any(not (each.ready or each.is_replacement) for each in self.workers.values())

    def send(self, member: Member, commands: bytes) -> bool:
        """False if the worker is still starting."""
        worker = self.workers[member.slot]
        if worker.identity == member.identity and worker.ready:
            self.channel.send(member.identity, commands)
        return worker.ready

    def events(self) -> Iterator[Reply | WorkerDeath]:
        """What has arrived, READY included, and then who is dead or silent. Never waits."""
        for slot, identity, data in self.channel.replies():
            if self.workers[slot].identity == identity:
                self.workers[slot].ready |= data == READY
                yield Reply(Member(self, slot, identity), data)
        if elapsed := self._clock.tick():
            for member, worker in zip(self.members, list(self.workers.values()), strict=True):
                if failure := worker.failure(elapsed, self.placement.timeout_seconds):
                    yield WorkerDeath(member, worker.process.pid, *failure, worker.status.position)

    def replace(self, slot: int) -> None:
        self.workers[slot].resources.close()
        self.control_block.vacate(slot)
        with processes.starting(1, "worker"):
            self._launch(slot, None)

    def disband(self) -> None:
        self.control_block.disband()

    def begin_group(self, members: Sequence[Member]) -> None:
        """Have these workers meet. None of this host's may be in an earlier group."""
        for bell, _ in self._doorbells:
            poller = messaging.poller_for(bell)
            while poller.poll(0):
                os.read(bell, 4096)
        self.control_block.begin_group()
        self._group_folder.close()
        folder, slots = socket_folder(self._group_folder), [each.slot for each in members]
        self.channel.begin_group(slots)
        command = messages.dump([messages.JoinGroup(slots, folder, _endpoints(folder, slots))])
        for member in members:
            self.send(member, command)

    def kill(self) -> None:
        processes.kill(each.process for each in self.workers.values())

    def _close_workers(self) -> None:
        self.kill()
        for each in self.workers.values():
            each.resources.close()


def _endpoints(folder: str, slots: Sequence[int]) -> list[str]:
    return [messages.endpoint(folder, slot) for slot in slots]
