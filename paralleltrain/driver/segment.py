"""A segment of training: from one moment when the workers are idle and agreed to the next."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from paralleltrain.diagnostics.timing import Timings
from paralleltrain.driver.assignment import RoundRobin
from paralleltrain.driver.dispatcher import Dispatcher
from paralleltrain.driver.in_flight import InFlightRounds
from paralleltrain.driver.schedule import Schedule
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.protocol import messages
from paralleltrain.state.snapshots import SnapshotStore
from paralleltrain.system.signals import DeferredSignals


@dataclass(frozen=True)
class SegmentPlan:
    """How far to train, at most to the end of the pass, and whom to tell."""

    max_batches: float
    max_samples: float
    should_stop: Callable[[], bool]
    #: Gets each round as it commits, while the workers go on.
    on_round: Callable[[MetricAccumulator], None]
    #: Return at the first round's end past so many batches or samples, or once this says so. Unlike
    #: a limit or a stop, a pause never cuts a round short, and so leaves the bits alone.
    pause_after: float = math.inf
    pause_after_samples: float = math.inf
    should_pause: Callable[[], bool] = lambda: False
    #: Checkpoints are taken, and need the state from before a round that ends early.
    is_checkpointed: bool = False
    #: `on_round` changes nothing that the next steps read, so those may be taken before it.
    may_report_late: bool = True
    #: Train nothing, and have the strategy give up what it has held back.
    is_flush: bool = False
    #: Those that the run has had, for a schedule by samples.
    samples_before: int = 0
    #: About how many the call will train before user code may change the data; 0 if unknown.
    expected_batches: float = 0
    #: Which of the batches to time, and who gets each worker's Timings.
    timed: range = range(0)
    on_timings: Callable[[int, Timings], None] = lambda *_: None


class RoundLengths(NamedTuple):
    """Where rounds end, beside the end of the pass."""

    assigner: RoundRobin
    #: The steps that the first one holds already.
    head_start: int
    #: The batches that are left of a warm start.
    warm_left: float


class Segment:
    """Dispatches steps and round ends ahead of the workers, and books what they report."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        store: SnapshotStore,
        in_flight: InFlightRounds,
        schedule: Schedule,
        plan: SegmentPlan,
        lengths: RoundLengths,
        on_round: Callable[[MetricAccumulator], None],
    ) -> None:
        self._dispatcher, self._pool, self._cursor = dispatcher, dispatcher.pool, dispatcher.cursor
        self._store = store
        self._in_flight = in_flight
        self._schedule = schedule
        self._plan = plan
        self._lengths = lengths
        self._on_round = on_round
        #: In batches.
        self._dispatched = 0
        self._in_round = lengths.head_start
        lengths.assigner.begin(lengths.head_start)
        self._pausing = False
        self._samples = 0
        self._dispatching = True
        self._manifests: dict[int, Any] = {}
        self._results: dict[int, messages.SegmentResult] = {}

    def run(self, interrupt: DeferredSignals) -> list[messages.SegmentResult]:
        """Train, and return each worker's result."""
        if self._dispatching:
            self._schedule.begin()
        self._pool.request_stop(False)
        if self._plan.is_flush and self._dispatching:
            self._post_empty_round(is_flush=True)
        while len(self._results) < self._pool.size:
            interrupt.check()
            if self._plan.should_stop():
                # Workers vote on this at the end of each round, and skip what is dispatched beyond.
                self._pool.request_stop(True)
                self._finish(last=True)
            elif self._dispatched and (self._plan.should_pause() or self._pool.has_joining_workers):
                self._pool.request_stop(True)
                self._pausing = True
                if not self._in_round:
                    self._finish(last=True)
            if self._dispatching:
                self._dispatch()
            for rank, reply in self._pool.exchange():
                self._handle(rank, *reply)
        return [self._results[rank] for rank in sorted(self._results)]

    def note_last_reports(self, replies: list[tuple[int, list[Any]]]) -> None:
        """Of a group that has been disbanded. The control block says which rounds they commit."""
        for rank, (kind, *fields) in replies:
            for number, report in fields[1] if kind == messages.PROGRESS else ():
                self._in_flight.note(rank, number, MetricAccumulator(*report[0]))
            for number, totals in fields[0] if kind == messages.RECENT_ROUNDS else ():
                self._in_flight.note_unsent(rank, number, MetricAccumulator(*totals))

    def run_empty_round(self, interrupt: DeferredSignals) -> None:
        """Agree on frozen tensors whose change was found only after the last round."""
        if any(result.needs_round for result in self._results.values()):
            self._results.clear()
            self._post_empty_round(is_flush=False)
            self.run(interrupt)

    def _post_empty_round(self, is_flush: bool) -> None:
        self._dispatching = False
        is_early = is_flush and self._plan.is_checkpointed and not self._cursor.finished
        self._pool.post_to_all(messages.EndRound(self._in_flight.seal(), is_flush, is_early))
        self._pool.post_to_all(messages.EndSegment(audit=False))

    def _dispatch(self) -> None:
        plan, warm_left = self._plan, self._lengths.warm_left
        for step in self._dispatcher.steps(
            plan.max_batches - self._dispatched, plan.max_samples - self._samples
        ):
            self._in_flight.dispatch(step.batches)
            self._schedule.prepare(plan.samples_before + self._samples, step.samples)
            settings = self._schedule.dispatch(step.rank, len(step.batches), step.is_complete)
            self._dispatcher.post(step, settings, self._dispatched in plan.timed)
            self._dispatched += len(step.batches)
            self._in_round += 1
            self._samples += step.samples
            if (
                self._dispatched >= min(plan.max_batches, warm_left)
                or self._samples >= plan.max_samples
            ):
                return self._finish(last=True)
            if self._is_round_whole():
                self._pausing |= self._samples >= plan.pause_after_samples
                if self._pausing or self._dispatched >= plan.pause_after:
                    return self._finish(last=plan.is_checkpointed or self._cursor.finished)
                self._end_round()
        if self._cursor.finished:
            self._finish(last=True)

    def _is_round_whole(self) -> bool:
        return self._lengths.assigner.is_round_whole or self._dispatched >= self._lengths.warm_left

    def _end_round(self) -> None:
        if self._in_round:
            is_early = self._plan.is_checkpointed and not (
                self._is_round_whole() or self._cursor.finished
            )
            number, needs_snapshot = self._in_flight.seal(), self._in_flight.ask_for_snapshot()
            self._pool.post_to_all(messages.EndRound(number, False, is_early, needs_snapshot))
            self._in_round = 0
            self._lengths.assigner.begin(0)

    def _finish(self, last: bool) -> None:
        if self._dispatching:
            self._dispatching = False
            self._end_round()
            self._pool.post_to_all(messages.EndSegment(audit=last))

    def _handle(self, rank: int, kind: str, *fields: Any) -> None:
        if kind == messages.PROGRESS:
            self._dispatcher.note_done(fields[0] * self._in_flight.workers_per_report)
            for number, (totals, steps, seconds) in fields[1]:
                self._lengths.assigner.note(rank, steps, seconds)
                if total := self._in_flight.report(rank, number, MetricAccumulator(*totals)):
                    self._schedule.commit(total.batches)
                    self._store.retire_before(number)
                    self._on_round(total)
        elif kind == messages.MANIFEST:
            self._manifests[rank] = fields[1]
            if len(self._manifests) == self._pool.size:
                manifests = [self._manifests.pop(each) for each in sorted(self._manifests)]
                self._pool.post_to_all(messages.Relayout(self._store.lay_out(manifests, fields[0])))
        elif kind == messages.DONE:
            result = self._results[rank] = messages.SegmentResult(*fields[0])
            if result.timings is not None:
                self._plan.on_timings(rank, Timings(*result.timings))
