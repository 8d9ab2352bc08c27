"""What the loggers share: an event's figures, their text, and the file that they go to."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from paralleltrain.errors import ParallelTrainError
from paralleltrain.listeners.base import Event
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.system.writing import failure_text, replacing

logger = logging.getLogger("paralleltrain")


def means_of(event: Event) -> dict[str, float]:
    return {"loss": event.loss, **event.metrics}


def add_means(event: Event, totals: MetricAccumulator) -> None:
    """Of a round, each by what it is a mean over."""
    for name, mean in means_of(event).items():
        weight = event.weights.get(name, 0.0)
        totals.record(name, mean * weight, weight)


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
        self._postponed: deque[Callable[[], None]] = deque()

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Create the file before training, when a failure costs nothing and so is raised."""
        try:
            self.create()
            yield
        except OSError as error:
            raise ParallelTrainError(failure_text(self.path, error)) from error

    @contextlib.contextmanager
    def tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ParallelTrainError) as error:
            if not self._is_failing:
                text = failure_text(self.path, error) if isinstance(error, OSError) else error
                logger.warning("%s Training goes on.", text)
            self._is_failing = True
        else:
            self._is_failing = False

    @property
    def backlog(self) -> int:
        """The records that have yet to be written."""
        return len(self._postponed)

    def create(self) -> None:
        """An empty one, unless it exists."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()

    def add(self, write: Callable[[], None]) -> None:
        """Call `write` now, or if that fails, before whatever is added next."""
        self._postponed.append(write)
        self.catch_up()

    def catch_up(self) -> None:
        with self.tolerating_failure():
            while self._postponed:
                self._postponed[0]()
                self._postponed.popleft()

    def end_fit(self) -> None:
        """An error here would cost the caller the trained model, so it is only logged."""
        self.catch_up()
        if self._postponed:
            text = "%s still lacks %d record(s). The listener's next fit writes them."
            logger.error(text, self.path, len(self._postponed))

    def append(self, data: bytes) -> None:
        """All of it or none, as half a record would spoil the next."""
        if not self.path.exists():
            self.create()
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
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as partial:
            partial.write_bytes(data)
