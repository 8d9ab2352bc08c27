"""Which batches have been dispatched, and which of them a committed round holds."""

import math
import sys
import time
from collections import deque
from dataclasses import dataclass, field

from paralleltrain.input.cursor import Batch
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.system.resources import available_memory

# Without workers of its own, the driver pauses to fetch their state: after the first of these
# seconds, and then ever more rarely, up to the second. A fetch may take only that part of the time.
_FIRST_SECONDS, _USUAL_SECONDS, _FETCHING_PART = 0.25, 5.0, 0.05
# The part of the free memory that uncommitted batches may take, and by how much they grow or shrink
# before that is measured again.
_MEMORY_PART, _BYTES_BETWEEN_LOOKS = 0.25, 1 << 26


@dataclass
class _Round:
    batches: list[Batch]
    nbytes: int
    reports: dict[int, MetricAccumulator] = field(default_factory=dict)
    #: If one worker has reported for all.
    total: MetricAccumulator | None = None


class InFlightRounds:
    """Keeps each dispatched batch until its round commits, so that it can be sent again.

    Args:
        has_one_reporter: Worker 0 reports the steps and the totals of the whole group.
    """

    def __init__(self, workers: int, has_one_reporter: bool) -> None:
        self._workers = workers
        #: For how many workers each report speaks.
        self.workers_per_report = workers if has_one_reporter else 1
        self._open: list[Batch] = []
        self._sealed: deque[_Round] = deque()
        #: The last committed round. Rounds are numbered from 1.
        self.committed = 0
        #: Of the sealed rounds' batches: now, at the last look at the free memory, and the limit.
        self._bytes, self._bytes_at_look, self._most_bytes = 0, 0, math.inf
        #: The last round for which a snapshot has been asked.
        self._asked = 0

    def dispatch(self, batches: list[Batch]) -> None:
        self._open += batches

    def seal(self) -> int:
        """End the open round, and return its number."""
        nbytes = sum([sys.getsizeof(each.content) for each in self._open])
        self._sealed.append(_Round(self._open, nbytes))
        self._open = []
        self._bytes += nbytes
        if abs(self._bytes - self._bytes_at_look) > _BYTES_BETWEEN_LOOKS:
            self._bytes_at_look, self._most_bytes = self._bytes, available_memory() * _MEMORY_PART
        return self.committed + len(self._sealed)

    def ask_for_snapshot(self) -> bool:
        """Whether the round just sealed must have one, as only a commit frees its batches."""
        if self._bytes <= self._most_bytes or self._asked > self.committed:
            return False
        self._asked = self.committed + len(self._sealed)
        return True

    def note(self, rank: int, number: int, totals: MetricAccumulator) -> None:
        """Note a worker's report of a round."""
        round = self._sealed[number - self.committed - 1]
        if self.workers_per_report == self._workers:
            round.total = totals
        else:
            round.reports[rank] = totals

    def note_unsent(self, rank: int, number: int, totals: MetricAccumulator) -> None:
        """A worker's own part in a round, for want of a report. The first to be noted counts."""
        if number > self.committed:
            self._sealed[number - self.committed - 1].reports.setdefault(rank, totals)

    def report(self, rank: int, number: int, totals: MetricAccumulator) -> MetricAccumulator | None:
        """Like `note`, but the last one commits the round, and gets its total."""
        self.note(rank, number, totals)
        round = self._sealed[number - self.committed - 1]
        if round.total is None and len(round.reports) < self._workers:
            return None
        return self._commit_next()

    def commit_through(self, number: int) -> list[MetricAccumulator]:
        """Commit rounds of which reports were lost with their workers, and return their totals."""
        return [self._commit_next() for _ in range(number - self.committed)]

    def withdraw(self) -> list[Batch]:
        """Forget the uncommitted batches, and return them in the order of the data."""
        batches = [batch for each in self._sealed for batch in each.batches] + self._open
        self._sealed.clear()
        self._open, self._bytes, self._asked = [], 0, 0
        return batches

    def _commit_next(self) -> MetricAccumulator:
        round = self._sealed.popleft()
        self.committed += 1
        self._bytes -= round.nbytes
        if round.total is not None:
            return round.total
        total = MetricAccumulator()
        for rank in sorted(round.reports):
            total.add(round.reports[rank])
        if len(round.reports) < self._workers:
            # The others stand in for a lost host. Parts of one batch all report the same means.
            for name, sums in total.sums.items():
                total.sums[name] = [each * self._workers / len(round.reports) for each in sums]
            total.batches = len(round.batches)
            total.samples = sum(batch.samples for batch in round.batches)
        return total


class UnfetchedRounds(InFlightRounds):
    """For a headless pool. Any host may be lost with its snapshots, so no report commits a round.

    The `Trainer` commits a segment's rounds together, once it has fetched the state after them.
    """

    def __init__(self, workers: int, has_one_reporter: bool) -> None:
        super().__init__(workers, has_one_reporter)
        self._seconds, self._began = _FIRST_SECONDS, 0.0

    def begin_segment(self) -> None:
        self._began = time.monotonic()

    def needs_fetch(self) -> bool:
        return self._bytes > self._most_bytes or time.monotonic() - self._began > self._seconds

    def note_fetch(self, seconds: float) -> None:
        self._seconds = max(min(2 * self._seconds, _USUAL_SECONDS), seconds / _FETCHING_PART)

    def report(self, rank: int, number: int, totals: MetricAccumulator) -> None:
        self.note(rank, number, totals)

    def withdraw_skipped(self) -> list[Batch]:
        """Like `withdraw`, but only for the rounds that the workers have not reported."""
        reported = [each for each in self._sealed if each.reports or each.total is not None]
        for _ in reported:
            self._sealed.popleft()
        batches = self.withdraw()
        self._sealed += reported
        self._bytes = sum(each.nbytes for each in reported)
        return batches
