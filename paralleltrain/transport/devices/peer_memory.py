"""Workers on one machine read each other's device memory. It needs no port, nor a GPU for each.

Each worker has two slots that its peers have mapped, and uses them in turn. It copies a block to a
slot and records the slot's event. Then the hosts meet, so that each knows all events to have been
recorded, and each device waits for those and reads the slots. No host waits for a device.

A peer records its next event behind its reading, and a worker's device has waited for that one
before it fills the slot again.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from paralleltrain.compat.devices.ipc import export_memory, open_memory
from paralleltrain.serialization import wire
from paralleltrain.transport.device_collective import Hosts, Operation, add_up, describe
from paralleltrain.transport.devices.streamed import Owner, StreamedCollective

# Between these, a slot holds half of the most that a call has given, as device memory is scarce.
LEAST_SLOT_BYTES, MOST_SLOT_BYTES = 1 << 16, 1 << 25
_ALIGNMENT = 256
T = TypeVar("T")


class PeerMemoryCollective(StreamedCollective):
    """All workers make it together. It raises ConnectionError on all unless all can reach all."""

    def __init__(self, hosts: Hosts, device: torch.device, owner: Owner) -> None:
        #: By slot, and then by rank.
        self._slots: list[list[torch.Tensor]] = []
        self._events: list[list[Any]] = []
        self._turn = 0
        self._may_grow = True
        self._description = b""
        # So that the device begins no wait behind an abort.
        self._waiting = threading.Lock()
        super().__init__(hosts, device, owner)
        try:
            with self._module.stream(self._stream):
                self._share_events()
                self._share_slots(LEAST_SLOT_BYTES)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        super().close()
        self._slots, self._events = [], []

    def _run(self, operation: Operation, result: torch.Tensor, given: torch.Tensor) -> None:
        self._description = describe(operation, given)
        self._grow(given.nbytes)
        if operation is not Operation.ALL_REDUCE:
            return self._in_blocks(operation, result, given)
        # Few values are summed by every worker, which takes one meeting in place of two.
        is_small = given.nbytes <= LEAST_SLOT_BYTES
        even = 0 if is_small else len(given) // self.size * self.size
        if even:
            share = given[:even].view(self.size, -1)[self.rank]
            self._in_blocks(Operation.REDUCE_SCATTER, share, given[:even])
            self._in_blocks(Operation.ALL_GATHER, given[:even], share)
        if even < len(given):
            add_up(self._publish(given[even:]), given[even:])

    def _in_blocks(self, operation: Operation, result: torch.Tensor, given: torch.Tensor) -> None:
        is_gather = operation is Operation.ALL_GATHER
        results = result.view(1 if operation is Operation.REDUCE_SCATTER else self.size, -1)
        givens = given.view(1 if is_gather else self.size, -1)
        width = len(self._slots[0][0]) // given.element_size() // len(givens)
        for out, block in zip(results.split(width, 1), givens.split(width, 1), strict=True):
            rows = [each[0 if is_gather else self.rank] for each in self._publish(block)]
            if operation is Operation.REDUCE_SCATTER:
                add_up(rows, out[0])
            else:
                # Each worker begins with another peer, so that all links are busy.
                for peer in (*range(self.rank, self.size), *range(self.rank)):
                    out[peer].copy_(rows[peer])

    def _publish(self, block: torch.Tensor) -> list[torch.Tensor]:
        """Every worker's block, to be read on the stream before the next call of this."""
        slots, events = self._slots[self._turn], self._events[self._turn]
        blocks = [each[: block.nbytes].view(block.dtype).view(block.shape) for each in slots]
        blocks[self.rank].copy_(block)
        events[self.rank].record(self._stream)
        self._meet(self._description)
        self._turn = 1 - self._turn
        with self._waiting:
            if self._problem is None:
                for event in self._of_peers(events):
                    event.wait(self._stream)
        return blocks

    def _abort(self) -> None:
        # Any process may record an event that is shared. This stands in for a peer that has died
        # before its device got to that.
        if self._running() is not None:
            stream = self._new_stream()
            with self._waiting:
                for events in self._events:
                    for event in self._of_peers(events):
                        event.record(stream)

    def _of_peers(self, by_rank: list[T]) -> list[T]:
        return by_rank[: self.rank] + by_rank[self.rank + 1 :]

    def _grow(self, call_bytes: int) -> None:
        wanted = min(-(-call_bytes // (2 * _ALIGNMENT)) * _ALIGNMENT, MOST_SLOT_BYTES)
        held = len(self._slots[0][0])
        if self._may_grow and (wanted >= 2 * held or wanted == MOST_SLOT_BYTES > held):
            self._meet(self._description)
            try:
                self._share_slots(wanted)
            except ConnectionError:  # Memory is short, and more blocks will do.
                self._may_grow = False

    def _share_events(self) -> None:
        kind = self._module.Event
        own = self._on_all(lambda: [kind(interprocess=True) for _ in range(2)])
        handles = self._gather(lambda: [each.ipc_handle() for each in own])
        self._events = self._on_all(
            lambda: [
                [
                    event if peer == self.rank else kind.from_ipc_handle(self._device, each[slot])
                    for peer, each in enumerate(handles)
                ]
                for slot, event in enumerate(own)
            ]
        )

    def _share_slots(self, length: int) -> None:
        """This waits for the device, so that no peer reads the earlier slots afterwards."""

        def allocate() -> torch.Tensor:
            memory = torch.empty(2 * length, dtype=torch.uint8, device=self._device)
            memory[:_ALIGNMENT].fill_(self._mark(self.rank))
            self._event_on(self._stream).synchronize()
            return memory

        def open_all() -> list[torch.Tensor]:
            opened = [
                own if peer == self.rank else open_memory(handle, self._device)
                for peer, handle in enumerate(handles)
            ]
            # Some systems grant peer access, and then read nothing.
            marks = torch.stack([each[:_ALIGNMENT] for each in opened]).cpu()
            for peer, each in enumerate(opened):
                if len(each) != len(own) or (marks[peer] != self._mark(peer)).any():
                    raise RuntimeError(f"worker {peer}'s memory reads wrongly")
            return opened

        own = self._on_all(allocate)
        handles = self._gather(lambda: export_memory(own))
        memories = self._on_all(open_all)
        self._slots = [[each[start:][:length] for each in memories] for start in (0, length)]

    def _mark(self, rank: int) -> int:
        return 1 + rank % 255

    def _gather(self, make: Callable[[], Any]) -> list[Any]:
        value, problem = None, ""
        try:
            value = make()
        except RuntimeError as error:
            problem = str(error) or type(error).__name__
        answers = list(map(wire.decode, self._hosts.all_gather(wire.encode([value, problem]))))
        for rank, (_, problem) in enumerate(answers):
            if problem:
                raise ConnectionError(f"worker {rank} could not share memory: {problem}")
        return [value for value, _ in answers]

    def _on_all(self, make: Callable[[], T]) -> T:
        """Its result, if it raises on no worker."""
        made: list[T] = []
        self._gather(lambda: made.append(make()))
        return made[0]
