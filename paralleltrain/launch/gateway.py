"""The driver's side of remote hosts: the socket that admits them, and a proxy for each."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import zmq

from paralleltrain.config.placement import Listening, Placement
from paralleltrain.errors import ParallelTrainError
from paralleltrain.launch import sources
from paralleltrain.launch.host import READY, Member, Reply, WorkerDeath
from paralleltrain.protocol import host_messages
from paralleltrain.protocol.runtime_env import search_path
from paralleltrain.serialization import wire
from paralleltrain.system.shared_memory import Block, SharedFile
from paralleltrain.transport import curve, messaging
from paralleltrain.transport.messaging import interruption

logger = logging.getLogger("paralleltrain")

_PING_SECONDS = 0.25
_LONGEST_SILENCE_SECONDS = 10.0
_SHORTEST_SILENCE_SECONDS = 2.0
_GOODBYE_SECONDS = 3.0
# A DataLoader's processes hold the port of a driver that was killed, for up to 5 s.
_PORT_SECONDS = 6.0
_MOST_PIECES_AT_ONCE = 256
_CALL_FAILED = "its call has raised, and it will want new workers for the next"


class HostLost(NamedTuple):
    host: "RemoteHost"
    #: None if it left of its own accord.
    cause: str | None


class RemoteHost:
    """Offers what a pool needs of a LocalHost. Its agent keeps a mirror of the shared file."""

    def __init__(
        self, socket: zmq.Socket, identity: bytes, file: SharedFile, hello: Sequence[Any]
    ) -> None:
        name, interface, driver_address, workers, has_cpu_workers = hello
        self.name = f"{ascii(name)[1:-1][:100]} ({ascii(interface)[1:-1][:50]})"
        self.interface, self.driver_address = str(interface), str(driver_address)
        self.workers, self.has_cpu_workers = int(workers), bool(has_cpu_workers)
        self.identity, self.inbox = identity, messaging.Inbox()
        self.outbox = messaging.Outbox(socket, identity)
        self.silent_seconds = 0.0
        self.is_gone = False
        self._file = file
        self._mirrored: dict[Block, int] = {}
        self._ready: dict[int, Member] = {}
        self._has_started = self._is_stopping = False
        self._awaited: deque[Callable[[Any], object]] = deque()

    @property
    def ready(self) -> list[Member]:
        """None until it has every worker and all that was sent, so that it joins in one go."""
        self._has_started |= len(self._ready) >= self.workers and not self.outbox
        return [self._ready[slot] for slot in sorted(self._ready) if self._has_started]

    @property
    def has_open_requests(self) -> bool:
        return bool(self._awaited) and not self.is_gone

    def tell(self, kind: str, *fields: Any) -> None:
        self.outbox.add([messaging.pack(kind, *fields)])

    def ask(self, on_answer: Callable[[Any], object], kind: str, *fields: Any) -> None:
        self._awaited.append(on_answer)
        self.tell(kind, *fields)

    def send(self, member: Member, commands: bytes) -> bool:
        self.tell(host_messages.COMMANDS, member.slot, member.identity, commands)
        return True

    def send_to_group(self, commands: bytes) -> None:
        self.tell(host_messages.GROUP_COMMANDS, commands)

    def disband(self) -> None:
        self.tell(host_messages.DISBAND)

    def request_stop(self, requested: bool) -> None:
        if requested != self._is_stopping:
            self._is_stopping = requested
            self.tell(host_messages.STOP, requested)

    def begin_group(self, members: Sequence[Member]) -> None:
        self.tell(host_messages.BEGIN_GROUP, [member[1:] for member in members])

    def mirror(self, filled: Iterable[Block], blank: Iterable[Block]) -> None:
        """Have the host hold these blocks, and none that has since been freed or rewritten."""
        versions = self._file.versions
        for block in [each for each, held in self._mirrored.items() if versions.get(each) != held]:
            del self._mirrored[block]
            self.tell(host_messages.RELEASE, *block)
        for blocks, has_content in ((filled, True), (blank, False)):
            for block in (each for each in blocks if each not in self._mirrored):
                self._mirrored[block] = versions[block]
                self.tell(host_messages.RESERVE, *block)
                if has_content:
                    self.outbox.add(host_messages.writes(self._file.fd, *block))

    def receive(self, kind: str, *fields: Any) -> Reply | WorkerDeath | None:
        if kind == host_messages.ANSWER:
            self._awaited.popleft()(*fields)
        if kind == host_messages.NOTICE:
            logger.warning("Host %s says: %s", self.name, ascii(fields[0])[1:-1][:1000])
        if kind in (host_messages.ANSWER, host_messages.ALIVE, host_messages.NOTICE):
            return None
        member = Member(self, int(fields[0]), int(fields[1]))
        if kind == host_messages.LOST:
            self._ready.pop(member.slot, None)
            pid, cause, advice, position = fields[2:]
            return WorkerDeath(
                member, int(pid), str(cause), str(advice), position and int(position)
            )
        if kind != host_messages.REPLY or not isinstance(fields[2], bytes):
            raise ValueError("a message is of no known kind")
        if fields[2] == READY:
            self._ready[member.slot] = member
        return Reply(member, fields[2])


class Gateway:
    """Hosts are admitted, and watched, only while `events` is being called."""

    def __init__(
        self,
        listening: Listening,
        placement: Placement,
        file: SharedFile,
        resources: contextlib.ExitStack,
    ) -> None:
        self._placement, self._file = placement, file
        self._hosts: dict[bytes, RemoteHost] = {}
        self._clock = messaging.SilenceClock(_PING_SECONDS)
        #: What a host's workers import, and the blocks that it is sent, before they may join.
        self.preload: Sequence[str] = ()
        self.initial_blocks: Callable[[], list[Block]] = list
        #: Hosts that are not told goodbye try to come back.
        self.says_goodbye = True
        self.expects_restart = False
        context = zmq.Context()
        resources.callback(messaging.destroy, context)
        try:
            self.address = listening.address.resolved()
            self._socket, self._authenticator = curve.server(
                context, listening.secret, self.address, wait_seconds=_PORT_SECONDS
            )
        except (OSError, zmq.ZMQError) as error:
            raise ParallelTrainError(
                f"Could not listen on {listening.address}: {error}. Name an address of this "
                "machine, or 0.0.0.0 for all of them, and a port that is free."
            ) from error
        self.sockets = [self._socket, self._authenticator.socket]
        resources.callback(self._close)

    @property
    def hosts(self) -> list[RemoteHost]:
        """In the order in which they came."""
        return list(self._hosts.values())

    def flush(self) -> bool:
        """Send what can go now, and return whether more is waiting."""
        for host in self.hosts:
            try:
                host.outbox.flush()
            except zmq.ZMQError:
                host.silent_seconds = float("inf")
        return any(host.outbox for host in self.hosts)

    def events(self) -> Iterator[Reply | WorkerDeath | HostLost]:
        self._authenticator.answer()
        for _ in range(_MOST_PIECES_AT_ONCE):
            if not self._socket.poll(0):
                break
            identity, piece, *_ = self._socket.recv_multipart()
            if event := self._receive(identity, piece):
                yield event
        if not (elapsed := self._clock.tick()):
            return
        timeout = self._placement.timeout_seconds
        limit = max(min(timeout, _LONGEST_SILENCE_SECONDS), _SHORTEST_SILENCE_SECONDS)
        for host in self.hosts:
            host.silent_seconds += elapsed
            if host.silent_seconds == float("inf"):
                yield self.drop(host, "closed its connection")
            elif host.silent_seconds > limit:
                yield self.drop(host, f"was silent for more than {limit:g} s")
            elif not host.outbox:
                host.tell(host_messages.PING)

    def drop(self, host: RemoteHost, cause: str | None, refusal: str | None = None) -> HostLost:
        """It may come back as a new host, unless it is given a `refusal`."""
        if self._hosts.pop(host.identity, None):
            host.is_gone = True
            kind = host_messages.REFUSED if refusal else host_messages.START_AGAIN
            reason = f"it has found that this host {cause}" if cause else _CALL_FAILED
            self._interrupt(host.identity, kind, refusal or reason)
        return HostLost(host, cause)

    def _receive(self, identity: bytes, piece: bytes) -> Reply | WorkerDeath | HostLost | None:
        host = self._hosts.get(identity)
        try:
            message = (host.inbox if host else messaging.Inbox()).add(piece)
            kind, *fields = [host_messages.ALIVE] if message is None else wire.decode(message)
            if host is None:
                self._greet(identity, kind, fields)
                return None
            host.silent_seconds = 0.0
            if kind == host_messages.LEAVING:
                return self.drop(host, None)
            return host.receive(kind, *fields)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            return self.drop(host, f"sent garbage ({error})") if host else None

    def _greet(self, identity: bytes, kind: Any, fields: Sequence[Any]) -> None:
        if kind != host_messages.HELLO:
            return self._interrupt(identity, host_messages.START_AGAIN, "it has given this host up")
        if found := host_messages.mismatches(fields[0]):
            reason = f"{'; '.join(found)}. Install the same on both."
            logger.warning("A host was refused: %s", reason)
            return self._interrupt(identity, host_messages.REFUSED, reason)
        host = self._hosts[identity] = RemoteHost(self._socket, identity, self._file, fields[1:])
        placement, modules = self._placement, (self.preload, search_path(), sources.own_digests())
        host.tell(host_messages.WELCOME, placement.transport, placement.timeout_seconds, *modules)
        host.mirror(self.initial_blocks(), ())
        logger.info("Host %s is starting %d worker(s)", host.name, host.workers)

    def _interrupt(self, identity: bytes, kind: str, *fields: Any) -> None:
        """A final message, which may be lost. Any other message that is half sent is cut off."""
        with contextlib.suppress(zmq.ZMQError):
            self._socket.send_multipart([identity, interruption(kind, *fields)], zmq.DONTWAIT)

    def _close(self) -> None:
        unanswered = set(self._hosts if self.says_goodbye else ())
        for identity in unanswered:
            self._interrupt(identity, host_messages.GOODBYE, self.expects_restart)
        # Closing at once would make the other side drop what it has not read yet.
        deadline = time.monotonic() + _GOODBYE_SECONDS
        leaving = interruption(host_messages.LEAVING)
        while unanswered and time.monotonic() < deadline:
            if self._socket.poll(50):
                identity, piece, *_ = self._socket.recv_multipart()
                unanswered -= {identity} if piece == leaving else set()
        self._socket.close()
        self._authenticator.socket.close()
