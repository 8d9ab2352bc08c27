"""The collective on torch.distributed, for workers on one host: gloo, on host memory.

The backend only moves bytes. Its own all-reduce sums in an order of its choosing, and so would
give other bits than the other collectives.
"""

import contextlib
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from paralleltrain.compat.process_groups import abort_gloo, gloo_on_loopback
from paralleltrain.transport.collective import Collective, Reduction
from paralleltrain.transport.stripes import Parts, Stripe

_WAIT_SECONDS = 0.1
#: How long the owner has to notice a peer's death, before the collective reports it.
GRACE_SECONDS = 10.0
# The owner bounds the waits.
_FOREVER = timedelta(days=365)
# Nothing interrupts gloo while it connects, so it gets short attempts, and longer if they fail.
_CONNECT_SECONDS = (0.25, 0.5, 1.0, 2.0)
_STORE_POLL_SECONDS = 0.005
# It makes a message even of no parts, so that every call is a barrier.
_EXTRA_BYTE = np.zeros(1, np.uint8)

# A payload's length, that of its sender's longest, and its first bytes. Most need no second trip.
_INLINE_BYTES = 240
_HEAD = struct.Struct(f"<QQ{_INLINE_BYTES}s")


class TorchCollective(Collective):
    """A process group of its own, which leaves torch.distributed uninitialised for users' code.

    After a call has raised, only `close` is of use. A call raises ConnectionError if a peer has
    gone and `on_wait` has not raised within `GRACE_SECONDS`.

    Args:
        folder: Where the group meets. It must be private and new to this group, and may be removed
            once every worker has returned from the constructor.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        folder: str | os.PathLike[str],
        on_wait: Callable[[], None],
    ) -> None:
        super().__init__(rank, size, on_wait)
        if not dist.is_gloo_available():
            raise ValueError("This build of torch lacks gloo. Use the default transport.")
        self._options = dist.AllToAllOptions()
        self._options.timeout = _FOREVER
        # Never in local variables, where a traceback would keep their threads and sockets alive.
        self._group: Any = None
        self._work: Any = None
        if self._peers:
            try:
                self._join(os.path.join(folder, "store"))
            except BaseException:
                self.close()
                raise

    def all_to_all(self, payloads: Sequence[bytes]) -> list[bytes]:
        longest = max((len(payloads[peer]) for peer in self._peers), default=0)
        heads = {peer: [_head(payloads[peer], longest)] for peer in self._peers}
        received, likes = list(payloads), {}
        for peer, (head,) in self._swap(heads, heads).items():
            length, its_longest, start = _HEAD.unpack(head.data)
            received[peer] = start[:length]
            likes[peer] = [np.empty(max(length - _INLINE_BYTES, 0), np.uint8)]
            longest = max(longest, its_longest)
        if longest > _INLINE_BYTES:
            tails = {peer: [_array(payloads[peer])[_INLINE_BYTES:]] for peer in self._peers}
            for peer, (tail,) in self._swap(tails, likes).items():
                received[peer] += tail.data
        return received

    def all_reduce(self, reductions: Sequence[Reduction]) -> None:
        stripe = Stripe(reductions, self.rank, self.size)
        results = stripe.combine(self._swap(stripe.theirs, stripe.own))
        stripe.store(self._swap(results, stripe.theirs))

    def close(self) -> None:
        if self._group is not None and self._work is not None:
            abort_gloo(self._group)  # Or its destructor would wait for the work.
        self._work = None
        self._group = None

    def _join(self, path: str) -> None:
        """Connect on a second thread, as the store and gloo block."""
        cancelled = threading.Event()
        with futures.ThreadPoolExecutor(1, "paralleltrain-connect") as thread:
            try:
                connecting = thread.submit(self._connect, path, cancelled)
                while not futures.wait([connecting], _WAIT_SECONDS).done:
                    self._on_wait()
            except BaseException:
                cancelled.set()
                raise
        if (problem := connecting.result()) is not None:
            self._fail(problem)

    def _connect(self, path: str, cancelled: threading.Event) -> str | None:
        """Returns what went wrong, if anything."""

        def agree(step: str, vote: bool) -> bool:
            keys = [f"{step}/{rank}" for rank in range(self.size)]
            store.set(keys[self.rank], "y" if vote else "n")
            while not store.check(keys):
                if cancelled.wait(_STORE_POLL_SECONDS):
                    return False
            return all(store.get(key) == b"y" for key in keys)

        problem = "a peer could not connect"
        try:
            # FileStore would wait minutes for a folder that has been removed.
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            store = dist.FileStore(path, -1)
            store.set_timeout(timedelta(seconds=_CONNECT_SECONDS[0]))
            for attempt, seconds in enumerate(_CONNECT_SECONDS):
                if not agree(f"ready {attempt}", True):
                    break
                store.set_timeout(timedelta(seconds=seconds))
                try:
                    self._open(dist.PrefixStore(str(attempt), store), timedelta(seconds=seconds))
                except RuntimeError as error:
                    problem, self._group = str(error), None
                if agree(f"connected {attempt}", self._group is not None):
                    return None
                self.close()
        except (OSError, RuntimeError) as error:
            return str(error)
        return problem

    def _open(self, store: dist.Store, timeout: timedelta) -> None:
        self._group = gloo_on_loopback(store, self.rank, self.size, timeout, _FOREVER)

    def _swap(self, outgoing: Parts, likes: Parts) -> Parts:
        """Send each peer its arrays, and return its own, of the dtypes and lengths of `likes`."""
        if not self._peers:
            return {}
        # Buffers of its own, so that an abandoned call cannot touch the caller's arrays later.
        sent_sizes, arrived_sizes = self._sizes(outgoing), self._sizes(likes)
        sent = torch.empty(sum(sent_sizes), dtype=torch.uint8, device="cpu")
        arrived = torch.empty(sum(arrived_sizes), dtype=torch.uint8, device="cpu")
        parts = [part for peer in self._peers for part in (*outgoing[peer], _EXTRA_BYTE)]
        np.concatenate([part.view(np.uint8) for part in parts], out=sent.numpy())
        self._work = self._group.alltoall_base(
            arrived, sent, arrived_sizes, sent_sizes, self._options
        )
        self.bytes_sent += len(sent)
        self._finish_work()
        unread = arrived.numpy()
        received: dict[int, list[np.ndarray]] = {peer: [] for peer in self._peers}
        for peer in self._peers:
            for like in likes[peer]:
                received[peer].append(unread[: like.nbytes].view(like.dtype))
                unread = unread[like.nbytes :]
            unread = unread[_EXTRA_BYTE.nbytes :]
        return received

    def _sizes(self, parts: Parts) -> list[int]:
        return [
            0 if rank == self.rank else sum(part.nbytes for part in (*parts[rank], _EXTRA_BYTE))
            for rank in range(self.size)
        ]

    def _finish_work(self) -> None:
        while not self._completes_soon():
            self._on_wait()
        try:
            self._work.wait()
        except RuntimeError as error:
            problem = str(error)
        else:
            self._work = None
            return
        self._fail(problem)

    def _completes_soon(self) -> bool:
        with contextlib.suppress(RuntimeError):  # It raises alike for a timeout and a failure.
            self._work.wait(timedelta(seconds=_WAIT_SECONDS))
        return self._work.is_completed()

    def _fail(self, problem: str) -> NoReturn:
        # The owner knows better what to do about a death, but learns of it later than the backend.
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline:
            self._on_wait()
            time.sleep(_WAIT_SECONDS / 10)
        raise ConnectionError(f"Worker {self.rank} lost its peers on torch.distributed: {problem}")


def _array(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8)


def _head(payload: bytes, longest: int) -> np.ndarray:
    return _array(_HEAD.pack(len(payload), longest, payload))
