"""A run's directory of numbered checkpoints, which appear and disappear in one step."""

import contextlib
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock

from paralleltrain.checkpoint import checkpoint, files, reuse
from paralleltrain.errors import CheckpointError
from paralleltrain.system.urls import Location

logger = logging.getLogger("paralleltrain")

PARTIAL = ".partial-checkpoint-"
# The loader processes of a killed run hold its lock for up to five seconds more.
_LOCK_SECONDS = 6.0


def in_use(path: Location) -> CheckpointError:
    return CheckpointError(
        f"Another run is writing checkpoints to {path}. Wait for it to end, or give each run a "
        "directory of its own."
    )


class BaseDirectory(ABC):
    """Keeps the last `keep` checkpoints that are whole (None: all), and every `keep_every`-th."""

    def __init__(self, path: Location, keep: int | None, keep_every: int | None) -> None:
        self.path = path
        self._keep = keep
        self._keep_every = keep_every
        #: While it is locked: the highest number so far, or 0.
        self.newest = 0
        # A save must not cost more as checkpoints pile up, so these are listed only once.
        self._recent: list[int] = []
        self._listings: dict[int, reuse.Listing] = {}

    @abstractmethod
    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Only within this may it be written."""

    @abstractmethod
    def load(self) -> checkpoint.Checkpoint | None:
        """The newest checkpoint that is whole; None if there are none at all."""

    @abstractmethod
    def add(self, packed: checkpoint.Packed, is_wanted: Callable[[], bool] = lambda: True) -> None:
        """Older checkpoints go only once the new one is whole, and still wanted."""

    @abstractmethod
    def _read(self, number: int) -> checkpoint.Checkpoint: ...

    @abstractmethod
    def _read_listing(self, number: int) -> reuse.Listing: ...

    @abstractmethod
    def _is_whole(self, number: int) -> bool: ...

    @abstractmethod
    def _remove(self, number: int) -> None: ...

    def _load_among(self, numbers: Iterable[int]) -> checkpoint.Checkpoint | None:
        damage = []
        for number in sorted(numbers, reverse=True):
            try:
                loaded = self._read(number)
            except files.DamagedError as error:
                damage.append(str(error))
                continue
            if damage:
                logger.warning("%s Reading %s instead.", " ".join(damage), loaded.path.name)
            return loaded
        if damage:
            raise CheckpointError(
                f"No checkpoint in {self.path} is whole. {' '.join(damage)} Restore one from a "
                "copy, or remove them to start afresh."
            )
        return None

    def _is_as_known(self, number: int) -> bool:
        """Whether it can be the checkpoint that had this number before."""
        with contextlib.suppress(CheckpointError):
            found = self._read_listing(number)
            return self._listings.get(number, found) == found
        return True

    def _remove_old(self) -> None:
        wanted, kept = self._keep or 1, 0
        while wanted and kept < len(self._recent):
            kept += 1
            wanted -= kept == 1 or self._is_whole(self._recent[-kept])
        old, self._recent = self._recent[:-kept], self._recent[-kept:]
        for number in old:
            self._listings.pop(number, None)
            if self._keep and (self._keep_every is None or number % self._keep_every):
                self._remove(number)

    def _listing(self, number: int) -> reuse.Listing:
        """Empty if its index cannot be read."""
        if number not in self._listings:
            with contextlib.suppress(CheckpointError):
                self._listings[number] = self._read_listing(number)
        return self._listings.get(number, {})


class Directory(BaseDirectory):
    """On this machine's file systems."""

    path: Path

    def __init__(self, path: Path, keep: int | None, keep_every: int | None) -> None:
        super().__init__(path, keep, keep_every)
        self._verifier = reuse.Verifier()
        self._lock = filelock.FileLock(path / ".lock", thread_local=False)
        self._lock_file = 0

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock of a process that dies."""
        try:
            self._acquire()
            for leftover in self.path.glob(f"{PARTIAL}*"):
                files.discard(leftover)
            self._recent = sorted(checkpoint.numbered(self.path))
            self.newest = max(self._recent, default=0)
            yield
        finally:
            self._lock.release()

    def load(self) -> checkpoint.Checkpoint | None:
        return self._load_among(checkpoint.numbered(self.path))

    def add(self, packed: checkpoint.Packed, is_wanted: Callable[[], bool] = lambda: True) -> None:
        number = self.newest + 1
        folder, partial = self._folder(number), self._partial(number)
        try:
            self._lock_again_if_deleted()
            before = self._folder(self.newest)
            earlier = {n: (before / n, digest) for n, digest in self._listing(self.newest).items()}
            writer = reuse.Writer(partial, earlier, self._verifier)
            try:
                checkpoint.write(writer, packed)
                if not is_wanted():
                    return
                partial.rename(folder)
            finally:
                files.discard(partial)
            self.newest, self._listings[number] = number, writer.listing
            self._recent.append(number)
            files.sync(self.path)
        except OSError as error:
            raise files.write_failure(folder, error) from error
        logger.info("Saved %s", folder)
        self._remove_old()
        self._verifier.forget_unused()

    def _acquire(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(_LOCK_SECONDS)
            self._lock_file = Path(self._lock.lock_file).stat().st_ino
        except filelock.Timeout:
            raise in_use(self.path) from None
        except OSError as error:
            raise files.write_failure(self.path, error) from error

    def _lock_again_if_deleted(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if Path(self._lock.lock_file).stat().st_ino == self._lock_file:
                return
        self._lock.release()
        self._lock_file = 0
        self._acquire()
        if (highest := max(checkpoint.numbered(self.path), default=0)) and (
            highest > self.newest or not self._is_as_known(highest)
        ):
            self._lock_file = 0
            raise CheckpointError(
                f"{self.path} was deleted, and another run has saved to it since. Give each run a "
                "directory of its own."
            )

    def _remove(self, number: int) -> None:
        try:
            files.discard(self._folder(number).rename(self._partial(number)))
        except FileNotFoundError:
            return
        except OSError as error:
            logger.warning(
                "Could not remove %s: %s.", self._folder(number), error.strerror or error
            )
            self._recent.insert(0, number)

    def _is_whole(self, number: int) -> bool:
        folder, listing = self._folder(number), self._listing(number)
        are_intact = (self._verifier.is_intact(folder / n, each) for n, each in listing.items())
        return bool(listing) and all(are_intact)

    def _read(self, number: int) -> checkpoint.Checkpoint:
        return checkpoint.read(checkpoint.numbered(self.path).get(number, self._folder(number)))

    def _read_listing(self, number: int) -> reuse.Listing:
        return checkpoint.listing(self._folder(number))

    def _folder(self, number: int) -> Path:
        return self.path / checkpoint.folder_name(number)

    def _partial(self, number: int) -> Path:
        return self.path / f"{PARTIAL}{number}-{secrets.token_hex(4)}"
