"""One generation of workers: a process in each slot, their shared memory, and a watch on them."""

import contextlib
import os
import shutil
import subprocess
import time
import weakref
from dataclasses import dataclass
from typing import Any

import cloudpickle
import zmq

from paralleltrain.engine import messages, processes
from paralleltrain.engine.ambience import search_path
from paralleltrain.engine.board import Board, board_bytes
from paralleltrain.engine.parcel import Shelf
from paralleltrain.engine.resources import usable_cores
from paralleltrain.errors import DataError, DivergedError, ParallelTrainError, WorkerError
from paralleltrain.transport import wire
from paralleltrain.transport.memory import SharedFile
from paralleltrain.transport.shm import mailbox_bytes
from paralleltrain.transport.zeromq import open_socket, routing_id

_START_SECONDS = 300.0
_EXIT_SECONDS = 3.0
_WATCH_SECONDS = 0.1
_SPIN_SECONDS = 0.002
_READABLE = int(zmq.POLLIN)


@dataclass(frozen=True)
class Placement:
    """Where workers run: slot i is on `devices[i]`."""

    devices: tuple[str, ...]
    threads: int
    shared_memory: bool
    timeout_seconds: float

    @property
    def workers(self) -> int:
        return len(self.devices)

    @property
    def arenas_on_device(self) -> bool:
        # Replicas on the CPU and on a GPU meet on the host, as the two may round differently.
        return "cpu" not in self.devices


@dataclass
class _Slot:
    """A logical worker, and the process that fills it."""

    process: subprocess.Popen[bytes]
    ready: bool = False
    beats: int = 0
    silent_seconds: float = 0.0


class Pool:
    """Starts its workers at once, without waiting. They end with it, or with this process."""

    def __init__(self, placement: Placement, generation: int) -> None:
        self.placement = placement
        self.generation = generation
        self._slots: list[_Slot] = []
        self._outboxes: list[list[Any]] = [[] for _ in placement.devices]
        self._watched_at = time.monotonic()
        #: The position of the batch at which a worker raised an exception, if one did.
        self.failed_position: int | None = None
        self._resources = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, _release, self._resources, os.getpid())
        try:
            self._start()
        except BaseException as error:
            self._finalizer()
            if isinstance(error, OSError | zmq.ZMQError):
                raise ParallelTrainError(
                    f"Could not start {placement.workers} worker(s): {error}. If a limit on open "
                    "files or processes is the cause, raise it with ulimit, or use fewer workers."
                ) from error
            raise

    def _start(self) -> None:
        placement, resources = self.placement, self._resources
        self.file = resources.enter_context(contextlib.closing(SharedFile()))
        self.shelf = Shelf(self.file)
        resources.callback(self.shelf.clear)
        board = self.file.allocate(board_bytes(placement.workers))
        mailboxes = self.file.allocate(mailbox_bytes(placement.workers))
        self.board = Board(self.file.fd, board, placement.workers)
        resources.callback(self.board.close)
        doorbells = [self._pipe() for _ in placement.devices if placement.shared_memory]
        self._wake_read, self._wake_write = self._pipe()
        os.set_blocking(self._wake_write, False)

        context = zmq.Context()
        resources.callback(context.destroy)
        self._socket = open_socket(context, zmq.ROUTER)
        resources.callback(self._socket.close)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._wake_read, zmq.POLLIN)
        folder = processes.make_socket_folder()
        resources.callback(shutil.rmtree, folder, ignore_errors=True)
        self._socket.bind(messages.endpoint(folder))

        has_own_cores = placement.workers * placement.threads <= usable_cores()
        for slot, device in enumerate(placement.devices):
            lifeline, _ = self._pipe()
            launch = messages.Launch(
                slot=slot,
                workers=placement.workers,
                device=device,
                arenas_on_device=placement.arenas_on_device,
                threads=placement.threads,
                search_path=search_path(),
                folder=folder,
                lifeline=lifeline,
                file=self.file.fd,
                board=board,
                mailboxes=mailboxes,
                doorbells=doorbells,
                spin_seconds=_SPIN_SECONDS if has_own_cores else 0.0,
                endpoints=[messages.endpoint(folder, each) for each in range(placement.workers)],
            )
            bells = [fd for doorbell in doorbells for fd in doorbell]
            process = processes.start_worker(launch, [lifeline, self.file.fd, *bells])
            if device != "cpu":
                resources.callback(processes.remove_handle_counters, process)
            resources.callback(processes.kill_workers, [process])
            self._slots.append(_Slot(process))

    def _pipe(self) -> tuple[int, int]:
        ends = os.pipe()
        for end in ends:
            self._resources.callback(os.close, end)
        return ends

    @property
    def is_open(self) -> bool:
        return self._finalizer.alive

    @property
    def pids(self) -> list[int]:
        return [slot.process.pid for slot in self._slots]

    def has_lost_a_worker(self) -> bool:
        return any(processes.has_ended(slot.process) for slot in self._slots)

    def wait_until_ready(self) -> None:
        while not all(slot.ready for slot in self._slots):
            self.exchange()

    def post(self, slot: int, command: Any) -> None:
        """Queue a command for the next `exchange`."""
        self._outboxes[slot].append(command)

    def post_to_all(self, command: Any) -> None:
        for outbox in self._outboxes:
            outbox.append(command)

    def wake(self) -> None:
        """End the wait of `exchange`, from any thread."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_write, b"\0")

    def exchange(self) -> list[tuple[int, list[Any]]]:
        """Send what is queued, and return the replies that arrive within a moment, by slot.

        Raises if a worker has raised, died or stayed silent for too long.
        """
        self._flush()
        events = dict(self._poller.poll(int(_WATCH_SECONDS * 1000)))
        if self._wake_read in events:
            os.read(self._wake_read, 4096)
        replies = []
        while int(self._socket.getsockopt(zmq.EVENTS)) & _READABLE:
            slot, reply = int(self._socket.recv()), wire.decode(self._socket.recv())
            if reply[0] == messages.FAILED:
                raise self._failure(slot, *reply[1:])
            if reply[0] == messages.READY:
                self._slots[slot].ready = True
            else:
                replies.append((slot, reply))
        self._watch()
        return replies

    def call_all(self, command: Any) -> list[Any]:
        """Each worker's answer to a command that is answered by DONE."""
        self.post_to_all(command)
        answers: dict[int, Any] = {}
        while len(answers) < self.placement.workers:
            answers |= {slot: r[1] for slot, r in self.exchange() if r[0] == messages.DONE}
        return [answers[slot] for slot in sorted(answers)]

    def kill(self) -> None:
        """End the workers now. Their shared memory can be read until `close`."""
        processes.kill_workers(slot.process for slot in self._slots)

    def close(self) -> None:
        """Let idle workers exit by themselves, kill the rest, and free everything."""
        try:
            if self.is_open and all(slot.ready for slot in self._slots):
                self.post_to_all(messages.Exit())
                self._flush()
                deadline = time.monotonic() + _EXIT_SECONDS
                for slot in self._slots:
                    while not processes.has_ended(slot.process) and time.monotonic() < deadline:
                        time.sleep(0.01)
        finally:
            self._finalizer()

    def _flush(self) -> None:
        for slot, outbox in enumerate(self._outboxes):
            if outbox and self._slots[slot].ready:
                self._socket.send(routing_id(slot), zmq.SNDMORE)
                # Copied, since copy=False makes pyzmq start a thread that it never ends.
                self._socket.send(cloudpickle.dumps(outbox))
                outbox.clear()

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
        if now - self._watched_at < _WATCH_SECONDS:
            return
        # Time for which this process was itself suspended or busy is not held against a worker.
        elapsed, self._watched_at = min(now - self._watched_at, 1.0), now
        for number, slot in enumerate(self._slots):
            name = f"Worker {number} (pid {slot.process.pid})"
            if processes.has_ended(slot.process):
                cause = processes.cause_of_death(slot.process.returncode)
                moment = "" if slot.ready else " while starting; see its output on standard error"
                raise WorkerError(f"{name} {cause}{moment}.", number)
            limit = self.placement.timeout_seconds
            if not slot.ready or self.board.is_loading(number):
                limit = max(limit, _START_SECONDS)
            beats = self.board.beats(number) if slot.ready else 0
            slot.silent_seconds = slot.silent_seconds + elapsed if beats == slot.beats else 0.0
            slot.beats = beats
            # An idle worker beats only every so often, which a tiny timeout must allow for.
            if slot.silent_seconds > limit + 2 * _WATCH_SECONDS:
                raise WorkerError(
                    f"{name} timed out: it was silent for more than {limit:g} s. "
                    "If one step can take that long, raise timeout(seconds).",
                    number,
                )


def _release(resources: contextlib.ExitStack, owner: int) -> None:
    # A fork of the caller has a copy of the pool, but the workers are not its own.
    if os.getpid() == owner:
        resources.close()
