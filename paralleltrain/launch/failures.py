"""The workers that one call has lost, and how many it may."""

import logging

from paralleltrain.errors import DataError, DivergedError, WorkerError
from paralleltrain.launch.processes import SEE_OUTPUT
from paralleltrain.protocol import messages

logger = logging.getLogger("paralleltrain")


class WorkerLostError(Exception):
    """A member of the group has gone, and the rest can go on without it. Users never see this."""


class FailureBudget:
    def __init__(self, most: int) -> None:
        self._most = most
        self._positions: list[int | None] = []

    def __len__(self) -> int:
        return len(self._positions)

    def add(
        self, rank: int, what_happened: str, position: int | None = None, advice: str = ""
    ) -> None:
        """Raises WorkerError for one too many."""
        message = f"{what_happened}{_at(position)}.{advice}"
        if len(self) < self._most:
            self._positions.append(position)
            logger.warning("%s Going on from the last completed round.", message)
            return
        if position is not None and (earlier := self._positions.count(position)):
            message += f" Batch {position} has now ended {earlier + 1} workers: check its data."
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
