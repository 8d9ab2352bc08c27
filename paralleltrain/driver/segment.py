"""A segment of training: from one moment when the workers are idle and agreed to the next."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from paralleltrain.diagnostics.timing import Timings
from paralleltrain.driver.balancing import Assigner
from paralleltrain.driver.dispatcher import Dispatcher
from paralleltrain.driver.in_flight import InFlightRounds
from paralleltrain.driver.schedule import Schedule
from paralleltrain.input.cursor import Cursor
from paralleltrain.launch.pool import Pool
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.protocol import messages
from paralleltrain.state.snapshots import SnapshotStore
from paralleltrain.system.interrupts import DeferredInterrupt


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
    #: Train nothing, and have the sync rule give up what it has held back.
    flushing: bool = False
    #: Those that the run has had, for a schedule by samples.
    samples_before: int = 0
    #: Which of the batches to time, and who gets each slot's Timings.
    timed: range = range(0)
    on_timings: Callable[[int, Timings], None] = lambda *_: None


class Rounds(NamedTuple):
    """Where rounds end, beside the end of the pass."""

    assigner: Assigner
    #: The steps that the first one holds already.
    head_start: int
    #: The batches that are left of a warm start.
    warm_left: float


class Segment:
    """Dispatches steps and round ends ahead of the workers, and books what they report."""

    def __init__(
        self,
        pool: Pool,
        stage: SnapshotStore,
        in_flight: InFlightRounds,
        schedule: Schedule,
        cursor: Cursor,
        orders: SegmentPlan,
        rounds: Rounds,
    ) -> None:
        self._pool = pool
        self._stage = stage
        self._in_flight = in_flight
        self._schedule = schedule
        self._cursor = cursor
        self._orders = orders
        self._rounds = rounds
        #: In batches.
        self._dispatched = 0
        self._in_round = rounds.head_start
        rounds.assigner.begin(rounds.head_start)
        self._pausing = False
        self._samples = 0
        self._dispatching = True
        self._manifests: dict[int, Any] = {}
        self._answers: dict[int, messages.SegmentResult] = {}

    def run(
        self, dispatcher: Dispatcher, interrupt: DeferredInterrupt
    ) -> list[messages.SegmentResult]:
        """Train, and return each slot's answer."""
        self._schedule.begin()
        self._pool.control_block.request_stop(False)
        if self._orders.flushing and self._dispatching:
            self._post_empty_round(flushing=True)
        while len(self._answers) < self._pool.size:
            interrupt.check()
            if self._orders.should_stop():
                # Workers vote on this at the end of each round, and skip what is dispatched beyond.
                self._pool.control_block.request_stop(True)
                self._finish(last=True)
            elif self._dispatched and (self._orders.should_pause() or self._pool.has_newcomers):
                self._pool.control_block.request_stop(True)
                self._pausing = True
                if not self._in_round:
                    self._finish(last=True)
            if self._dispatching:
                self._dispatch(dispatcher)
            for slot, reply in self._pool.exchange():
                self._handle(dispatcher, slot, *reply)
        return [self._answers[slot] for slot in sorted(self._answers)]

    def note_last_reports(self, replies: list[tuple[int, list[Any]]]) -> None:
        """Of a group that has been disbanded. The control block says which rounds they commit."""
        for slot, (kind, *fields) in replies:
            for number, report in fields[1] if kind == messages.PROGRESS else ():
                self._in_flight.note(slot, number, MetricAccumulator(*report[0]))

    def run_empty_round(self, dispatcher: Dispatcher, interrupt: DeferredInterrupt) -> None:
        """Agree on frozen tensors whose change came to light only after the last round."""
        if any(answer.thawed for answer in self._answers.values()):
            self._answers.clear()
            self._post_empty_round(flushing=False)
            self.run(dispatcher, interrupt)

    def _post_empty_round(self, flushing: bool) -> None:
        self._dispatching = False
        is_early = flushing and self._orders.is_checkpointed and not self._cursor.finished
        self._pool.post_to_all(messages.EndRound(self._in_flight.seal(), flushing, is_early))
        self._pool.post_to_all(messages.EndSegment(audit=False))

    def _dispatch(self, dispatcher: Dispatcher) -> None:
        orders, warm_left = self._orders, self._rounds.warm_left
        for step in dispatcher.steps(
            orders.max_batches - self._dispatched, orders.max_samples - self._samples
        ):
            self._in_flight.dispatch(step.batches)
            self._schedule.prepare(orders.samples_before + self._samples, step.samples)
            settings = self._schedule.dispatch(step.slots, len(step.batches), step.is_complete)
            dispatcher.post(step, settings, self._dispatched in orders.timed)
            self._dispatched += len(step.batches)
            self._in_round += 1
            self._samples += step.samples
            if (
                self._dispatched >= min(orders.max_batches, warm_left)
                or self._samples >= orders.max_samples
            ):
                return self._finish(last=True)
            if self._is_round_whole():
                self._pausing |= self._samples >= orders.pause_after_samples
                if self._pausing or self._dispatched >= orders.pause_after:
                    return self._finish(last=orders.is_checkpointed or self._cursor.finished)
                self._end_round()
        if self._cursor.finished:
            self._finish(last=True)

    def _is_round_whole(self) -> bool:
        return self._rounds.assigner.is_round_whole or self._dispatched >= self._rounds.warm_left

    def _end_round(self) -> None:
        if self._in_round:
            is_early = self._orders.is_checkpointed and not (
                self._is_round_whole() or self._cursor.finished
            )
            self._pool.post_to_all(messages.EndRound(self._in_flight.seal(), False, is_early))
            self._in_round = 0
            self._rounds.assigner.begin(0)

    def _finish(self, last: bool) -> None:
        if self._dispatching:
            self._dispatching = False
            self._end_round()
            self._pool.post_to_all(messages.EndSegment(audit=last))

    def _handle(self, dispatcher: Dispatcher, slot: int, kind: str, *fields: Any) -> None:
        if kind == messages.PROGRESS:
            dispatcher.note_done(fields[0])
            for number, (totals, steps, seconds) in fields[1]:
                self._rounds.assigner.note(slot, steps, seconds)
                if total := self._in_flight.report(slot, number, MetricAccumulator(*totals)):
                    self._schedule.commit(total.batches)
                    self._stage.retire_before(number)
                    self._orders.on_round(total)
        elif kind == messages.MANIFEST:
            self._manifests[slot] = fields[1]
            if len(self._manifests) == self._pool.size:
                manifests = [self._manifests.pop(each) for each in sorted(self._manifests)]
                self._pool.post_to_all(messages.Relayout(self._stage.lay_out(manifests, fields[0])))
        elif kind == messages.DONE:
            answer = self._answers[slot] = messages.SegmentResult(*fields[0])
            if answer.timings is not None:
                self._orders.on_timings(slot, Timings(*answer.timings))
