"""What the loggers share: an event's figures, their text, and the file that they go to."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from paralleltrain.checkpoint import files
from paralleltrain.errors import ParallelTrainError
from paralleltrain.listeners.base import Event

logger = logging.getLogger("paralleltrain")


def means_of(event: Event) -> dict[str, float]:
    return {"loss": event.loss, **event.metrics}


def sharing_of(event: Event) -> dict[str, float]:
    """The density and the threshold, after a round that has them."""
    figures = {"density": event.density, "threshold": event.threshold}
    return {name: value for name, value in figures.items() if value is not None}


def as_text(figures: Mapping[str, float], *endings: str, digits: int = 6) -> str:
    """Such as "loss 0.25, accuracy 0.9, 640 samples"."""
    shown = (f"{name} {value:.{digits}g}" for name, value in figures.items())
    return ", ".join([*shown, *endings])


class Output:
    """A file that a listener adds to, whose troubles must not end a long run."""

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
        except (OSError, ParallelTrainError) as error:
            if not self._is_failing:
                cause = getattr(error, "strerror", None) or str(error).rstrip(".")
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
        if self.path.exists() and self.path.read_bytes() == data:
            return
        with files.replacing(self.path) as partial:
            partial.write_bytes(data)
