"""Forks of the driver that apply a function for it, as a DataLoader's processes do.

They start in milliseconds, as they import and copy nothing. They are for work that the driver can
do again by itself, so whatever goes wrong in one is only reported as a failure.
"""

import contextlib
import os
import pickle
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

import torch

from paralleltrain.serialization import pickling
from paralleltrain.system.forking import isolate

# Elsewhere, a fork may not use the system's own libraries.
CAN_FORK = sys.platform == "linux"
_POLL_SECONDS = 0.1


class ForkError(Exception):
    pass


class Forks:
    """They end with `close`, or with the thread that has made them.

    Args:
        make_check: Called in each fork. Its result says, after some work, why that is not valid.
        may_write: If not, a fork fails before it opens a file for writing.
    """

    def __init__(
        self,
        count: int,
        function: Callable[[Any], Any],
        make_check: Callable[[], Callable[[], str | None]],
        may_write: bool,
    ) -> None:
        self._pids: dict[Connection, int] = {}
        #: For each fork that has work, the numbers of the items that it has yet to send.
        self._due: dict[Connection, list[int]] = {}
        #: Of the last work: the part of its time that the forks did not spend waiting.
        self.busy_share = 1.0
        try:
            for _ in range(count):
                self._fork(function, make_check, may_write)
        except BaseException:
            self.close()
            raise

    def submit(self, items: Sequence[Any]) -> None:
        step = len(self._pids)
        with _as_fork_error():
            for first, connection in zip(range(len(items)), self._pids, strict=False):
                self._due[connection] = list(range(first, len(items), step))
                connection.send(items[first::step])

    def collect(self, seconds: float, should_stop: Callable[[], bool]) -> list[bytes]:
        """The results' pickles. Each may take so many seconds."""
        results: dict[int, bytes] = {}
        shares, deadline = [], time.monotonic() + seconds
        with _as_fork_error():
            while self._due:
                if should_stop() or time.monotonic() > deadline:
                    raise ForkError("The driver cannot wait for them.")
                ready: Any = wait(self._due, _POLL_SECONDS)
                for connection in ready:
                    if not (data := connection.recv_bytes()):
                        raise ForkError(connection.recv())
                    if due := self._due[connection]:
                        results[due.pop(0)] = data
                    else:
                        shares.append(pickle.loads(data))
                        del self._due[connection]
                    deadline = time.monotonic() + seconds
        self.busy_share = max(shares)
        return [results[number] for number in sorted(results)]

    def close(self) -> None:
        pids, self._pids, self._due = self._pids, {}, {}
        for connection, pid in pids.items():
            connection.close()
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for pid in pids.values():
            with contextlib.suppress(ChildProcessError):  # The user's code may reap children.
                os.waitpid(pid, 0)

    def _fork(self, *work: Any) -> None:
        with _as_fork_error(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            own, other = Pipe()
            with other:
                parent = os.getpid()
                if (pid := os.fork()) == 0:
                    _serve(other, parent, *work)
                self._pids[own] = pid


@contextlib.contextmanager
def _as_fork_error() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, pickle.PicklingError, TypeError, AttributeError) as error:
        raise ForkError(f"{type(error).__name__}: {error}") from error


def _serve(
    connection: Connection,
    parent: int,
    function: Callable[[Any], Any],
    make_check: Callable[[], Callable[[], str | None]],
    may_write: bool,
) -> NoReturn:
    try:
        output = isolate({connection.fileno()}, parent)
        check = make_check()
        if not may_write:
            _fail_on_writes(connection)
        while True:
            items, began, busy = connection.recv(), time.perf_counter(), time.process_time()
            for item in items:
                connection.send_bytes(pickling.dump_for_parent(function(item)))
            if reason := "It prints." if output.tell() else check():
                raise ForkError(reason)
            connection.send((time.process_time() - busy) / (time.perf_counter() - began))
    except BaseException as error:
        raised = f"A fork, which cannot use this process's open files, has raised {error!r}."
        _fail(connection, str(error) if type(error) is ForkError else raised)


def _fail(connection: Connection, reason: str) -> NoReturn:
    try:
        connection.send_bytes(b"")
        connection.send(reason)
    finally:
        os._exit(0)


def _fail_on_writes(connection: Connection) -> None:
    """At once, as the user's code may catch an exception."""

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            path = arguments[0]
            if not isinstance(path, int) and path != os.devnull:
                _fail(connection, f"It writes to {path}.")

    sys.addaudithook(watch)
    torch.save = lambda *_, **__: _fail(connection, "It calls torch.save.")
