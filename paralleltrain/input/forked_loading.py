"""A DataLoader's `num_workers`, as forks of a worker that trains on a device.

They load the worker's next index lists while it trains, and no batch passes through the driver. A
batch depends only on its indices and its seed, so the worker loads any that they do not give.
"""

import contextlib
import io
import logging
import os
import pickle
import signal
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import torch

from paralleltrain.compat.openmp import on_one_thread
from paralleltrain.input.indices import Fetcher
from paralleltrain.input.seeds import seed_generators
from paralleltrain.serialization.pickling import SHARED_BUFFER_BYTES, ForkPickler
from paralleltrain.serialization.tensors import is_dense, tensor_bytes
from paralleltrain.system.forking import isolate
from paralleltrain.system.shared_memory import SharedFile, write_at

logger = logging.getLogger("paralleltrain")

#: A seed, and an index list.
Order = tuple[int, Any]


class ForkedLoading:
    """It forks when it is first told what is to come.

    Args:
        pins: Large tensors are to arrive in pinned memory.
    """

    def __init__(self, fetcher: Fetcher, count: int, pins: bool) -> None:
        self._fetcher, self.count, self._pins = fetcher, count, pins
        self._forks: list[_Fork] = []
        self._waiting: deque[Order] = deque()

    def expect(self, orders: Iterable[Order]) -> None:
        """These are wanted next, in this order."""
        wanted = list(orders)
        with self._giving_up():
            while len(self._forks) < min(self.count, len(wanted) - 1):
                self._forks.append(_Fork(self._fetcher))
            for fork in self._forks:
                if fork.order is not None and fork.order not in wanted:
                    fork.discard()
            begun = [each.order for each in self._forks]
            self._waiting = deque(each for each in wanted if each not in begun)
            self._hand_out()

    def load(self, order: Order) -> Any:
        fork = next((each for each in self._forks if each.order == order), None)
        if fork is not None:
            with contextlib.suppress(_RaisedError), self._giving_up():
                batch = fork.take(self._pins)
                self._hand_out()
                return batch
        with contextlib.suppress(ValueError):
            self._waiting.remove(order)
        with on_one_thread():  # As in a fork, for the same bits.
            batch = _load(self._fetcher, order)
        if fork is not None and self.count:
            self._give_up("Loading raises there, and not in the worker itself.")
        return batch

    def close(self) -> None:
        """End the forks. Later orders make new ones."""
        forks, self._forks = self._forks, []
        for each in forks:
            each.close()

    def _hand_out(self) -> None:
        for fork in self._forks:
            if fork.order is None and self._waiting:
                fork.begin(self._waiting.popleft())

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError) as error:
            self._give_up(f"One has failed with {error!r}, perhaps for want of memory.")

    def _give_up(self, reason: str) -> None:
        logger.warning("A worker goes on without the DataLoader's processes. %s", reason)
        self.close()
        self.count = 0


class _RaisedError(Exception):
    """The worker loads that batch again, and so gets the exception itself."""


class _Fork:
    """It has one order at a time, and writes the batch's large tensors to a file in memory."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.order: Order | None = None
        self._file, parent = SharedFile(), os.getpid()
        self._connection, other = Pipe()
        with other, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            self._pid = os.fork()
            if self._pid == 0:
                _serve(fetcher, other, self._file.fd, parent)

    def begin(self, order: Order) -> None:
        self._connection.send(order)
        self.order = order

    def take(self, pins: bool) -> Any:
        """A fork that hangs leaves the worker silent, which the driver's timeout ends."""
        self.order, (data, printed) = None, self._connection.recv()
        if data is None:
            raise _RaisedError
        print(printed, end="")
        return _Reader(data, self._file.fd, pins).load()

    def discard(self) -> None:
        self.order = None
        self._connection.recv_bytes()

    def close(self) -> None:
        self._connection.close()
        self._file.close()
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _load(fetcher: Fetcher, order: Order) -> Any:
    seed_generators(order[0])
    return fetcher(order[1])


def _serve(fetcher: Fetcher, connection: Connection, file: int, parent: int) -> NoReturn:
    try:
        output = isolate({connection.fileno(), file}, parent)
        # The worker's handlers write to a socket that is not this process's to use.
        logging.Logger.callHandlers = lambda _, record: print(record.getMessage())  # type: ignore
        while True:
            order, stream = connection.recv(), io.BytesIO()
            try:
                _Writer(stream, file).dump(_load(fetcher, order))
                data = stream.getvalue()
            except Exception:
                data = None
            connection.send((data, output.getvalue()))
            output.seek(0)
            output.truncate()
    finally:
        os._exit(0)


class _Writer(ForkPickler):
    def __init__(self, stream: io.BytesIO, file: int) -> None:
        super().__init__(stream, protocol=5)
        self._file, self._end = file, 0

    def persistent_id(self, value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and is_dense(value) and not value.requires_grad
        if not (is_plain and value.is_contiguous() and value.nbytes >= SHARED_BUFFER_BYTES):
            return None
        start, self._end = self._end, self._end + value.nbytes
        write_at(self._file, start, tensor_bytes(value).data)
        return start, value.dtype, tuple(value.shape), value.stride()


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, file: int, pins: bool) -> None:
        super().__init__(io.BytesIO(data))
        self._file, self._pins = file, pins

    def persistent_load(self, place: Any) -> torch.Tensor:
        start, dtype, shape, stride = place
        tensor = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._pins)
        target, done = tensor_bytes(tensor).data, 0
        while done < len(target):
            if not (count := os.preadv(self._file, [target[done:]], start + done)):
                raise EOFError
            done += count
        return tensor.as_strided(shape, stride)
