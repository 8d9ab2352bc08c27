"""The collective for workers on one host: data stays in shared memory, pipes carry signals."""

import os
import select
import struct
import time
from collections.abc import Callable, Sequence

import numpy as np

from paralleltrain.transport.collective import Collective, Reduction

_LENGTH = struct.Struct("<Q")
_LENGTH_BYTES = _LENGTH.size
_MAILBOX_BYTES = 1 << 16
_CAPACITY = _MAILBOX_BYTES - _LENGTH_BYTES
_WAIT_MS = 100
# A yield that takes longer has given the core to another process, for the rest of its time slice.
_LONG_YIELD_SECONDS = 0.0005
# Such yields may take this part of the time, judged over so long. Beyond that, waits sleep at once.
_YIELD_BUDGET, _BUDGET_SECONDS = 0.03, 0.5


def mailbox_bytes(size: int) -> int:
    """The shared memory that a group of `size` workers needs for `all_gather`."""
    return 2 * size * _MAILBOX_BYTES


class SharedMemoryCollective(Collective):
    """Each worker reduces its share of all replicas in place.

    Args:
        mailboxes: `mailbox_bytes(size)` bytes that the whole group has mapped.
        doorbells: A pipe for each worker, as (read, write) descriptors.
        spin_seconds: How long to poll before sleeping. Waking a sleeping core costs more than a
            small exchange, but polling only pays when every worker has a core of its own. So it
            stops for a while when other processes turn out to want the core.
    """

    shares_memory = True

    def __init__(
        self,
        rank: int,
        mailboxes: np.ndarray,
        doorbells: Sequence[Sequence[int]],
        on_wait: Callable[[], None],
        spin_seconds: float = 0.0,
    ) -> None:
        super().__init__(rank, len(doorbells), on_wait)
        memory = mailboxes.data
        boxes = [
            memory[start : start + _MAILBOX_BYTES]
            for start in range(0, mailbox_bytes(self.size), _MAILBOX_BYTES)
        ]
        # Two sets take turns, so that a fast worker never overwrites what a slow one is reading.
        self._boxes, self._next_boxes = boxes[: self.size], boxes[self.size :]
        self._ranks = range(self.size)
        self._own_bell = doorbells[rank][0]
        #: For each stage of a barrier, whom to ring, and how.
        self._stages = [
            (doorbells[(rank + 2**stage) % self.size][1], bytes([stage]))
            for stage in range((self.size - 1).bit_length())
        ]
        #: By stage, the rings that have been read and not yet waited for.
        self._rings = [0] * len(self._stages)
        self._spin_seconds = spin_seconds
        self._spins_from = 0.0
        self._poller = select.poll()
        self._poller.register(self._own_bell, select.POLLIN)

    def all_gather(self, payload: bytes) -> list[bytes]:
        self.bytes_sent += len(payload) * len(self._peers)
        return self._post(payload, self._ranks)

    def all_to_all(self, payloads: Sequence[bytes]) -> list[bytes]:
        received = list(payloads)
        for shift in range(1, self.size):
            sender = (self.rank - shift) % self.size
            payload = payloads[(self.rank + shift) % self.size]
            self.bytes_sent += len(payload)
            (received[sender],) = self._post(payload, [sender])
        return received

    def _post(self, payload: bytes, senders: Sequence[int]) -> list[bytes]:
        """Put the payload in this worker's mailbox, piece by piece, and read those of `senders`."""
        boxes, lengths = self._post_piece(payload, 0)
        pieces = [boxes[n][_LENGTH_BYTES : _LENGTH_BYTES + lengths[n]].tobytes() for n in senders]
        if max(lengths) <= _CAPACITY:
            return pieces
        received = [[each] for each in pieces]
        for sent in range(_CAPACITY, max(lengths), _CAPACITY):
            boxes, lengths = self._post_piece(payload, sent)
            for sender, parts in zip(senders, received, strict=True):
                parts.append(boxes[sender][_LENGTH_BYTES:][: lengths[sender]].tobytes())
        return list(map(b"".join, received))

    def _post_piece(self, payload: bytes, sent: int) -> tuple[list[memoryview], list[int]]:
        """The mailboxes once all are filled, and the bytes that each worker had yet to send."""
        boxes = self._boxes
        self._boxes, self._next_boxes = self._next_boxes, boxes
        message = _LENGTH.pack(max(len(payload) - sent, 0)) + payload[sent : sent + _CAPACITY]
        boxes[self.rank][: len(message)] = message
        self._barrier()
        return boxes, [_LENGTH.unpack_from(box)[0] for box in boxes]

    def all_reduce(self, reductions: Sequence[Reduction]) -> None:
        for reduction in reductions:
            if reduction.rows is None:
                raise ValueError("A reduction over shared memory needs every worker's row.")
            start, stop = reduction.share(self.rank, self.size)
            reduction.combine(reduction.rows, start, stop, reduction.snapshot[start:stop])
            # Peers read their shares of this row, and this worker wrote its share to theirs.
            own = stop - start
            elements = reduction.stop - reduction.start - own + own * len(self._peers)
            self.bytes_sent += elements * reduction.values.itemsize
        self._barrier()

    def _barrier(self) -> None:
        # A dissemination barrier: each stage doubles the workers that one has heard of, so it takes
        # log2(W) rings. The system calls also order the writes to shared memory on any processor.
        for stage, (bell, ring) in enumerate(self._stages):
            os.write(bell, ring)
            while not self._rings[stage]:
                self._wait_for_a_ring()
                for each in os.read(self._own_bell, 64):
                    self._rings[each] += 1
            self._rings[stage] -= 1

    def _wait_for_a_ring(self) -> None:
        now = time.perf_counter()
        sleep_at = now + self._spin_seconds if now >= self._spins_from else now
        while now < sleep_at:
            if self._poller.poll(0):
                return
            os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > _LONG_YIELD_SECONDS:
                # A ring wakes a sleeper at once, but one that has yielded waits for its turn.
                owed = min((now - before) / _YIELD_BUDGET, 2 * _BUDGET_SECONDS)
                self._spins_from = max(self._spins_from, now - _BUDGET_SECONDS) + owed
        while not self._poller.poll(_WAIT_MS):
            self._on_wait()
