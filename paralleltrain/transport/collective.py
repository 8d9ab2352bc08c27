"""The one interface through which workers exchange data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

#: `combine(rows, start, stop, out)` reduces columns `start:stop` of `rows`, which has a row per
#: worker. It writes the result to `out`, of length `stop - start`, and back to every row. Each
#: column is reduced on its own, so the bits do not depend on how a transport slices the work.
Combine = Callable[[np.ndarray, int, int, np.ndarray], None]
#: Flat arrays, for each peer's rank.
Parts = Mapping[int, Sequence[np.ndarray]]

# Shares begin on a cache line, so that no two workers write to the same one.
_SHARE_ALIGNMENT = 32


class Reduction(NamedTuple):
    """Elements `start:stop` of one flat buffer, and how to combine the workers' values of them."""

    values: np.ndarray
    #: Every worker's `values` as rows, if the collective `shares_memory`.
    rows: np.ndarray | None
    #: Each worker also writes its share of the result here.
    staged: np.ndarray
    start: int
    stop: int
    combine: Combine

    def share(self, rank: int, size: int) -> tuple[int, int]:
        """The elements that worker `rank` of `size` reduces."""
        length = -(-(self.stop - self.start) // (size * _SHARE_ALIGNMENT)) * _SHARE_ALIGNMENT
        start = min(self.start + rank * length, self.stop)
        return start, min(start + length, self.stop)


class Collective(ABC):
    """A group of workers, all of which make the same calls in the same order.

    A call waits for as long as its peers take, and calls `on_wait` several times a second
    meanwhile. The owner bounds the wait, by raising from `on_wait` or by ending the process.
    """

    shares_memory: bool

    def __init__(self, rank: int, size: int, on_wait: Callable[[], None]) -> None:
        self.rank = rank
        self.size = size
        self.bytes_sent = 0
        self._on_wait = on_wait
        self._peers = [peer for peer in range(size) if peer != rank]

    @abstractmethod
    def all_gather(self, payload: bytes) -> list[bytes]:
        """Every worker's payload, of any length, in rank order."""

    @abstractmethod
    def all_to_all(self, payloads: Sequence[bytes]) -> list[bytes]:
        """Send `payloads[i]` to worker i, and return what each sent to this one."""

    @abstractmethod
    def all_reduce(self, reductions: Sequence[Reduction]) -> None:
        """Replace each worker's values by the combined ones.

        An `all_gather` must lie between the last write to the values and this call: that is how
        peers know them to be ready. On return, every worker has written its share of `staged`.
        """

    def close(self) -> None:  # noqa: B027
        """Let go of the peers."""

    def broadcast(self, payload: bytes, root: int) -> bytes:
        """Worker `root`'s payload."""
        return self.all_gather(payload if self.rank == root else b"")[root]


class MessageCollective(Collective):
    """A collective without shared memory: it reduces by a reduce-scatter, then an all-gather."""

    shares_memory = False

    def all_gather(self, payload: bytes) -> list[bytes]:
        return self.all_to_all([payload] * self.size)

    def all_reduce(self, reductions: Sequence[Reduction]) -> None:
        own_shares = self._shares(reductions, self.rank)
        peer_shares = {peer: self._shares(reductions, peer) for peer in self._peers}
        tables = [np.empty((self.size, len(share)), share.dtype) for share in own_shares]
        # These may go out uncopied. They are overwritten only by the peer's answer to them.
        self._swap(peer_shares, {peer: [table[peer] for table in tables] for peer in self._peers})

        for reduction, table, share in zip(reductions, tables, own_shares, strict=True):
            start, stop = reduction.share(self.rank, self.size)
            table[self.rank] = share
            reduction.combine(table, 0, stop - start, reduction.staged[start:stop])
            share[:] = table[self.rank]

        # Sent from the tables, since training may change the values while they are being sent.
        combined = [table[self.rank] for table in tables]
        self._swap(dict.fromkeys(self._peers, combined), peer_shares)

    @abstractmethod
    def _swap(self, outgoing: Parts, incoming: Parts) -> None:
        """Send each peer its arrays, and fill those from it. Waits for all, even for no bytes."""

    def _shares(self, reductions: Sequence[Reduction], rank: int) -> list[np.ndarray]:
        return [each.values[slice(*each.share(rank, self.size))] for each in reductions]
