"""A remote host's agent: it runs that host's workers, and relays for them."""

import contextlib
import dataclasses
import logging
import platform
import threading
import time
from collections.abc import Callable
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from paralleltrain.config.placement import Placement
from paralleltrain.errors import ParallelTrainError
from paralleltrain.launch import sources
from paralleltrain.launch.host import READY, LocalHost, Member, WorkerDeath
from paralleltrain.launch.processes import start_server
from paralleltrain.protocol import host_messages
from paralleltrain.protocol.runtime_env import search_path
from paralleltrain.serialization import wire
from paralleltrain.system.shared_memory import Block, SharedFile
from paralleltrain.transport import curve, messaging
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.messaging import BUSY_WAIT_MS, WAIT_MS

logger = logging.getLogger("paralleltrain")

_LEAVE_SECONDS = 1.0
_RETRY_SECONDS, _LEAST_TRY_SECONDS, _ALIVE_SECONDS = 0.5, 4.0, 0.2
# ZeroMQ ends a handshake after 30 s, which is how long an idle driver leaves one waiting.
_LONG_HANDSHAKE_SECONDS = 20.0
_IDLE = "it does not answer, and admits hosts only during fit, evaluate and predict"
_MOST_PIECES_AT_ONCE, _MOST_FAILED_STARTS = 64, 3
_REJECTIONS = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class _Disconnected(Exception):
    """Says why."""


class _RunEnded(_Disconnected):
    """The driver has said goodbye, but a new run may follow."""


class Agent:
    """Each connection gets new workers, as the driver has given the old ones up.

    Args:
        wait_seconds: For how long to try to be admitted, at first and after a lost connection.
        waits_for_restart: Whether to take the goodbye of an interrupted run for a lost connection.
            Not where a launcher starts every process of the job again.
        on_announcement: Gets what the driver announces, on the thread of `run`.
    """

    def __init__(
        self,
        address: Address,
        secret: bytes,
        placement: Placement,
        *,
        wait_seconds: float,
        waits_for_restart: bool = False,
        on_announcement: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        self.address, self.secret, self.placement = address, secret, placement
        self.waits_for_restart, self.on_announcement = waits_for_restart, on_announcement
        self._wait_seconds = wait_seconds
        self._leaving = threading.Event()

    def leave(self) -> None:
        """Make `run` return. The driver goes on without this host, and counts no failure."""
        self._leaving.set()

    def run(self) -> None:
        """Serve until the driver says goodbye for good."""
        deadline, told = time.monotonic() + self._wait_seconds, ""
        while not self._leaving.is_set():
            session = None
            try:
                with contextlib.ExitStack() as resources:
                    session = _Session(self, resources)
                    return session.serve(self._leaving, deadline)
            except _Disconnected as error:
                reason, is_lost = str(error), not isinstance(error, _RunEnded)
            if session is not None and session.was_admitted:
                if is_lost:
                    logger.warning("Lost the driver at %s: %s.", self.address, reason)
                else:
                    logger.warning("The run at %s has ended. Waiting for the next.", self.address)
                deadline = time.monotonic() + self._wait_seconds
            if time.monotonic() >= deadline:
                raise ParallelTrainError(
                    f"No driver at {self.address} admitted this host within "
                    f"{self._wait_seconds:g} s: {reason}."
                )
            if reason != told and not (session and session.was_admitted):
                logger.info("Waiting for the driver at %s: %s.", self.address, told := reason)
            self._leaving.wait(_RETRY_SECONDS)


class _Session:
    """One connection. The workers end with it."""

    def __init__(self, agent: Agent, resources: contextlib.ExitStack) -> None:
        self._agent, self._resources = agent, resources
        try:
            address = agent.address.resolved()
            interface = address.own_interface()
        except OSError as error:
            raise _Disconnected(f"its address cannot be reached ({error})") from None
        context = zmq.Context()
        resources.callback(messaging.destroy, context)
        socket = self._socket = curve.client(context, agent.secret, address)
        self._monitor = socket.get_monitor_socket(messaging.ENDINGS | _REJECTIONS)
        self._monitor.linger = 0
        socket.connect(address.endpoint)
        self._poller = messaging.poller_for(socket, self._monitor)
        self._inbox, self._outbox = messaging.Inbox(), messaging.Outbox(socket)
        self._host: LocalHost | None = None
        self._servers = resources.enter_context(contextlib.ExitStack())
        #: Since a worker last got ready.
        self._failed_starts = 0
        self._began = self._said_alive_at = time.monotonic()
        names = platform.node(), interface, address.host
        workers = agent.placement.workers, "cpu" in agent.placement.devices
        self._tell(host_messages.HELLO, host_messages.versions(), *names, *workers)

    @property
    def was_admitted(self) -> bool:
        return self._host is not None

    def serve(self, leaving: threading.Event, deadline: float) -> None:
        while not leaving.is_set():
            self._outbox.flush()
            self._poller.poll(BUSY_WAIT_MS if self._outbox and self._host else WAIT_MS)
            if self._read_from_driver():
                logger.info("The driver has closed.")
                break
            if self._host is not None:
                self._relay_from_workers(self._host)
            elif time.monotonic() > max(deadline, self._began + _LEAST_TRY_SECONDS):
                raise _Disconnected(_IDLE)
        if self._host is not None:
            self._say_leaving()

    def _say_leaving(self) -> None:
        """Wait for any answer, as closing at once could make the driver miss this."""
        with contextlib.suppress(zmq.Again):
            self._socket.send(messaging.interruption(host_messages.LEAVING), zmq.DONTWAIT)
        deadline, answer = time.monotonic() + _LEAVE_SECONDS, host_messages.START_AGAIN.encode()
        while time.monotonic() < deadline and not self._monitor.poll(0):
            if self._socket.poll(10) and answer in self._socket.recv()[:20]:
                return

    def _read_from_driver(self) -> bool:
        """Whether it has said goodbye."""
        # Looked at first, so that the messages from before the end are read before it counts.
        has_ended = self._monitor.poll(0)
        for _ in range(_MOST_PIECES_AT_ONCE):
            if not self._socket.poll(0):
                if has_ended:
                    raise _Disconnected(self._cause(recv_monitor_message(self._monitor)["event"]))
                break
            if time.monotonic() - self._said_alive_at > _ALIVE_SECONDS and self._host:
                self._said_alive_at = time.monotonic()
                self._tell(host_messages.ALIVE)
            if (message := self._inbox.add(self._socket.recv())) is not None:
                kind, *fields = wire.decode(message)
                if kind == host_messages.GOODBYE:
                    if fields[0] and self._agent.waits_for_restart:
                        self._say_leaving()
                        raise _RunEnded("its run has ended")
                    return True
                self._handle(kind, *fields)
        return False

    def _cause(self, event: int) -> str:
        if not self._host and time.monotonic() - self._began > _LONG_HANDSHAKE_SECONDS:
            return _IDLE
        if event & _REJECTIONS:
            return "the handshake failed. Check that both have the same key file"
        return "the connection has dropped" if self._host else "nothing is listening there"

    def _handle(self, kind: str, *fields: Any) -> None:
        if kind == host_messages.REFUSED:
            raise ParallelTrainError(f"The driver refused this host: {fields[0]}")
        if kind == host_messages.START_AGAIN:
            raise _Disconnected(fields[0])
        if kind == host_messages.WELCOME:
            return self._start_workers(*fields)
        host, mirror = self._host, self._mirror
        assert host is not None
        if kind == host_messages.COMMANDS:
            host.send(Member(host, *fields[:2]), fields[2])
        elif kind == host_messages.GROUP_COMMANDS:
            host.channel.send_to_group(fields[0])
        elif kind == host_messages.DISBAND:
            host.disband()
        elif kind == host_messages.STOP:
            host.control_block.request_stop(fields[0])
        elif kind == host_messages.BEGIN_GROUP:
            host.begin_group([Member(host, *each) for each in fields[0]])
        elif kind == host_messages.RESERVE:
            mirror.claim(Block(*fields))
        elif kind == host_messages.RELEASE:
            mirror.release(Block(*fields))
        elif kind == host_messages.WRITE:
            mirror.write(fields[0], memoryview(fields[1]))
        elif kind == host_messages.READ:
            self._outbox.add(host_messages.answer_to_read(mirror.fd, *fields))
        elif kind == host_messages.COMMITTED:
            self._tell(host_messages.ANSWER, list(host.control_block.committed(fields[0])))
        elif kind == host_messages.SERVERS:
            self._tell(host_messages.ANSWER, self._start_servers(*fields))
        elif kind == host_messages.ANNOUNCE:
            self._agent.on_announcement(fields[0])
            self._tell(host_messages.ANSWER, None)

    def _start_servers(self, count: int, interface: str, secret: bytes) -> list[int]:
        self._servers.close()
        addresses = [start_server(interface, secret, self._servers)[0] for _ in range(count)]
        logger.info("Starting %d parameter server(s).", count)
        return [each.port for each in addresses if isinstance(each, Address)]

    def _check_modules(self, needed: list[str], path: list[str], digests: dict[str, str]) -> None:
        path = [*search_path(), *path]
        if missing := sources.missing(needed, path):
            problem = (
                f"This host lacks {', '.join(missing)}, which the model or its functions import. "
                "Install that here, or run the worker command in the folder that holds it."
            )
        elif differing := sources.differing({n: digests[n] for n in needed if n in digests}, path):
            problem = (
                f"This host's copy of {', '.join(differing)} differs from the driver's. Copy the "
                "files again, and restart the command."
            )
        else:
            return
        self._tell(host_messages.NOTICE, problem)
        self._outbox.flush()
        self._say_leaving()
        raise ParallelTrainError(problem)

    def _start_workers(
        self, transport: str, timeout: float, preload: list[str], *rest: Any
    ) -> None:
        self._check_modules(preload, *rest)
        own = self._agent.placement
        placement = dataclasses.replace(own, transport=transport, timeout_seconds=timeout)
        self._mirror = self._resources.enter_context(contextlib.closing(SharedFile()))
        self._host = LocalHost(placement, self._resources, self._mirror, preload)
        self._poller.register(self._host.socket, zmq.POLLIN)
        logger.info("Admitted by %s. Starting %d worker(s).", self._agent.address, own.workers)

    def _relay_from_workers(self, host: LocalHost) -> None:
        for event in host.events():
            if not isinstance(event, WorkerDeath):
                self._failed_starts *= event.data != READY
                self._tell(host_messages.REPLY, *event.sender[1:], event.data)
                continue
            message = f"The worker with pid {event.pid} {event.cause}.{event.advice}"
            self._failed_starts += not host.workers[event.member.slot].ready
            if self._failed_starts > _MOST_FAILED_STARTS * host.placement.workers:
                raise ParallelTrainError(message)
            logger.warning("%s Replacing it.", message)
            self._tell(host_messages.LOST, *event.member[1:], *event[1:])
            host.replace(event.member.slot)

    def _tell(self, kind: str, *fields: Any) -> None:
        self._outbox.add([messaging.pack(kind, *fields)])
