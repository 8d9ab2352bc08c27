"""The collective between a cluster's ranks: shared memory on one machine, and TCP between them.

The messages are those of TCP alone, and so are the bits of every result.
"""

import contextlib
import itertools
import os
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paralleltrain.serialization import wire
from paralleltrain.system.shared_memory import Block, SharedFile, map_block
from paralleltrain.transport.addresses import Address, machine_id
from paralleltrain.transport.shm import SharedMemoryCollective, mailbox_bytes
from paralleltrain.transport.tcp import TcpCollective

# What one rank can have under way to all its neighbours.
_OUTBOX_BYTES = 1 << 23
_LEAST_PIECE_BYTES = 1 << 14


class MachinesCollective(TcpCollective):
    """Ranks that cannot open each other's memory, as in separate containers, stay with TCP."""

    def __init__(
        self, secret: bytes, interface: str, on_wait: Callable[[], None], spin_seconds: float
    ) -> None:
        self._spin_seconds = spin_seconds
        self._descriptors = contextlib.ExitStack()
        self._shared: _Neighbours | None = None
        #: The ranks that share memory, for each machine, and for this one.
        self._machines: list[list[int]] = []
        self._near: list[int] = []
        self._unsent: dict[int, deque[Sequence[Any]]] = defaultdict(deque)
        self._unread: dict[int, deque[list[memoryview]]] = defaultdict(deque)
        super().__init__(secret, interface, on_wait)

    def connect(self, rank: int, addresses: Sequence[Address]) -> None:
        super().connect(rank, addresses)
        ids = self.all_gather(machine_id().encode())
        near = [peer for peer, each in enumerate(ids) if each == ids[rank]]
        offer = self._create(len(near)) if rank == near[0] and len(near) > 1 else None
        offer = wire.decode(self.all_gather(wire.encode(offer))[near[0]])
        shared = offer and self._open(offer, near.index(rank), len(near))
        opened = self.all_gather(b"open" if shared else b"")
        failed = {each for each, is_open in zip(ids, opened, strict=True) if not is_open}
        machines: dict[Any, list[int]] = {}
        for peer, each in enumerate(ids):
            machines.setdefault(peer if each in failed else each, []).append(peer)
        self._machines = list(machines.values())
        self.uses_network = len(self._machines) > 1
        if ids[rank] not in failed:
            self._shared, self._near = shared, near

    def all_gather(self, payload: bytes) -> list[bytes]:
        """Only each machine's first rank uses the network."""
        if len(self._machines) in (0, self.size):
            return super().all_gather(payload)
        shared = self._shared
        own = shared.all_gather(payload) if shared else [payload]
        self.bytes_sent += len(payload) * (len(own) - 1)
        if len(self._machines) == 1:
            return own
        news = b""
        if not shared or shared.rank == 0:
            others = [first for first, *_ in self._machines if first != self.rank]
            message = wire.encode(own)
            for peer in others:
                self._send(peer, [message])
            news = wire.encode([bytes(self._receive(peer)[0]) for peer in others])
        theirs = map(wire.decode, wire.decode(shared.all_gather(news)[0] if shared else news))
        gathered: dict[int, bytes] = {}
        for ranks in self._machines:
            gathered.update(zip(ranks, own if self.rank in ranks else next(theirs), strict=True))
        return [gathered[rank] for rank in range(self.size)]

    def close(self) -> None:
        self._shared = None
        self._descriptors.close()
        super().close()

    def _send(self, peer: int, frames: Sequence[Any]) -> None:
        if peer not in self._near:
            return super()._send(peer, frames)
        self._unsent[peer].append(frames)
        self.bytes_sent += sum(memoryview(each).nbytes for each in frames)

    def _receive(self, peer: int) -> list[memoryview]:
        # All ranks send to all their peers equally often before they receive from any.
        while self._shared is not None and any(self._unsent.values()):
            outgoing = [() if p == self.rank else self._unsent[p].popleft() for p in self._near]
            for sender, frames in zip(self._near, self._shared.swap(outgoing), strict=True):
                if sender != self.rank:
                    self._unread[sender].append(frames)
        return self._unread[peer].popleft() if peer in self._near else super()._receive(peer)

    def _create(self, size: int) -> list[Any] | None:
        """A file and pipes that have no names, and so end with their last process."""
        try:
            file = self._descriptors.enter_context(contextlib.closing(SharedFile()))
            file.allocate(_Neighbours.memory_bytes(size), is_sparse=True)
            fds = [file.fd]
            for _ in range(size):
                fds += list(map(self._own, os.pipe()))[:1]
        except OSError:
            return None
        return [os.getpid(), [[fd, _file_id(fd)] for fd in fds]]

    def _open(self, offer: list[Any], rank: int, size: int) -> "_Neighbours | None":
        fds = []
        try:
            for fd, file_id in offer[1]:
                # In another container, that number may belong to another process.
                if _file_id(path := f"/proc/{int(offer[0])}/fd/{int(fd)}") != file_id:
                    return None
                fds.append(self._own(os.open(path, os.O_RDWR)))
            memory = map_block(fds[0], Block(0, _Neighbours.memory_bytes(size)))
        except OSError:
            return None
        bells = [(fd, fd) for fd in fds[1:]]
        return _Neighbours(rank, memory, bells, self._on_wait, self._spin_seconds)

    def _own(self, fd: int) -> int:
        self._descriptors.callback(os.close, fd)
        return fd


def _file_id(file: int | str) -> str:
    status = os.stat(file)
    return f"{status.st_dev}:{status.st_ino}"


class _Neighbours(SharedMemoryCollective):
    """Behind the mailboxes lie two sets of boxes, with one for each sender and receiver."""

    def __init__(self, rank: int, memory: np.ndarray, *others: Any) -> None:
        super().__init__(rank, memory, *others)
        self._sets = list(memory[mailbox_bytes(self.size) :].reshape(2, self.size, self.size, -1))

    @staticmethod
    def memory_bytes(size: int) -> int:
        return mailbox_bytes(size) + 2 * size * size * max(
            _OUTBOX_BYTES // size, _LEAST_PIECE_BYTES
        )

    def swap(self, outgoing: Sequence[Sequence[Any]]) -> list[list[memoryview]]:
        """Send worker i the frames `outgoing[i]`, and return those that each has sent here."""
        frames = [[np.frombuffer(frame, np.uint8) for frame in each] for each in outgoing]
        messages = [
            each[0] if len(each) == 1 else np.concatenate([np.empty(0, np.uint8), *each])
            for each in frames
        ]
        self._fill(messages, 0)
        own = wire.encode([[len(frame) for frame in each] for each in frames])
        lengths = list(map(wire.decode, self.all_gather(own)))
        received = [np.empty(sum(each[self.rank]), np.uint8) for each in lengths]
        longest, piece = max(sum(to) for each in lengths for to in each), self._sets[0].shape[-1]
        for start in range(0, max(longest, 1), piece):
            if start:
                self._fill(messages, start)
                self._barrier()
            for box, message in zip(self._sets[0][:, self.rank], received, strict=True):
                part = message[start : start + piece]
                part[:] = box[: len(part)]
            self._sets.reverse()
        ends = (itertools.accumulate(each[self.rank], initial=0) for each in lengths)
        return [
            [message.data[start:stop] for start, stop in itertools.pairwise(each)]
            for message, each in zip(received, ends, strict=True)
        ]

    def _fill(self, messages: Sequence[np.ndarray], start: int) -> None:
        for box, message in zip(self._sets[0][self.rank], messages, strict=True):
            part = message[start : start + len(box)]
            box[: len(part)] = part
