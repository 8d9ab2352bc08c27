"""The one interface through which workers exchange data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paralleltrain.transport.device_collective import DeviceCollective

#: A row for each worker: a table, or contiguous arrays of one length that lie anywhere.
Rows = np.ndarray | Sequence[np.ndarray]
#: `combine(rows, start, stop, out)` reduces columns `start:stop` of `rows`. It writes the result
#: to `out`, of length `stop - start`, and back to every row. Each column is reduced on its own,
#: so the bits do not depend on how a transport slices the work.
Combine = Callable[[Rows, int, int, np.ndarray], None]

# Shares begin on a cache line, so that no two workers write to the same one.
_SHARE_ALIGNMENT = 32


class Reduction(NamedTuple):
    """Elements `start:stop` of one flat buffer, and how to combine the workers' values of them."""

    values: Any
    #: Every worker's `values` as rows, if the collective `shares_memory`.
    rows: Any
    #: Each worker also writes its share of the result here.
    snapshot: np.ndarray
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

    shares_memory = False
    #: The group spans machines, as far as this worker knows.
    uses_network = False
    #: The same workers, for tensors on their devices. Whoever forms the group sets it.
    on_device: DeviceCollective

    def __init__(self, rank: int, size: int, on_wait: Callable[[], None]) -> None:
        self.rank = rank
        self.size = size
        self.bytes_sent = 0
        self._on_wait = on_wait
        self._peers = [peer for peer in range(size) if peer != rank]

    def all_gather(self, payload: bytes) -> list[bytes]:
        """Every worker's payload, of any length, in rank order."""
        return self.all_to_all([payload] * self.size)

    @abstractmethod
    def all_to_all(self, payloads: Sequence[bytes]) -> list[bytes]:
        """Send `payloads[i]` to worker i, and return what each sent to this one."""

    @abstractmethod
    def all_reduce(self, reductions: Sequence[Reduction]) -> None:
        """Replace each worker's values by the combined ones.

        An `all_gather` must lie between the last write to the values and this call: that is how
        peers know them to be ready. On return, every worker has written its share of `snapshot`.
        """

    def close(self) -> None:  # noqa: B027
        """Let go of the peers."""
