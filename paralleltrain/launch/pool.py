"""The workers of all hosts, and the group of them that trains."""

import contextlib
import functools
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from paralleltrain.config.placement import Placement
from paralleltrain.errors import NotSplitError
from paralleltrain.launch import processes
from paralleltrain.launch.failures import FailureBudget, WorkerLostError, reported_failure
from paralleltrain.launch.gateway import Gateway, HostLost, RemoteHost
from paralleltrain.launch.host import LocalHost, Member, Reply, WorkerDeath
from paralleltrain.launch.processes import START_SECONDS
from paralleltrain.launch.waiting import should_stop_waiting
from paralleltrain.protocol import host_messages, messages
from paralleltrain.protocol.object_store import ObjectStore
from paralleltrain.protocol.output import OutputRelay
from paralleltrain.serialization import wire
from paralleltrain.state.layout import SnapshotId
from paralleltrain.transport import keys, messaging
from paralleltrain.transport.addresses import Address

logger = logging.getLogger("paralleltrain")

_EXIT_SECONDS = 3.0
_MOST_READ_BYTES = 1 << 26


class Pool:
    """Starts its workers at once, without waiting. They end with it, or with this process.

    The `members` form the group, and are addressed by their rank in it. This host's come first.
    When one is lost, `exchange` raises WorkerLostError. `disband` and `form_group` then make a new
    group of the workers that are ready. A headless pool has no workers of its own, so its group is
    empty until the first `form_group`.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement, self.is_headless = placement, placement.is_headless
        self._replies: list[tuple[int, list[Any]]] = []
        self.failures = FailureBudget(0)
        self._is_disbanded = self._is_connecting = False
        self._remote_commits: list[SnapshotId] = []
        #: The position of the batch at which a worker raised an exception, if one did.
        self.failed_position: int | None = None
        self._refusal: NotSplitError | None = None
        self.output = OutputRelay()
        resources, self._finalizer = processes.owned_by(self)
        try:
            self._start(resources)
        except BaseException:
            self._finalizer()
            raise
        self._has_started = False
        self._set_members(self._local.members)

    def _set_members(self, members: list[Member]) -> None:
        self.members = members
        self._ranks = {member: rank for rank, member in enumerate(members)}
        self._remote_in_group = [host for host in self.hosts if host is not self._local]
        #: Of the members that live, and have not left.
        self._outboxes: dict[Member, list[Any]] = {each: [] for each in members}
        #: Commands wait here, to be pickled and sent once, until one member gets one of its own.
        self._group_outbox: list[Any] | None = []

    def _start(self, resources: contextlib.ExitStack) -> None:
        self._local = LocalHost(self.placement, resources)
        self.file, self.control_block = self._local.file, self._local.control_block
        self.objects = ObjectStore(self.file)
        resources.callback(self.objects.unmap)
        self._wake_read, self._wake_write = processes.pipe(resources)
        os.set_blocking(self._wake_write, False)
        self._gateway, sockets = None, [self._local.socket, self._wake_read]
        if (listening := self.placement.listening) is not None:
            self._gateway = Gateway(listening, self.placement, self.file, resources)
            self._gateway.initial_blocks = self.objects.blocks
            sockets += self._gateway.sockets
        self._poller = messaging.poller_for(*sockets)

    @property
    def is_open(self) -> bool:
        return self._finalizer.alive

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def hosts(self) -> dict[Any, list[Member]]:
        """The members, by host."""
        found: dict[Any, list[Member]] = {}
        for member in self.members:
            found.setdefault(member.host, []).append(member)
        return found

    @property
    def pids(self) -> list[int]:
        """This host's, by slot, replacements included."""
        return [each.process.pid for each in self._local.workers.values()]

    @property
    def interface(self) -> str | None:
        """Where other hosts reach this one, if any may."""
        return self._gateway.address.host if self._gateway else None

    @property
    def committed(self) -> SnapshotId:
        """If the pool is headless, that is as of the last `ask_committed` or `disband`."""
        if self.is_headless:
            return min(self._remote_commits, default=SnapshotId(0, 0))
        slots = [each.slot for each in self.members if each.host is self._local]
        return min([self.control_block.committed(slots), *self._remote_commits])

    @property
    def has_devices(self) -> bool:
        """Whether a member is known to be on an accelerator."""
        remote = (host for host in self.hosts if host is not self._local)
        has_own = any(each != "cpu" for each in self.placement.devices)
        return has_own or not all(host.has_cpu_workers for host in remote)

    @property
    def has_joining_workers(self) -> bool:
        if self._gateway is None and self.size == self.placement.workers:
            return False
        return not self._local.is_starting and not set(self._ready()) <= set(self.members)

    @property
    def is_short(self) -> bool:
        """Whether a call must wait for more workers before it begins."""
        least = self.placement.listening.least(whole=True) if self.placement.listening else 1
        return len(self.hosts.get(self._local, ())) < self.placement.workers or self.size < least

    def has_lost_a_worker(self) -> bool:
        return any(processes.has_ended(each.process) for each in self._local.workers.values())

    def expect(self, failures: FailureBudget, preload: list[str]) -> None:
        """Where to count deaths, and what new workers import before they hold anyone up."""
        self.failures, self._local.preload = failures, preload
        if self._gateway is not None:
            self._gateway.preload = preload

    def wait_until_ready(self) -> None:
        while self._is_starting:
            self._listen()

    @property
    def _is_starting(self) -> bool:
        self._has_started = self._has_started or not self._local.is_starting
        return not self._has_started

    def post(self, rank: int, command: Any) -> None:
        """Queue a command for the next `exchange`."""
        self._use_own_outboxes()
        self._outboxes[self.members[rank]].append(command)

    def post_to_all(self, command: Any) -> None:
        for outbox in (
            self._outboxes.values() if self._group_outbox is None else [self._group_outbox]
        ):
            outbox.append(command)

    def _use_own_outboxes(self) -> None:
        if self._group_outbox is not None:
            for outbox in self._outboxes.values():
                outbox += self._group_outbox
            self._group_outbox = None

    def request_stop(self, requested: bool) -> None:
        """Any one member's vote stops them all, at the end of a round."""
        self.control_block.request_stop(requested)
        for host in self._remote_in_group if self.is_headless else ():
            host.request_stop(requested)

    def free_memory(self) -> None:
        """The workers must have unloaded."""
        self.objects.clear()
        self._local.channel.free_memory()

    def wake(self) -> None:
        """End the wait of `exchange`, from any thread."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_write, b"\0")

    def exchange(self) -> list[tuple[int, list[Any]]]:
        """Send what is queued, and return the replies that arrive within a moment, by rank.

        Raises if a worker has raised, died or stayed silent for too long.
        """
        self._listen()
        replies, self._replies = self._replies, []
        return replies

    def call_all(self, command: Any) -> list[Any]:
        """Each member's answer to a command that is answered by DONE."""
        self.post_to_all(command)
        return self.answers()

    def send_now(self, command: Any) -> None:
        """To all, so that they carry it out while the driver does something else."""
        self.post_to_all(command)
        self._flush()

    def answers(self) -> list[Any]:
        """Each member's, to the last command that went to all."""
        return self._answers(self.size)

    def fetch(self, extents_of: Callable[[int], Iterable[tuple[int, int]]]) -> list[int]:
        """Copy parts of the shared file from each rank's host. Returns the ranks that have all."""
        for rank, (host, *_) in enumerate(self.members):
            for offset, size in extents_of(rank) if host is not self._local else ():
                for start in range(offset, offset + size, _MOST_READ_BYTES):
                    length = min(_MOST_READ_BYTES, offset + size - start)
                    store = functools.partial(self._store, start, length)
                    host.ask(store, host_messages.READ, start, length)
        self.wait_for_hosts()
        return [
            rank
            for rank, (host, *_) in enumerate(self.members)
            if host is self._local or not host.is_gone or not any(extents_of(rank))
        ]

    def ask_committed(self) -> SnapshotId:
        """The last round that is whole on every host. No member may be in one."""
        self._remote_commits = []
        for host, members in self.hosts.items():
            if host is not self._local:
                slots = [each.slot for each in members]
                host.ask(self._note_commit, host_messages.COMMITTED, slots)
        self.wait_for_hosts()
        return self.committed

    def kept_reports(self, round: int) -> dict[int, Any]:
        """By rank, what this host's members have left of a committed round in the control block."""
        local = ((r, each.slot) for r, each in enumerate(self.members) if each.host is self._local)
        kept = {rank: self.control_block.statuses[slot].kept_report(round) for rank, slot in local}
        return {rank: wire.decode(each) for rank, each in kept.items() if each}

    def announce(self, data: bytes) -> None:
        for host in self._remote_hosts:
            host.ask(lambda _: None, host_messages.ANNOUNCE, data)

    def wait_for_hosts(self) -> None:
        while any(host.has_open_requests for host in self._remote_hosts):
            self._listen()

    def disband(self, on_wait: Callable[[], None] = lambda: None) -> list[tuple[int, list[Any]]]:
        """Have the living members drop their work, and return their last replies.

        Afterwards no process writes to a snapshot or a control block.
        """
        if not self._is_disbanded:
            self._is_disbanded = True
            self._outboxes = {member: [messages.LeaveGroup()] for member in self._outboxes}
            self._group_outbox = None
            for host in self.hosts:
                host.disband()
            while self._outboxes:
                on_wait()
                self._listen()
            self.ask_committed()
        replies, self._replies = self._replies, []
        return replies

    def refuse(self, refusal: NotSplitError) -> None:
        """The group cannot train the job, and must be disbanded as after a death."""
        self._refusal = self._refusal or refusal

    def take_refusal(self) -> NotSplitError | None:
        refusal, self._refusal = self._refusal, None
        return refusal

    def form_group(self, whole: bool, needs_one: bool = False) -> None:
        """After `disband`: make members of the ready workers. `whole` waits for this host's.

        A stop may leave a headless pool with none, unless the caller `needs_one`.
        """
        self.failures.settle()
        self._wait_for_enough(whole, needs_one)
        self._set_members(self._ready())
        self._is_disbanded, self._remote_commits = False, []
        for host, members in self.hosts.items():
            host.begin_group(members)
        self._answers(self.size)
        if len(self.hosts) > 1:
            self._connect_hosts()

    def expect_restart(self, is_expected: bool) -> None:
        """Whether other hosts are to wait for a new run of the script once this pool closes."""
        if self._gateway is not None:
            self._gateway.expects_restart = is_expected

    def halt(self) -> None:
        """End this host's workers, without which no further round can commit."""
        self._local.kill()

    def kill(self) -> None:
        """End the workers now. This host's shared memory can be read until `close`."""
        self._local.kill()
        if self._gateway is not None:
            self._gateway.says_goodbye = False
            for host in self._remote_hosts:
                self._gateway.drop(host, None)

    def close(self) -> None:
        """Let idle members exit by themselves, kill the rest, and free everything."""
        try:
            if self.is_open and not self._local.is_starting:
                self._use_own_outboxes()
                members = [each for each in self._outboxes if each.host is self._local]
                for member in members:
                    commands = [*self._outboxes[member], messages.Exit()]
                    self._local.send(member, messages.dump(commands))
                deadline = time.monotonic() + _EXIT_SECONDS
                for process in (self._local.workers[each.slot].process for each in members):
                    while not processes.has_ended(process) and time.monotonic() < deadline:
                        time.sleep(0.01)
        finally:
            self._finalizer()

    @property
    def _remote_hosts(self) -> list[RemoteHost]:
        return self._gateway.hosts if self._gateway else []

    def _ready(self) -> list[Member]:
        hosts: list[Any] = [self._local, *self._remote_hosts]
        return [member for host in hosts for member in host.ready]

    def _wait_for_enough(self, whole: bool, needs_one: bool) -> None:
        own = min(self.placement.workers, 1)
        while len(self._local.ready) < (self.placement.workers if whole else own):
            self._listen()
        if (listening := self.placement.listening) is None:
            return
        least, limit = listening.least(whole), self.placement.timeout_seconds
        deadline = time.monotonic() + limit
        if len(self._ready()) < least:
            level = logging.WARNING if least > listening.expected or not whole else logging.INFO
            text = "Waiting at %s, for up to %g s, until there are %d workers."
            logger.log(level, text, listening.address, limit, least)
        while (count := len(self._ready())) < least or len(self._local.ready) < own:
            if len(self._local.ready) >= own and count >= needs_one and should_stop_waiting():
                return
            # Workers that are starting have a deadline of their own.
            coming = self.placement.workers + sum(each.workers for each in self._remote_hosts)
            extra = START_SECONDS if coming >= least else 0
            if count < least and time.monotonic() > deadline + extra:
                raise listening.shortage(count, least, limit)
            self._listen()

    def _connect_hosts(self) -> None:
        listening = self.placement.listening
        assert listening is not None
        assert self._gateway is not None
        hosts, remote, secret = self.hosts, self._remote_in_group, keys.new_secret()
        own = [] if self.is_headless else [self._gateway.address.host]
        interfaces = [*own, *(host.interface for host in remote)]
        is_shared = bool(listening.expected) and self.placement.transport != "zmq"
        for members, interface in zip(hosts.values(), interfaces, strict=True):
            self.post(self._ranks[members[0]], messages.Listen(secret, interface, is_shared))
        addresses = list(map(Address, interfaces, self._answers(len(hosts))))
        sizes = list(map(len, hosts.values()))
        has_cpu_workers = any(host.has_cpu_workers for host in remote)
        on_gpus = (not own or self.placement.flat_buffers_on_device) and not has_cpu_workers
        for number, (host, members) in enumerate(hosts.items()):
            first = (
                addresses[0]._replace(host=host.driver_address) if number and own else addresses[0]
            )
            where = sizes, number, [first, *addresses[1:]]
            command = messages.Connect(*where, on_gpus, listening.trusts_network)
            for member in members:
                self.post(self._ranks[member], command)
        self._is_connecting = True
        try:
            self._answers(self.size)
        finally:
            self._is_connecting = False

    def _answers(self, count: int) -> list[Any]:
        answers: dict[int, Any] = {}
        while len(answers) < count:
            answers |= {rank: r[1] for rank, r in self.exchange() if r[0] == messages.DONE}
        return [answers[rank] for rank in sorted(answers)]

    def _store(self, offset: int, length: int, data: Any) -> None:
        if not isinstance(data, bytes) or len(data) != length:
            raise ValueError("its state has the wrong length")
        self.file.write(offset, memoryview(data))

    def _note_commit(self, snapshot: Sequence[int]) -> None:
        self._remote_commits.append(SnapshotId(*map(int, snapshot)))

    def _flush(self) -> bool:
        """Whether some of it is still waiting for a slow connection."""
        if self._group_outbox is None:
            self._send_to_each()
        elif self._group_outbox and not self._is_starting:
            self._send_to_group(self._group_outbox)
        return self._gateway is not None and self._gateway.flush()

    def _send_to_each(self) -> None:
        for member, outbox in self._outboxes.items():
            if outbox and member.host is not self._local:
                member.host.mirror(*messages.blocks_in(outbox))
            if outbox and member.host.send(member, messages.dump(outbox)):
                outbox.clear()
        if not any(self._outboxes.values()):
            self._group_outbox = []

    def _send_to_group(self, outbox: list[Any]) -> None:
        commands = messages.dump(outbox)
        if not self.is_headless:
            self._local.channel.send_to_group(commands)
        for host in self._remote_in_group:
            host.mirror(*messages.blocks_in(outbox))
            host.send_to_group(commands)
        outbox.clear()

    def _listen(self) -> None:
        wait_ms = messaging.BUSY_WAIT_MS if self._flush() else messaging.WAIT_MS
        if self._wake_read in dict(self._poller.poll(wait_ms)):
            os.read(self._wake_read, 4096)
        living = len(self._outboxes)
        remote = self._gateway.events() if self._gateway else ()
        for event in itertools.chain(self._local.events(), remote):
            if isinstance(event, Reply):
                self._receive(event.sender, event.data)
            elif isinstance(event, WorkerDeath):
                self._remove_worker(event)
            else:
                self._remove_host(event)
        if (len(self._outboxes) < living or self._refusal) and not self._is_disbanded:
            raise WorkerLostError

    def _receive(self, sender: Member, data: bytes) -> None:
        try:
            reply = wire.decode(data)
        except ValueError as error:
            if self._gateway is None or sender.host is self._local:
                raise
            return self._remove_host(self._gateway.drop(sender.host, f"sent garbage ({error})"))
        if reply[0] == messages.FAILED and (sender in self._outboxes or sender.host is self._local):
            self.failed_position = reply[-1]
            raise reported_failure(*self._name(sender), *reply[1:])
        if reply[0] in (messages.PRINTED, messages.LOGGED):
            return self.output.show(sender, *reply)
        if sender not in self._outboxes or reply[0] == messages.READY:
            return
        if reply[0] == messages.LEFT:
            del self._outboxes[sender]
        elif reply[0] == messages.NOT_SPLIT:
            self.refuse(NotSplitError(str(reply[1]), str(reply[2]), reply[3] and int(reply[3])))
        elif reply[0] == messages.CUT_OFF:
            self._drop_unreachable(sender.host, list(self.hosts)[reply[1]])
        else:
            self._replies.append((self._ranks[sender], reply))

    def _name(self, member: Member) -> tuple[int, str]:
        if member.host is self._local:
            return member.slot, f"Worker {member.slot}"
        rank = self.members.index(member)
        return rank, f"Worker {rank} on {member.host.name}"

    def _remove_worker(self, loss: WorkerDeath) -> None:
        member, is_local = loss.member, loss.member.host is self._local
        if self._is_disbanded and loss.cause == processes.WAS_STUCK:
            logger.info("A worker %s. Replacing it.", loss.cause)  # The peer's loss has counted.
        elif is_local or member in self.members:
            rank, name = self._name(member)
            # The first group cannot form without all its members, and would fail alike again.
            failures = FailureBudget(0) if self._local.is_starting else self.failures
            failures.add(rank, f"{name} (pid {loss.pid}) {loss.cause}", loss.position, loss.advice)
            if member not in self._outboxes:  # It leaves no rounds to be counted first.
                failures.settle()
        self._outboxes.pop(member, None)
        if is_local:
            self._local.replace(member.slot)

    def _drop_unreachable(self, *hosts: Any) -> None:
        """Of two hosts that cannot reach each other, the later to come must go."""
        assert self._gateway is not None
        other, later = sorted(hosts, key=list(self.hosts).index)
        if self._is_disbanded or len(self._outboxes) < self.size:
            return
        cause = f"and {other.name or 'the driver'} cannot reach each other"
        if not self._is_connecting:
            return self._remove_host(self._gateway.drop(later, cause))
        refusal = f"{later.name} {cause}. Hosts connect directly, on any free port: open those."
        logger.warning("A host was refused: %s", refusal)
        self._remove_host(self._gateway.drop(later, None, refusal))

    def _remove_host(self, loss: HostLost) -> None:
        host, cause = loss
        members = self.hosts.get(host, [])
        for member in members:
            self._outboxes.pop(member, None)
        if members and cause is not None:
            self.failures.add(self.members.index(members[0]), f"Host {host.name} {cause}")
            if self._is_disbanded:
                self.failures.settle()
        else:
            logger.info("Host %s %s", host.name, cause or "has left")
