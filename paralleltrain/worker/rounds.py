"""A worker's part in each round's end: the vote, the strategy's exchange, and the snapshot."""

import contextlib
import dataclasses
import struct
import time
from typing import Any

from paralleltrain.diagnostics.timing import Phase
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.protocol.control_block import MOST_REPORT_BYTES
from paralleltrain.protocol.messages import EndRound
from paralleltrain.serialization import wire
from paralleltrain.state.layout import SnapshotId
from paralleltrain.state.model_state import REPLICA, STRATEGY, only
from paralleltrain.state.per_worker import OpenRound
from paralleltrain.sync.flat_buffers import Contribution
from paralleltrain.sync.mean import nested_mean
from paralleltrain.worker.connection import DriverConnection
from paralleltrain.worker.embeddings.tables import Tables
from paralleltrain.worker.flat_state import FlatState
from paralleltrain.worker.strategies.base import RoundEnd, Strategy

# The part of the time that snapshots may take, where they are by vote.
_SNAPSHOT_BUDGET = 0.02
_MOST_SECONDS_BETWEEN_SNAPSHOTS = 5.0
# Whatever the budget, at most one in so many of the rounds so far may lack a snapshot.
_AT_RISK = 8
#: What each worker tells the others at a round's end: its steps, their weight, and its votes.
_HEADER = struct.Struct("<qdB")
#: One worker's vote carries each of these, and each brings a snapshot.
_NEW_LAYOUT, _STOP, _SNAPSHOT = 1, 2, 4
#: The optimizers have state that no flat buffer holds, and that is to be averaged.
_IRREGULAR = 8
_NOTHING = contextlib.nullcontext()


class Rounds:
    def __init__(
        self, strategy: Strategy, state: FlatState, tables: Tables, connection: DriverConnection
    ) -> None:
        self._strategy = strategy
        self._state = state
        self._tables = tables
        self._connection = connection
        self._collective = strategy.context.collective
        self._status, self._timer = strategy.context.status, strategy.context.timer
        self._count = 0
        is_apart = strategy.private_optimizer or strategy.are_replicas_equal
        self._averages_optimizers = self._collective.size > 1 and not is_apart
        self._snapshot_due = 0.0
        #: Rounds that have ended, and are reported once they or a later one have a snapshot.
        self._unreported: dict[int, list[Any]] = {}
        #: When the current one began, and what this worker has trained in it.
        self.began: float | None = None
        self.totals = MetricAccumulator()
        self.contribution = Contribution(0, 0.0)
        #: Spent on its steps, with loading their batches.
        self.busy_seconds = 0.0
        #: The workers have agreed to stop, and skip what has been dispatched beyond that round.
        self.stopped = False
        #: An encoded OpenRound, if one has ended early.
        self.open_round: bytes | None = None

    def end(self, command: EndRound, are_finite: bool) -> None:
        """`are_finite` says that the last step has already checked every weight."""
        strategy, state, status = self._strategy, self._state, self._status
        began = self.began or time.perf_counter()
        has_joined = strategy.join()
        strategy.synchronize()
        # A step that some workers took without a batch cannot be taken up again.
        if command.is_early and not has_joined:
            self._keep_open_round()
        self._tables.end_round(command.number, self.contribution.weight, self.totals)
        self._keep_report(command.number)
        strategy.before_exchange()
        contributions, votes = self._vote(command.number, are_finite)
        if votes & _IRREGULAR:
            self._average_irregular(contributions)
        half, votes = status.free_half, votes & ~_IRREGULAR
        owned, others = state.flat_buffers(half)
        round = RoundEnd(
            self._collective, contributions, owned, others, half, command.is_flush, self.totals
        )
        # A new layout may bring a dtype whose kernel has yet to be compiled.
        with status.loading() if votes & _NEW_LAYOUT else _NOTHING:
            has_snapshot = self._exchange(round, SnapshotId(command.number, half), bool(votes))
        self.stopped = bool(votes & _STOP)
        self._report(command.number, began, has_snapshot)
        strategy.after_exchange(round)

    def _keep_report(self, number: int) -> None:
        totals = self.totals
        if len(report := wire.encode(totals.to_wire())) > MOST_REPORT_BYTES:
            sums = {name: each for name, each in totals.sums.items() if name == "loss"}
            report = wire.encode(dataclasses.replace(totals, sums=sums, sharing={}).to_wire())
        self._status.keep_report(number, report)

    def _keep_open_round(self) -> None:
        values, changed = self._state.unfrozen()
        own = self._strategy.state_dict()
        values |= {key: each for key, each in own.items() if key[:2] != (STRATEGY, REPLICA)}
        values |= self._tables.open_round()
        if self._averages_optimizers:
            values |= self._strategy.context.state.irregular_state()
        self.open_round = wire.encode(list(OpenRound(*self.contribution, values, changed)))

    def _vote(self, number: int, are_finite: bool) -> tuple[list[Contribution], int]:
        """Collect this worker's state, and wait for all workers' contributions and votes."""
        state, collective = self._state, self._collective
        self._count += 1
        if self._count.bit_count() == 1:  # Ever more rarely, as an audit reads every value.
            state.audit()
        if self._count == 1:  # And as a segment ends: tables are large.
            self._tables.audit()
        if not (is_outdated := state.needs_layout()):
            self._collect(are_finite)
        # Unless the next round has been dispatched, it may be long in coming, or never come.
        wants_snapshot = (
            not self._connection.rounds_waiting
            or time.perf_counter() >= self._snapshot_due
            or self._tables.needs_every_snapshot
            or (len(self._unreported) + 1 >= self._count // _AT_RISK and not state.is_on_device)
        )
        votes = is_outdated * _NEW_LAYOUT | wants_snapshot * _SNAPSHOT
        votes |= self._status.stop_requested * _STOP
        if self._averages_optimizers and self._strategy.context.state.had_irregular_state:
            votes |= _IRREGULAR
        self._timer.switch(Phase.WAITING)
        headers = collective.all_gather(_HEADER.pack(*self.contribution, votes))
        self._timer.switch(Phase.EXCHANGE)
        contributions = []
        for steps, weight, voted in map(_HEADER.unpack, headers):
            contributions.append(Contribution(steps, weight))
            votes |= voted
        if votes & _NEW_LAYOUT:
            manifest = state.manifest(only(self._strategy.state_dict(), STRATEGY))
            state.adopt(self._connection.request_layout(number, manifest))
            self._tables.forget_snapshots()
            self._collect(are_finite)
            collective.all_gather(b"")
        return contributions, votes

    def _average_irregular(self, contributions: list[Contribution]) -> None:
        state = self._strategy.context.state
        gathered = self._collective.all_gather(wire.encode(state.irregular_state()))
        state.set_local_state(nested_mean(list(map(wire.decode, gathered)), contributions))

    def _collect(self, are_finite: bool) -> None:
        self._state.collect()
        rows = self._tables.changed_rows()
        self._strategy.context.finite.check_buffers(self._state.buffer_flat_buffers)
        if not are_finite:
            self._strategy.context.finite.check_weights(self._state.parameter_flat_buffers + rows)

    def _exchange(self, round: RoundEnd, snapshot: SnapshotId, is_voted: bool) -> bool:
        """Bring the replicas into step, and return whether the round now has a snapshot."""
        strategy, state = self._strategy, self._state
        self._tables.average(state.row_entries, round.contributions)
        if strategy.snapshots_in_exchange and not state.is_on_device:
            self._stage_own(snapshot.half)
            strategy.end_round(round)
            self._status.commit(snapshot, for_all=True)
            state.publish()
            return True
        strategy.end_round(round)
        state.publish()
        if is_voted:
            self._take_snapshot(round, snapshot)
        return is_voted

    def _take_snapshot(self, round: RoundEnd, snapshot: SnapshotId) -> None:
        began = time.perf_counter()
        self._stage_own(snapshot.half)
        self._state.stage_strategy(self._strategy.state_dict(), snapshot.half)
        self._strategy.snapshot(round)
        self._status.commit(snapshot, for_all=False)
        now = time.perf_counter()
        wait = min((now - began) / _SNAPSHOT_BUDGET, _MOST_SECONDS_BETWEEN_SNAPSHOTS)
        self._snapshot_due = now + wait

    def _stage_own(self, half: int) -> None:
        self._state.stage_private(half)
        self._tables.write_snapshot(self._state.row_entries, half)

    def _report(self, number: int, began: float, has_snapshot: bool) -> None:
        collective, totals = self._collective, self.totals
        totals.bytes_sent, collective.bytes_sent = totals.bytes_sent + collective.bytes_sent, 0
        self.began = time.perf_counter()
        totals.seconds = self.began - began if collective.rank == 0 else 0.0
        self._unreported[number] = [totals.to_wire(), self.contribution.steps, self.busy_seconds]
        if has_snapshot:
            for each, report in self._unreported.items():
                self._connection.add_result(each, report)
            self._unreported.clear()
        self.totals, self.contribution = MetricAccumulator(), Contribution(0, 0.0)
        self.busy_seconds = 0.0
