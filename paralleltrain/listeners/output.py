"""A file that a listener adds to, whose troubles must not end a long run."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from paralleltrain.checkpoint import files
from paralleltrain.errors import ParallelTrainError

logger = logging.getLogger("paralleltrain")


class Output:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_failing = False

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Create the file before training, when a failure costs nothing and so is raised."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
            yield
        except OSError as error:
            raise ParallelTrainError(
                f"Could not write {self.path}: {error.strerror or error}. Free some space, check "
                "the permissions, or choose another path."
            ) from error

    @contextlib.contextmanager
    def tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._is_failing:
                cause = error.strerror or error
                logger.error("Could not write %s: %s. Training goes on.", self.path, cause)
            self._is_failing = True
        else:
            self._is_failing = False

    def append(self, data: bytes) -> None:
        """All of it or none, as half a record would spoil the next."""
        with self.path.open("ab", buffering=0) as file:
            size = file.tell()
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(size)
                raise

    def replace(self, data: bytes) -> None:
        with files.replacing(self.path) as partial:
            partial.write_bytes(data)
