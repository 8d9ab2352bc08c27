"""The workers: a process in each slot, their shared memory, and a watch on them."""

import contextlib
import itertools
import os
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import zmq

from paralleltrain.engine import messages, processes
from paralleltrain.engine.ambience import search_path
from paralleltrain.engine.board import Board, Mark, board_bytes
from paralleltrain.engine.casualties import Casualties, WorkerLostError
from paralleltrain.engine.parcel import Shelf
from paralleltrain.engine.placement import Placement
from paralleltrain.engine.resources import usable_cores
from paralleltrain.engine.slots import WATCH_SECONDS, Occupant
from paralleltrain.errors import DataError, DivergedError, ParallelTrainError, WorkerError
from paralleltrain.transport import wire
from paralleltrain.transport.memory import SharedFile
from paralleltrain.transport.shm import mailbox_bytes
from paralleltrain.transport.zeromq import open_socket, routing_id

_EXIT_SECONDS = 3.0
_SPIN_SECONDS = 0.002
_READABLE = int(zmq.POLLIN)


class Pool:
    """Starts its workers at once, without waiting. They end with it, or with this process.

    The `members` form the group that trains, and are addressed by their rank in it. When one is
    lost, `exchange` starts its replacement and raises WorkerLostError. `disband` and `form_group`
    then make a new group of the workers that are ready.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.members = list(range(placement.workers))
        self._occupants: dict[int, Occupant] = {}
        self._identities = itertools.count()
        self._outboxes: dict[int, list[Any]] = {slot: [] for slot in self.members}
        self._replies: list[tuple[int, list[Any]]] = []
        self._casualties = Casualties(0)
        self._preload: list[str] = []
        self._is_disbanded = False
        self._watched_at = time.monotonic()
        #: The position of the batch at which a worker raised an exception, if one did.
        self.failed_position: int | None = None
        self._resources = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, _release, self._resources, os.getpid())
        try:
            with self._naming_shortages(placement.workers):
                self._start()
        except BaseException:
            self._finalizer()
            raise

    def _start(self) -> None:
        placement, resources = self.placement, self._resources
        self.file = resources.enter_context(contextlib.closing(SharedFile()))
        self.shelf = Shelf(self.file)
        resources.callback(self.shelf.clear)
        self._board_block = self.file.allocate(board_bytes(placement.workers))
        self._mailboxes = self.file.allocate(mailbox_bytes(placement.workers))
        self.board = Board(self.file.fd, self._board_block, placement.workers)
        resources.callback(self.board.close)
        self._doorbells = [_pipe(resources) for _ in self.members if placement.shared_memory]
        self._wake_read, self._wake_write = _pipe(resources)
        os.set_blocking(self._wake_write, False)

        context = zmq.Context()
        resources.callback(context.destroy)
        self._socket = open_socket(context, zmq.ROUTER)
        resources.callback(self._socket.close)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._wake_read, zmq.POLLIN)
        folder = self._listen(resources)
        resources.callback(_dismiss, self._occupants)
        for slot in self.members:
            self._launch(slot, folder, contextlib.ExitStack(), is_replacement=False)

    def _listen(self, resources: contextlib.ExitStack) -> str:
        folder = _socket_folder(resources)
        resources.enter_context(self._socket.bind(messages.endpoint(folder)))
        return folder

    def _launch(
        self, slot: int, folder: str, resources: contextlib.ExitStack, is_replacement: bool
    ) -> None:
        placement, identity = self.placement, next(self._identities)
        has_own_cores = placement.workers * placement.threads <= usable_cores()
        with resources:
            lifeline, _ = _pipe(resources)
            launch = messages.Launch(
                slot=slot,
                slots=placement.workers,
                identity=identity,
                device=placement.devices[slot],
                arenas_on_device=placement.arenas_on_device,
                threads=placement.threads,
                search_path=search_path(),
                folder=folder,
                lifeline=lifeline,
                file=self.file.fd,
                board=self._board_block,
                mailboxes=self._mailboxes,
                doorbells=self._doorbells,
                spin_seconds=_SPIN_SECONDS if has_own_cores else 0.0,
                endpoints=[] if is_replacement else _endpoints(folder, self.members),
                preload=self._preload,
            )
            bells = [fd for doorbell in self._doorbells for fd in doorbell]
            process = processes.start_worker(launch, [lifeline, self.file.fd, *bells])
            if launch.device != "cpu":
                resources.callback(processes.remove_handle_counters, process)
            resources.callback(processes.kill_workers, [process])
            seat, held = self.board.seats[slot], resources.pop_all()
        self._occupants[slot] = Occupant(slot, identity, process, seat, held, is_replacement)

    @staticmethod
    @contextlib.contextmanager
    def _naming_shortages(workers: int) -> Iterator[None]:
        try:
            yield
        except (OSError, zmq.ZMQError) as error:
            raise ParallelTrainError(
                f"Could not start {workers} worker(s): {error}. If a limit on open files or "
                "processes is the cause, raise it with ulimit, or use fewer workers."
            ) from error

    @property
    def is_open(self) -> bool:
        return self._finalizer.alive

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def pids(self) -> list[int]:
        """By slot, replacements included."""
        return [self._occupants[slot].process.pid for slot in sorted(self._occupants)]

    @property
    def committed(self) -> Mark:
        return self.board.committed(self.members)

    @property
    def has_newcomers(self) -> bool:
        """Whether a replacement is ready to join."""
        return self.size < len(self._occupants) and len(self._ready()) > self.size

    def has_lost_a_worker(self) -> bool:
        return any(processes.has_ended(each.process) for each in self._occupants.values())

    def expect(self, casualties: Casualties, preload: list[str]) -> None:
        """Where to count deaths, and what replacements import before they hold anyone up."""
        self._casualties, self._preload = casualties, preload

    def wait_until_ready(self) -> None:
        while not all(self._occupants[slot].ready for slot in self.members):
            self.exchange()

    def post(self, rank: int, command: Any) -> None:
        """Queue a command for the next `exchange`."""
        self._outboxes[self.members[rank]].append(command)

    def post_to_all(self, command: Any) -> None:
        for outbox in self._outboxes.values():
            outbox.append(command)

    def wake(self) -> None:
        """End the wait of `exchange`, from any thread."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_write, b"\0")

    def exchange(self) -> list[tuple[int, list[Any]]]:
        """Send what is queued, and return the replies that arrive within a moment, by rank.

        Raises if a worker has raised, died or stayed silent for too long.
        """
        self._flush()
        events = dict(self._poller.poll(int(WATCH_SECONDS * 1000)))
        if self._wake_read in events:
            os.read(self._wake_read, 4096)
        while int(self._socket.getsockopt(zmq.EVENTS)) & _READABLE:
            self._receive(int(self._socket.recv()), wire.decode(self._socket.recv()))
        self._watch()
        replies, self._replies = self._replies, []
        return replies

    def call_all(self, command: Any) -> list[Any]:
        """Each member's answer to a command that is answered by DONE."""
        self.post_to_all(command)
        answers: dict[int, Any] = {}
        while len(answers) < self.size:
            answers |= {rank: r[1] for rank, r in self.exchange() if r[0] == messages.DONE}
        return [answers[rank] for rank in sorted(answers)]

    def disband(self, on_wait: Callable[[], None] = lambda: None) -> list[tuple[int, list[Any]]]:
        """Have the living members drop their work, and return their last replies.

        Afterwards no process writes to the stage or the board.
        """
        replies, self._replies = self._replies, []
        if not self._is_disbanded:
            self._is_disbanded = True
            self.board.disband()
            self._outboxes = {slot: [messages.Leave()] for slot in self._outboxes}
            while self._outboxes:
                on_wait()
                replies += self.exchange()
        return replies

    def form_group(self, whole: bool) -> None:
        """After `disband`: make members of the ready workers, having waited for one or for all."""
        while len(self._ready()) < (self.placement.workers if whole else 1):
            self.exchange()
        for bell, _ in self._doorbells:
            processes.drain(bell)
        self.members = self._ready()
        self._outboxes = {slot: [] for slot in self.members}
        self._is_disbanded = False
        self.board.begin_group()
        with contextlib.ExitStack() as resources:
            folder = _socket_folder(resources)
            self.call_all(messages.Join(self.members, folder, _endpoints(folder, self.members)))

    def kill(self) -> None:
        """End the workers now. Their shared memory can be read until `close`."""
        processes.kill_workers(each.process for each in self._occupants.values())

    def close(self) -> None:
        """Let idle members exit by themselves, kill the rest, and free everything."""
        try:
            members = [self._occupants[slot] for slot in self._outboxes if self.is_open]
            if members and all(each.ready for each in members):
                self.post_to_all(messages.Exit())
                self._flush()
                deadline = time.monotonic() + _EXIT_SECONDS
                for each in members:
                    while not processes.has_ended(each.process) and time.monotonic() < deadline:
                        time.sleep(0.01)
        finally:
            self._finalizer()

    def _ready(self) -> list[int]:
        return sorted(slot for slot, each in self._occupants.items() if each.ready)

    def _flush(self) -> None:
        for slot, outbox in self._outboxes.items():
            if outbox and self._occupants[slot].ready:
                self._socket.send(routing_id(self._occupants[slot].identity), zmq.SNDMORE)
                # Copied, since copy=False makes pyzmq start a thread that it never ends.
                self._socket.send(cloudpickle.dumps(outbox))
                outbox.clear()

    def _receive(self, identity: int, reply: list[Any]) -> None:
        sender = next((o for o in self._occupants.values() if o.identity == identity), None)
        if sender is None:  # It has died since.
            return
        if reply[0] == messages.FAILED:
            raise self._failure(sender.slot, *reply[1:])
        if reply[0] == messages.READY:
            sender.ready = True
        elif reply[0] == messages.LEFT:
            del self._outboxes[sender.slot]
        else:
            self._replies.append((self.members.index(sender.slot), reply))

    def _failure(
        self, slot: int, summary: str, traceback: str, cause: str, position: int | None
    ) -> Exception:
        self.failed_position = position
        where = "" if position is None else f" at batch {position}"
        if cause == messages.BAD_DATA:
            return DataError(f"{summary} (Worker {slot}{where}.)")
        kind = DivergedError if cause == messages.DIVERGED else WorkerError
        return kind(f"Worker {slot} failed{where}: {summary}", slot, traceback)

    def _watch(self) -> None:
        now = time.monotonic()
        if now - self._watched_at < WATCH_SECONDS:
            return
        # Time for which this process was itself suspended or busy is not held against a worker.
        elapsed, self._watched_at = min(now - self._watched_at, 1.0), now
        members = len(self._outboxes)
        for occupant in list(self._occupants.values()):
            if fate := occupant.fate(elapsed, self.placement.timeout_seconds):
                self._replace(occupant, *fate)
        if len(self._outboxes) < members and not self._is_disbanded:
            raise WorkerLostError

    def _replace(self, occupant: Occupant, fate: str, advice: str) -> None:
        slot, starting = occupant.slot, [o for o in self._occupants.values() if not o.ready]
        # The first group cannot form without all its members, and would fail alike again.
        is_founding = any(not each.is_replacement for each in starting)
        casualties = Casualties(0) if is_founding else self._casualties
        casualties.add(slot, occupant.process.pid, fate, occupant.seat.position, advice)
        occupant.resources.close()
        self.board.vacate(slot)
        self._outboxes.pop(slot, None)
        with self._naming_shortages(1), contextlib.ExitStack() as resources:
            self._launch(slot, self._listen(resources), resources, is_replacement=True)


def _pipe(resources: contextlib.ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        resources.callback(os.close, end)
    return ends


def _socket_folder(resources: contextlib.ExitStack) -> str:
    folder = processes.make_socket_folder()
    resources.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _endpoints(folder: str, members: list[int]) -> list[str]:
    return [messages.endpoint(folder, slot) for slot in members]


def _dismiss(occupants: dict[int, Occupant]) -> None:
    processes.kill_workers(each.process for each in occupants.values())
    for each in occupants.values():
        each.resources.close()


def _release(resources: contextlib.ExitStack, owner: int) -> None:
    # A fork of the caller has a copy of the pool, but the workers are not its own.
    if os.getpid() == owner:
        resources.close()
