"""A run's directory of numbered checkpoints, which appear and disappear in one step."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import filelock

from paralleltrain.checkpoint import checkpoint, files
from paralleltrain.errors import CheckpointError

logger = logging.getLogger("paralleltrain")

_PARTIAL = ".partial-checkpoint-"
# The loader processes of a killed run hold its lock for up to five seconds more.
_LOCK_SECONDS = 6.0


class Directory:
    """Keeps the last `keep` checkpoints (None: all), and every `keep_every`-th."""

    def __init__(self, path: Path, keep: int | None, keep_every: int | None) -> None:
        self.path = path
        self._keep = keep
        self._keep_every = keep_every

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Only within this may it be written. The system frees the lock of a process that dies."""
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(_LOCK_SECONDS)
        except filelock.Timeout:
            raise CheckpointError(
                f"Another run is writing checkpoints to {self.path}. Wait for it to end, or give "
                "each run a directory of its own."
            ) from None
        except OSError as error:
            raise files.write_failure(self.path, error) from error
        try:
            for leftover in self.path.glob(f"{_PARTIAL}*"):
                files.discard(leftover)
            yield
        finally:
            lock.release()

    @property
    def newest(self) -> int:
        """The highest number; 0 if there is no checkpoint."""
        return max(checkpoint.numbered(self.path), default=0)

    def load(self) -> checkpoint.Checkpoint | None:
        """The newest checkpoint that is whole; None if there are none at all."""
        damage = []
        for _, folder in sorted(checkpoint.numbered(self.path).items(), reverse=True):
            try:
                loaded = checkpoint.read(folder)
            except files.DamagedError as error:
                damage.append(str(error))
                continue
            if damage:
                logger.warning("%s Reading %s instead.", " ".join(damage), folder.name)
            return loaded
        if damage:
            raise CheckpointError(
                f"No checkpoint in {self.path} is whole. {' '.join(damage)} Restore one from a "
                "copy, or remove them to start afresh."
            )
        return None

    def add(self, packed: checkpoint.Packed) -> None:
        """Older checkpoints go only once the new one is whole."""
        folder = self.path
        try:
            number = self.newest + 1
            folder, partial = self.path / f"checkpoint-{number:06}", self._partial(number)
            try:
                checkpoint.write(partial, packed)
                partial.rename(folder)
            finally:
                files.discard(partial)
            files.sync(self.path)
        except OSError as error:
            raise files.write_failure(folder, error) from error
        logger.info("Saved %s", folder)
        self._remove_old()

    def _remove_old(self) -> None:
        oldest_first = sorted(checkpoint.numbered(self.path).items())
        for number, folder in oldest_first[: -self._keep if self._keep else 0]:
            if self._keep_every is None or number % self._keep_every:
                try:
                    files.discard(folder.rename(self._partial(number)))
                except OSError as error:
                    logger.warning("Could not remove %s: %s.", folder, error.strerror or error)

    def _partial(self, number: int) -> Path:
        return self.path / f"{_PARTIAL}{number}"
