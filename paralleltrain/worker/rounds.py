"""A worker's part in each round's end: the vote, the strategy's exchange, and the snapshot."""

import contextlib
import dataclasses
import itertools
import struct
import time
from collections import deque
from typing import Any

from paralleltrain.diagnostics.timing import Phase
from paralleltrain.job.ema import AverageUpdates
from paralleltrain.job.job import Job
from paralleltrain.metrics.accumulator import LateAccumulator, MetricAccumulator
from paralleltrain.protocol.control_block import MOST_REPORT_BYTES, MOST_ROUNDS_PER_SNAPSHOT
from paralleltrain.protocol.messages import RECENT_ROUNDS, EndRound
from paralleltrain.serialization import wire
from paralleltrain.state.layout import SnapshotId
from paralleltrain.state.model_state import REPLICA, STRATEGY, only
from paralleltrain.state.per_worker import OpenRound
from paralleltrain.sync.flat_buffers import Contribution
from paralleltrain.sync.mean import nested_mean
from paralleltrain.worker.connection import DriverConnection
from paralleltrain.worker.embeddings.tables import Tables
from paralleltrain.worker.flat_state import FlatState
from paralleltrain.worker.inputs import StepInputs
from paralleltrain.worker.splitting.late_rounds import MOST_STEPS_AHEAD, LateRounds, direct_group
from paralleltrain.worker.staged_state import StagedState
from paralleltrain.worker.strategies.averaging import Averaging
from paralleltrain.worker.strategies.base import RoundEnd, Strategy

# Where snapshots are by vote: the part of the time that they may take, and the least and the most
# seconds between two. On a device, each also lets the queue of work run dry.
_PACE, _PACE_ON_DEVICE = (0.02, 0.0, 5.0), (0.01, 1.0, 30.0)
# Whatever the budget, at most one in so many of the rounds so far may lack a snapshot.
_AT_RISK = 8
#: What each worker tells the others at a round's end: its steps, their weight, and its votes.
_HEADER = struct.Struct("<qdB")
#: One worker's vote carries each of these, and each brings a snapshot.
_NEW_LAYOUT, _STOP, _SNAPSHOT = 1, 2, 4
#: The optimizers have state that no flat buffer holds, and that is to be averaged.
_IRREGULAR = 8
# More rounds than worker 0 can have had to report when it dies.
_RECENT = 2 * MOST_ROUNDS_PER_SNAPSHOT
_NOTHING = contextlib.nullcontext()


class Rounds:
    def __init__(
        self,
        strategy: Strategy,
        state: FlatState,
        tables: Tables,
        connection: DriverConnection,
        job: Job,
    ) -> None:
        self._average, self._shares_steps = None, job.splitter is not None
        if job.ema is not None:
            self._average = AverageUpdates(job.ema, job.model, strategy.shared_weights)
        self._strategy = strategy
        self._state = state
        self._tables = tables
        self._connection = connection
        self._collective = strategy.context.collective
        self._status, self._timer = strategy.context.status, strategy.context.timer
        self._count = self._inspections = 0
        self._staged = state if isinstance(state, StagedState) else None
        is_apart = strategy.private_optimizer or strategy.are_replicas_equal
        self._averages_optimizers = self._collective.size > 1 and not is_apart
        #: By the clock, and by the count of rounds.
        self._snapshot_due, self._snapshot_due_at = 0.0, 0
        #: Rounds that have ended, and are reported once they or a later one have a snapshot.
        self._unreported: dict[int, list[Any]] = {}
        #: In the synchronous mode, totals go with the votes, and worker 0 reports their sum.
        self._reports_as_one = strategy.context.memory is not None and self._collective.size > 1
        self._recent: deque[tuple[int, MetricAccumulator]] = deque(maxlen=_RECENT)
        context = strategy.context
        is_late = context.memory is not None and direct_group(context) is not None
        self._late = LateRounds(context) if is_late else None
        is_on_cpu = context.model_device.type == "cpu"
        self._new_totals = MetricAccumulator if is_on_cpu else LateAccumulator
        self._suspect: int | None = None
        self._was_finite = True
        #: When the current one began, and what this worker has trained in it.
        self.began: float | None = None
        self.totals = self._new_totals()
        self.contribution = Contribution(0, 0.0)
        #: Spent on its steps, with loading their batches.
        self.busy_seconds = 0.0
        #: The workers have agreed to stop, and skip what has been dispatched beyond that round.
        self.stopped = False
        #: An encoded OpenRound, if one has ended early.
        self.open_round: bytes | None = None

    @property
    def suspect(self) -> int | None:
        """The position of the batch to blame, should the weights not be finite."""
        return self._late.suspect if self._late else self._suspect

    def count_step(self, inputs: StepInputs, weight: Any) -> None:
        """On a device, its weight and its loss are read by the end of the round at the latest."""
        position = inputs.position if inputs.batches == 1 else None
        if self._late is not None:
            self._count_step(position, weight)
            return
        self.totals.when_read(self._count_step, position, weight)
        self.totals.settle(ahead=MOST_STEPS_AHEAD * (inputs.batches + 1))

    def _count_step(self, position: int | None, weight: float) -> None:
        steps, so_far = self.contribution
        self.contribution = Contribution(steps + 1, so_far + weight)
        if self._was_finite:
            self._was_finite = self.totals.has_finite_loss
            self._suspect = None if steps and self._was_finite else position

    def end(self, command: EndRound, are_finite: bool) -> None:
        """`are_finite` says that the last step has already checked every weight."""
        strategy, state, status = self._strategy, self._state, self._status
        began = self.began or time.perf_counter()
        if (late := self._late) is None:
            self.totals.settle()
        strategy.note_totals(self.totals)
        has_joined = strategy.join()
        strategy.synchronize()
        # A step that some workers took without a batch cannot be taken up again.
        if command.is_early and not has_joined:
            self._keep_open_round()
        self._tables.end_round(command.number, self.contribution.weight, self.totals)
        if late is None:
            report = self._keep_report(command.number, self.totals)
        else:
            late.add(command.number, self.totals, self._suspect)
            report = b""
        strategy.before_exchange(self.contribution.steps)
        contributions, votes, reports = self._vote(command, are_finite, report)
        bytes_before = self.totals.bytes_sent
        if votes & _IRREGULAR:
            self._average_irregular(contributions)
        half, votes = status.free_half, votes & ~_IRREGULAR
        settled = self._settle(late) if late and votes else []
        owned, others = state.flat_buffers(half)
        round = RoundEnd(
            self._collective, contributions, owned, others, half, command.is_flush, self.totals
        )
        # A new layout may bring a dtype whose kernel has yet to be compiled.
        with status.loading() if votes & _NEW_LAYOUT else _NOTHING:
            has_snapshot = self._exchange(round, SnapshotId(command.number, half), bool(votes))
        self.stopped = bool(votes & _STOP)
        self._close_totals(began)
        if late is not None:
            self._report_late(settled)
        elif not self._reports_as_one:
            self._report(command.number, self.totals, has_snapshot)
        elif self._collective.rank == 0:
            self._report(command.number, self._sum_of(reports, bytes_before), has_snapshot)
        self.totals, self.contribution = self._new_totals(), Contribution(0, 0.0)
        self.busy_seconds, self._suspect, self._was_finite = 0.0, None, True
        strategy.after_exchange(round)

    def send_recent(self) -> None:
        """On leaving the group: its own part in rounds that worker 0 may not have reported."""
        if self._recent:
            rounds = [[number, totals.to_wire()] for number, totals in self._recent]
            self._connection.send(RECENT_ROUNDS, rounds)

    def _settle(self, late: LateRounds) -> list[tuple[int, MetricAccumulator]]:
        """Before a snapshot."""
        settled = late.settle()
        for number, totals in settled:
            self._keep_report(number, totals)
        return settled

    def _report_late(self, settled: list[tuple[int, MetricAccumulator]]) -> None:
        """They have a snapshot now."""
        if not settled:
            return
        gathered = self._collective.all_gather(wire.encode([own.to_wire() for _, own in settled]))
        if self._collective.rank == 0:
            for (number, _), *parts in zip(settled, *map(wire.decode, gathered), strict=True):
                total = MetricAccumulator()
                for each in parts:
                    total.add(MetricAccumulator(*each))
                self._connection.add_result(number, [total.to_wire(), 1, total.seconds])

    def _keep_report(self, number: int, totals: MetricAccumulator) -> bytes:
        """Returns what goes with this worker's vote."""
        if self._reports_as_one:
            if self._late is None:
                self._count_bytes()
            self._recent.append((number, totals))
        report = whole = wire.encode(totals.to_wire())
        if len(report) > MOST_REPORT_BYTES:
            sums = {name: each for name, each in totals.sums.items() if name == "loss"}
            report = wire.encode(dataclasses.replace(totals, sums=sums, sharing={}).to_wire())
        self._status.keep_report(number, report)
        return whole if self._reports_as_one else b""

    def _keep_open_round(self) -> None:
        values, changed = self._state.unfrozen()
        own = self._strategy.state_dict()
        values |= {key: each for key, each in own.items() if key[:2] != (STRATEGY, REPLICA)}
        values |= self._tables.open_round()
        if self._averages_optimizers:
            values |= self._strategy.context.state.irregular_state()
        self.open_round = wire.encode(list(OpenRound(*self.contribution, values, changed)))

    def _vote(
        self, command: EndRound, are_finite: bool, report: bytes
    ) -> tuple[list[Contribution], int, list[tuple[bytes, int]]]:
        """Collect this worker's state, and wait for all workers' contributions and votes.

        Their reports come in rank order, each with the number of neighbours that have sent it.
        """
        state, collective = self._state, self._collective
        self._count += 1
        is_outdated = self._staged is None and self._inspect(are_finite)
        votes = is_outdated * _NEW_LAYOUT | self._wants_snapshot(command) * _SNAPSHOT
        votes |= self._status.stop_requested * _STOP
        if self._averages_optimizers and self._strategy.context.state.had_irregular_state:
            votes |= _IRREGULAR
        self._timer.switch(Phase.WAITING)
        headers = collective.all_gather(_HEADER.pack(*self.contribution, votes) + report)
        self._timer.switch(Phase.EXCHANGE)
        contributions, reports = [], []
        # Workers with equal parts of a batch say the same, so there are few runs however many.
        for header, run in itertools.groupby(headers):
            (steps, weight, voted), count = _HEADER.unpack_from(header), len(list(run))
            contributions += [Contribution(steps, weight)] * count
            reports.append((header[_HEADER.size :], count))
            votes |= voted
        if self._staged is not None and votes:
            own = b"outdated" * self._inspect(are_finite)
            votes |= any(collective.all_gather(own)) * _NEW_LAYOUT
        if votes & _NEW_LAYOUT:
            manifest = state.manifest(only(self._strategy.state_dict(), STRATEGY))
            state.adopt(self._connection.request_layout(command.number, manifest))
            self._tables.forget_snapshots()
            self._collect(are_finite)
            collective.all_gather(b"")
        return contributions, votes, reports

    def _inspect(self, are_finite: bool) -> bool:
        """Return whether the state needs a new layout, and otherwise collect it."""
        self._inspections += 1
        if self._inspections.bit_count() == 1:  # Ever more rarely, as an audit reads every value.
            self._state.audit()
        if self._inspections == 1:  # And as a segment ends: tables are large.
            self._tables.audit()
        if not (is_outdated := self._state.needs_layout()):
            self._collect(are_finite)
        return is_outdated

    def _wants_snapshot(self, command: EndRound) -> bool:
        if command.needs_snapshot or self._count >= self._snapshot_due_at:
            return True
        if time.perf_counter() >= self._snapshot_due or self._tables.needs_every_snapshot:
            return True
        if self._state.is_on_device:  # It is worth waiting to see whether this is the last round.
            self._timer.switch(Phase.DATA)
            return not self._connection.expects_round(self._snapshot_due)
        # Unless the next round has been dispatched, it may be long in coming, or never come.
        is_at_risk = len(self._unreported) + 1 >= self._count // _AT_RISK
        return is_at_risk or not self._connection.rounds_waiting

    def _average_irregular(self, contributions: list[Contribution]) -> None:
        state = self._strategy.context.state
        gathered = self._collective.all_gather(wire.encode(state.irregular_state()))
        state.set_local_state(nested_mean(list(map(wire.decode, gathered)), contributions))

    def _collect(self, are_finite: bool) -> None:
        self._state.collect()
        rows = self._tables.changed_rows()
        if self._late is not None:  # It has the device check all else.
            return self._strategy.context.finite.check_weights(rows)
        self._strategy.context.finite.check_buffers(self._state.buffer_flat_buffers)
        if not are_finite:
            self._strategy.context.finite.check_weights(self._state.parameter_flat_buffers + rows)

    def _exchange(self, round: RoundEnd, snapshot: SnapshotId, is_voted: bool) -> bool:
        """Bring the replicas into step, and return whether the round now has a snapshot."""
        strategy, state = self._strategy, self._state
        self._tables.average(state.row_entries, round.contributions)
        # A moving average follows the exchange. Only shared weights are stepped after that.
        is_last = self._average is None or strategy.shares_weights
        if strategy.snapshots_in_exchange and is_last and not state.is_on_device:
            self._update_average(round)
            self._stage_own(snapshot.half)
            strategy.end_round(round)
            self._status.commit(snapshot, for_all=True)
            state.publish()
            return True
        strategy.end_round(round)
        state.publish()
        self._update_average(round)
        if is_voted:
            self._take_snapshot(round, snapshot)
        return is_voted

    def _update_average(self, round: RoundEnd) -> None:
        """Every worker moves it towards the agreed weights, so it needs no exchange."""
        if self._average is None:
            return
        strategy, steps, agreed = self._strategy, [each.steps for each in round.contributions], None
        if round.owned and isinstance(strategy, Averaging):
            agreed = self._state.cut_up(strategy.agreed_weights(round))
        with self._timer.during(Phase.OPTIMIZER):
            round.ema_share = self._average(
                max(steps) if self._shares_steps else sum(steps), agreed
            )

    def _take_snapshot(self, round: RoundEnd, snapshot: SnapshotId) -> None:
        began = time.perf_counter()
        self._stage_own(snapshot.half)
        self._state.stage_strategy(self._strategy.state_dict(), snapshot.half)
        if self._staged is not None:
            round.checksum = self._staged.stage(snapshot.half)
        self._strategy.snapshot(round)
        self._collective.on_device.confirm()
        self._status.commit(snapshot, for_all=False)
        if self._reports_as_one:  # The driver takes the one report to mean that all have committed.
            self._collective.all_gather(b"")
        now = time.perf_counter()
        budget, least, most = _PACE_ON_DEVICE if self._state.is_on_device else _PACE
        self._snapshot_due = now + min(max((now - began) / budget, least), most)
        self._snapshot_due_at = self._count + MOST_ROUNDS_PER_SNAPSHOT

    def _stage_own(self, half: int) -> None:
        self._state.stage_private(half)
        if self._average is not None:
            self._state.stage_averages(half)
        self._tables.write_snapshot(self._state.row_entries, half)

    def _count_bytes(self) -> None:
        self.totals.bytes_sent += self._collective.bytes_sent
        self._collective.bytes_sent = 0

    def _close_totals(self, began: float) -> None:
        # Otherwise the bytes since the vote go with the next one.
        if self._late or not self._reports_as_one:
            self._count_bytes()
        self.began = time.perf_counter()
        self.totals.seconds = self.began - began if self._collective.rank == 0 else 0.0

    def _sum_of(self, reports: list[tuple[bytes, int]], bytes_before: int) -> MetricAccumulator:
        total = MetricAccumulator(seconds=self.totals.seconds)
        for report, count in reports:
            total.add_copies(MetricAccumulator(*wire.decode(report)), count)
        # What the strategy has added since the vote is the same on every worker.
        total.bytes_sent += (self.totals.bytes_sent - bytes_before) * self._collective.size
        return total

    def _report(self, number: int, totals: MetricAccumulator, has_snapshot: bool) -> None:
        self._unreported[number] = [totals.to_wire(), self.contribution.steps, self.busy_seconds]
        if has_snapshot:
            for each, report in self._unreported.items():
                self._connection.add_result(each, report)
            self._unreported.clear()
