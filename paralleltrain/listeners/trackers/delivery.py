"""Sending figures to a tracker from a thread, so that training never waits for its server."""

import collections
import contextlib
import enum
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from paralleltrain.errors import ParallelTrainError
from paralleltrain.system import urls

logger = logging.getLogger("paralleltrain")

#: Between two requests. After a failure it doubles, up to the next.
PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0
MOST_WAITING = 100_000
_MOST_AT_ONCE = 200


class Ending(enum.Enum):
    FINISHED = "finished"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


class Point(NamedTuple):
    figures: Mapping[str, float]
    batches: int
    #: As `time.time` gives it.
    time: float


class Run(ABC):
    """One run in one tracker. It is made in the thread of `fit`, and used in another."""

    #: The server's URL, if its credentials could be in an error.
    address = ""

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def send(self, points: Sequence[Point]) -> None: ...

    @abstractmethod
    def close(self, ending: Ending) -> None:
        """Also after `open` has failed. A run that the user has started stays open."""

    @abstractmethod
    def may_pass(self, error: Exception) -> bool:
        """Whether the same call could succeed later."""


class Delivery:
    """Opens a run, sends what is added, and closes the run. It begins once `earlier` is over."""

    def __init__(self, name: str, run: Run, earlier: "Delivery | None") -> None:
        self._name, self._run = name, run
        self._waiting = collections.deque[Point](maxlen=MOST_WAITING)
        self._added = self._sent = 0
        self._ending = Ending.FINISHED
        self._has_opened, self._is_ending = threading.Event(), threading.Event()
        self._is_overdue, self._is_over = threading.Event(), threading.Event()
        self._refusal: Exception | None = None
        self._has_refused_figures = False
        self._thread = threading.Thread(
            target=self._deliver, args=(earlier,), name="paralleltrain-tracker", daemon=True
        )

    def begin(self, seconds: float) -> None:
        """Raises what the tracker refuses in that time, when a failure costs no training."""
        self._thread.start()
        if not self._has_opened.wait(seconds):
            text = "%s has not reached its server in %g s. Training goes on, and it keeps trying."
            logger.warning(text, self._name, seconds)
        elif self._refusal is not None:
            cause = self._describe(self._refusal)
            raise ParallelTrainError(f"{self._name} could not start its run: {cause}")

    def add(self, point: Point) -> None:
        self._waiting.append(point)
        self._added += 1

    def end(self, ending: Ending, seconds: float) -> None:
        """An error here would cost the caller the trained model, so it is only logged."""
        self._ending = ending
        self._is_ending.set()
        try:
            if self._is_over.wait(seconds):
                self._thread.join(seconds)
            else:
                logger.error(
                    "%s has not ended its run in %g s, and %d record(s) are unsent. It goes on "
                    "until a request fails or the program ends. Raise its timeout to wait longer.",
                    *(self._name, seconds, self._added - self._sent),
                )
        finally:
            self._is_overdue.set()

    def _deliver(self, earlier: "Delivery | None") -> None:
        try:
            if earlier is not None:
                earlier._is_over.wait()
            self._open()
            self._send_until_end()
            self._persist(lambda: self._run.close(self._ending))
            if lost := self._added - self._sent:
                logger.error("%s has lost %d record(s).", self._name, lost)
        except Exception as error:
            logger.error("%s has given up: %s", self._name, self._describe(error))
        finally:
            self._is_over.set()

    def _open(self) -> None:
        try:
            self._persist(self._run.open)
        except Exception as error:
            self._refusal = error
            if not self._run.may_pass(error):
                with contextlib.suppress(Exception):
                    self._run.close(Ending.FAILED)
            raise
        finally:
            self._has_opened.set()

    def _send_until_end(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._is_ending.wait(PAUSE_SECONDS)
            while count := min(len(self._waiting), _MOST_AT_ONCE):
                self._send([self._waiting.popleft() for _ in range(count)])

    def _send(self, points: Sequence[Point]) -> None:
        try:
            self._persist(lambda: self._run.send(points))
        except Exception as error:
            if self._run.may_pass(error):
                raise
            if not self._has_refused_figures:
                logger.warning("%s's figures were refused: %s", self._name, self._describe(error))
            self._has_refused_figures = True
        else:
            self._sent += len(points)

    def _persist(self, call: Callable[[], None]) -> None:
        """Try until it succeeds, cannot succeed, or the fit has stopped waiting."""
        pause = PAUSE_SECONDS
        while True:
            try:
                return call()
            except Exception as error:
                if not self._run.may_pass(error):
                    raise
                if pause == PAUSE_SECONDS:
                    logger.warning("%s will try again: %s", self._name, self._describe(error))
                if self._is_overdue.wait(pause):
                    raise
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _describe(self, error: Exception) -> str:
        text, url = f"{type(error).__name__}: {error}", urls.parse(self._run.address)
        return url.hide_in(text) if url else text
