"""The workers that one call has lost, and how many it may."""

import collections
import logging
from typing import NamedTuple

from paralleltrain.errors import DataError, DivergedError, WorkerError
from paralleltrain.launch.processes import SEE_OUTPUT
from paralleltrain.protocol import messages

logger = logging.getLogger("paralleltrain")


class WorkerLostError(Exception):
    """A member of the group has gone, and the rest can go on without it. Users never see this."""


class _Death(NamedTuple):
    rank: int
    message: str
    position: int | None
    advice: str


class FailureBudget:
    """Allows `most` deaths with no progress between them. Its length counts all."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._count = self._since_progress = 0
        self._unsettled: list[_Death] = []
        self._pass: object = None
        #: A batch comes again within a pass only if it has not been trained, whatever others were.
        self._at_batch = collections.Counter[int]()

    def __len__(self) -> int:
        return self._count

    def add(
        self, rank: int, what_happened: str, position: int | None = None, advice: str = ""
    ) -> None:
        """Raises WorkerError if it is one too many even if the group has made progress."""
        self._count += 1
        message = f"{what_happened}{_at(position)}.{advice}"
        self._unsettled.append(_Death(rank, message, position, advice))
        if len(self._unsettled) > self._most:
            self._since_progress = 0
            self.settle()

    def note_progress(self, in_pass: object) -> None:
        """Batches have been done for good, before any death that is yet to be settled."""
        self._since_progress = 0
        if in_pass != self._pass:
            self._pass = in_pass
            self._at_batch.clear()

    def settle(self) -> None:
        """Once the group's last rounds have been counted. Raises WorkerError for one too many."""
        while self._unsettled:
            rank, message, position, advice = self._unsettled.pop(0)
            self._since_progress += 1
            self._at_batch.update([] if position is None else [position])
            repeats = 0 if position is None else self._at_batch[position]
            if max(self._since_progress, repeats) <= self._most:
                logger.warning("%s Going on from the last completed round.", message)
                continue
            if repeats > 1:
                message += f" Batch {position} has now ended {repeats} workers: check its data."
            elif advice != SEE_OUTPUT:
                message += f" That is one more than max_worker_failures, which is {self._most}."
            raise WorkerError(message, rank)


def reported_failure(
    rank: int, name: str, summary: str, traceback: str, cause: str, position: int | None
) -> Exception:
    """For a worker's FAILED."""
    if cause == messages.BAD_DATA:
        return DataError(f"{summary} ({name}{_at(position)}.)")
    kind = DivergedError if cause == messages.DIVERGED else WorkerError
    return kind(f"{name} failed{_at(position)}: {summary}", rank, traceback)


def _at(position: int | None) -> str:
    return "" if position is None else f" at batch {position}"
