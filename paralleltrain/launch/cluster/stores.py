"""Key-value stores through which ranks find each other, before they have a connection."""

import contextlib
import datetime
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import distributed

from paralleltrain.errors import ParallelTrainError
from paralleltrain.transport.addresses import Address

_MOST_VALUE_BYTES = 1 << 16


class TorchStore:
    """torchrun's store. Whoever can reach its port can read and write it."""

    def __init__(self, address: Address, is_server: bool) -> None:
        self._address = address
        self._is_server = is_server
        self._store: Any = None
        self.advice = f"Check that MASTER_ADDR and MASTER_PORT ({address}) are the same on all."

    def open(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        with self._explaining_errors():
            self._store = distributed.TCPStore(
                *self._address,
                is_master=self._is_server,
                timeout=datetime.timedelta(seconds=timeout_seconds),
                wait_for_workers=False,
                # The script may have a process group on the same port.
                multi_tenant=True,
            )

    def get(self, name: str) -> bytes | None:
        # Unlike `get`, this does not wait for a key that is missing, and it never sets one.
        found = self._use(lambda store: store.compare_set(f"paralleltrain/{name}", "?", "?"))
        return None if found == b"?" else found

    def put(self, name: str, value: bytes) -> None:
        self._use(lambda store: store.set(f"paralleltrain/{name}", value))

    def remove(self, name: str) -> None:
        with contextlib.suppress(distributed.DistError):
            self._store.delete_key(f"paralleltrain/{name}")

    def _use(self, action: Callable[[Any], Any]) -> Any:
        with contextlib.suppress(distributed.DistError):
            return action(self._store)
        # A store that rank 0 serves ends with its wrapper, and the next has a new one.
        self.open(self._timeout_seconds)
        with self._explaining_errors():
            return action(self._store)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except distributed.DistError as error:
            cause = str(error).partition("\n")[0]
            raise ParallelTrainError(
                f"torchrun's store at {self._address} cannot be used: {cause} {self.advice}"
            ) from None


class FolderStore:
    """Hidden files on a shared file system, which only their owner can open."""

    def __init__(self, folder: Path, job: str) -> None:
        self._folder = folder
        self._prefix = f".paralleltrain-{job}-"
        self.advice = (
            f"The ranks meet in {folder}. Submit the job from a directory that all nodes share and "
            "you can write."
        )

    def open(self, timeout_seconds: float) -> None:
        pass

    def get(self, name: str) -> bytes | None:
        path = self._path(name)
        with self._explaining_errors():
            # NFS remembers that a file was missing until its folder is opened again.
            os.close(os.open(self._folder, os.O_RDONLY))
            try:
                fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            except FileNotFoundError:
                return None
            with open(fd, "rb") as file:
                status = os.fstat(fd)
                if status.st_uid != os.geteuid() or status.st_mode & 0o077:
                    raise ParallelTrainError(
                        f"{path} is not yours alone, so it cannot be trusted with the job's key. "
                        "Remove it, or submit the job from a directory of your own, on a file "
                        "system that keeps permissions."
                    )
                return file.read(_MOST_VALUE_BYTES)

    def put(self, name: str, value: bytes) -> None:
        with self._explaining_errors():
            fd, partial = tempfile.mkstemp(prefix=self._prefix, dir=self._folder)
            try:
                with open(fd, "wb") as file:
                    file.write(value)
                os.replace(partial, self._path(name))
            finally:
                Path(partial).unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self._path(name).unlink()

    def _path(self, name: str) -> Path:
        return self._folder / f"{self._prefix}{name}"

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ParallelTrainError(f"{error}. {self.advice}") from None


#: Its `advice` says what to check if a rank does not turn up.
Store = TorchStore | FolderStore
