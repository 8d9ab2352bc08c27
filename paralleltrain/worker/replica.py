"""Training on a worker: its steps, and its part in each round."""

import contextlib
import struct
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from paralleltrain.diagnostics.timing import Phase, PhaseTimer
from paralleltrain.embeddings.access import Store
from paralleltrain.job.side_effects import SideEffectWatcher
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.protocol.control_block import WorkerStatus
from paralleltrain.protocol.messages import SegmentResult
from paralleltrain.serialization import wire
from paralleltrain.state.hyperparameters import Setting, changes, read_settings, write_settings
from paralleltrain.state.layout import SnapshotId
from paralleltrain.state.model_state import IRREGULAR, OPTIMIZER, Key, ModelState
from paralleltrain.state.per_worker import OpenRound
from paralleltrain.sync.averaging import RepeatedAverage, average
from paralleltrain.sync.flat_buffers import Contribution, FlatBuffer, Kind, shares_of
from paralleltrain.sync.on_device import stage_own_share
from paralleltrain.sync.rule import GradientRule
from paralleltrain.transport.collective import Collective
from paralleltrain.worker.connection import DriverConnection
from paralleltrain.worker.embeddings.setup import placed_tables, replicated_tables
from paralleltrain.worker.finite import FiniteCheck
from paralleltrain.worker.flat_state import FlatState
from paralleltrain.worker.inputs import StepInputs
from paralleltrain.worker.spec import TrainingSpec
from paralleltrain.worker.step import BuiltInStep, UsersStep
from paralleltrain.worker.strategies.joint_steps import JointSteps
from paralleltrain.worker.strategies.rules import Sharing
from paralleltrain.worker.workspace import Workspace

# The part of the time that staging may take, where it is by vote.
_STAGING_BUDGET = 0.02
_LONGEST_UNSTAGED_SECONDS = 5.0
#: What each worker tells the others at a round's end: its steps, their weight, and its wishes.
_HEADER = struct.Struct("<qdB")
_NEW_LAYOUT, _STOP, _STAGING = 1, 2, 4
_NOTHING = contextlib.nullcontext()


class Replica:
    def __init__(
        self,
        assignment: TrainingSpec,
        aliased: list[torch.Tensor],
        device: torch.device,
        workspace: Workspace,
        collective: Collective,
        connection: DriverConnection,
        status: WorkerStatus,
        timer: PhaseTimer,
        store: Store | None,
    ) -> None:
        self._assignment = assignment
        self._collective = collective
        self._connection = connection
        self._status = status
        self._timer = timer
        self._average = RepeatedAverage(collective)
        self._optimizers = optimizers_in(assignment.optimizer)
        job, rank = assignment.job, collective.rank
        self.job = job
        self._placed = placed_tables(assignment, store, collective, device)
        self._state = ModelState(
            job.modules(),
            self._optimizers,
            assignment.scalers,
            device,
            job.placed_tables().values(),
        )
        reopened = assignment.open_rounds[rank] if assignment.open_rounds else None
        self._prepare(device)
        saved = reopened.values if reopened else assignment.rule_states[rank]
        tables = self._replicated = replicated_tables(job, self._state, saved, collective)
        weights = self._state.weights()
        ruled = {key: each for key, each in weights.items() if not (tables and key in tables)}
        self._finite = FiniteCheck(weights, job.parameter_names())
        self._sharing, self._joint_steps = self._set_up_rule(
            weights, ruled, saved, workspace.device
        )
        workspace.place_ruled(self._sharing.device if self._sharing else None)
        if self._placed is not None:
            self._placed.follow(self._state, saved)
        self._side_effects = SideEffectWatcher(assignment.watchlist, job) if rank == 0 else None
        step = BuiltInStep if job.train_step is None else UsersStep
        before_step = self._placed.take_gradients if self._placed else None
        self._step = step(
            job, assignment.optimizer, device, timer, self._announce_weight, before_step
        )
        self._replica = FlatState(
            self._state,
            aliased,
            workspace,
            ruled.keys() if self._sharing else (),
            assignment.syncing.private_optimizer,
            tables.table_of if tables else lambda _: None,
        )
        #: What this worker has trained in the current round.
        self._part = Contribution(0, 0.0)
        if reopened is not None:
            self._replica.take_up(reopened.values, reopened.changed)
            self._part = Contribution(reopened.steps, reopened.weight)
            if tables:
                tables.take_up(reopened.values)
        self._open_round: bytes | None = None
        self._loose = self._state.loose()
        self._settings: dict[Setting, Any] = {}
        self.apply_settings(read_settings(self._optimizers))
        self._totals = MetricAccumulator()
        #: Rounds that have ended, and are reported once they or a later one have a snapshot.
        self._unreported: dict[int, list[Any]] = {}
        #: Spent on this round's steps, with loading their batches.
        self._busy_seconds = 0.0
        self._rounds = 0
        self._staging_due = 0.0
        self._round_began: float | None = None
        #: The workers have agreed to stop, and skip what has been dispatched beyond that round.
        self.stopped = False
        #: The position of the batch to blame, should this round's weights not be finite.
        self.suspect: int | None = None

    def _prepare(self, device: torch.device) -> None:
        job, slot_states = self._assignment.job, self._assignment.slot_states
        # A model in training mode may have layers that were put in evaluation mode on purpose.
        if not job.model.training:
            job.model.train()
        if device.type != "cpu":
            for module in job.modules():
                module.to(device)
        own = {key: value for key, value in self._state.scan().items() if key[0] == OPTIMIZER}
        if slot_states is not None:
            for key in own:
                self._state.remove(key)
            own = slot_states[self._collective.rank]
        for key, value in own.items():
            is_tensor = isinstance(value, torch.Tensor)
            self._state.put(key, value.to(self._state.device_of(key)) if is_tensor else value)
        own_loose = self._assignment.loose_states[self._collective.rank]
        self._state.set_loose(self._state.irregular_state() | own_loose)

    def _set_up_rule(
        self,
        weights: Mapping[Key, torch.Tensor],
        ruled: Mapping[Key, torch.Tensor],
        saved: Mapping[Key, Any],
        device: torch.device | None,
    ) -> tuple[Sharing | None, JointSteps | None]:
        assignment, collective = self._assignment, self._collective
        if not assignment.syncing.rules:
            return None, None
        rule = assignment.syncing.rules[collective.rank]
        sharing = Sharing(rule, ruled, saved, collective, self._status, self._timer, device)
        if not isinstance(rule, GradientRule):
            return sharing, None
        joint = JointSteps(
            self._optimizers, weights, sharing.combine, self._finite, collective, self._timer
        )
        joint.on_gradient = self._replicated.note_joint_gradient if self._replicated else None
        return sharing, joint

    def apply_settings(self, settings: Mapping[Setting, Any]) -> None:
        scaled = _scale_rates(settings, self._assignment.lr_factor)
        write_settings(self._optimizers, scaled)
        self._settings |= scaled

    def train_on(self, inputs: StepInputs) -> None:
        totals = self._totals
        self._round_began = self._round_began or time.perf_counter()
        was_sound, is_first = totals.has_finite_loss, not self._part.steps
        totals.batches += inputs.counted_batches
        totals.samples += inputs.samples
        if inputs.is_empty:
            return
        weight = self._step(inputs, totals)
        if self._placed is not None:
            self._placed.end_step(weight)
        self._timer.switch(Phase.DATA)
        self._busy_seconds += time.perf_counter() - inputs.began
        self._part = Contribution(self._part.steps + 1, self._part.weight + weight)
        if was_sound:
            is_to_blame = inputs.batches == 1 and (is_first or not totals.has_finite_loss)
            self.suspect = inputs.position if is_to_blame else None

    def _announce_weight(self, weight: float) -> None:
        if self._joint_steps is not None:
            self._joint_steps.weight = weight

    def end_round(self, number: int, flushing: bool, is_early: bool) -> None:
        collective, totals = self._collective, self._totals
        began = self._round_began or time.perf_counter()
        leader = None if self._joint_steps is None else self._joint_steps.finish_round()
        # A joint step that some workers took without a batch cannot be taken up again.
        if is_early and leader is None:
            self._keep_open_round()
        contributions, wishes = self._gather(number)
        mark = SnapshotId(number, self._status.free_half)
        # A new layout may bring a dtype whose kernel has yet to be compiled.
        with self._status.loading() if wishes & _NEW_LAYOUT else _NOTHING:
            is_staged = self._exchange(contributions, wishes, mark, leader, flushing)
        self._replica.publish()
        self.stopped = bool(wishes & _STOP)
        totals.bytes_sent, collective.bytes_sent = totals.bytes_sent + collective.bytes_sent, 0
        self._round_began = time.perf_counter()
        totals.seconds = self._round_began - began if collective.rank == 0 else 0.0
        self._unreported[number] = [totals.to_wire(), self._part.steps, self._busy_seconds]
        if is_staged:
            for each, report in self._unreported.items():
                self._connection.add_result(each, report)
            self._unreported.clear()
        if self._sharing is not None and not flushing:
            self._sharing.begin_transfer()
        self._totals, self._part, self.suspect = MetricAccumulator(), Contribution(0, 0.0), None
        self._busy_seconds = 0.0

    def _keep_open_round(self) -> None:
        values, changed = self._replica.unfrozen()
        if self._sharing is not None:
            values |= self._sharing.state_beside_replica()
        if tables := self._replicated or self._placed:
            values |= tables.open_round()
        self._open_round = wire.encode(list(OpenRound(*self._part, values, changed)))

    def _exchange(
        self,
        contributions: Sequence[Contribution],
        wishes: int,
        mark: SnapshotId,
        leader: int | None,
        flushing: bool,
    ) -> bool:
        """Bring the flat buffers into step, and return whether the round now has a snapshot."""
        replica, collective, sharing = self._replica, self._collective, self._sharing
        flat_buffers = replica.flat_buffers(mark.half)
        if self._replicated:
            self._replicated.average(replica.row_entries, contributions)
        if not self._stages_by_vote:
            self._stage_own(mark.half)
            self._average(mark.half, flat_buffers, contributions)
            self._status.commit(mark, for_all=True)
            return True
        ruled = [each for each in flat_buffers if each.kind is Kind.RULED]
        if averaged := [each for each in flat_buffers if each.kind is not Kind.RULED]:
            average(averaged, contributions, collective)
        if sharing is not None and leader is not None:
            sharing.follow(ruled, leader)
        if sharing is not None and (flushing or any(each.steps for each in contributions)):
            share = shares_of(contributions, range(collective.size))[collective.rank]
            sharing.exchange(ruled, share, flushing, self._totals)
        # The driver frees a layout once the next one exists, so a new one is staged at once.
        if not wishes:
            return False
        self._stage(ruled, averaged, mark)
        return True

    @property
    def _stages_by_vote(self) -> bool:
        """Whether staging would cost more than the exchange, and so is left out of most rounds."""
        return self._sharing is not None or self._replica.is_on_device

    def _stage(
        self, ruled: Sequence[FlatBuffer], averaged: Sequence[FlatBuffer], mark: SnapshotId
    ) -> None:
        collective, began = self._collective, time.perf_counter()
        self._stage_own(mark.half)
        for flat_buffer in averaged:
            if flat_buffer.is_on_device:
                stage_own_share(flat_buffer, collective.rank, collective.size)
        if self._sharing is not None:
            self._sharing.stage(ruled, self._replica, mark.half)
        self._status.commit(mark, for_all=False)
        now = time.perf_counter()
        self._staging_due = now + min((now - began) / _STAGING_BUDGET, _LONGEST_UNSTAGED_SECONDS)

    def _stage_own(self, half: int) -> None:
        self._replica.stage_private(half)
        if self._replicated:
            self._replicated.stage(self._replica.row_entries, half)

    def _audit(self) -> bool:
        """Whether the user's code has written to what was taken to be unchanged."""
        return self._replica.audit() | bool(self._replicated and self._replicated.audit())

    def _gather(self, number: int) -> tuple[list[Contribution], int]:
        """Collect this worker's state, and wait for all workers' parts and wishes."""
        replica, collective, sharing = self._replica, self._collective, self._sharing
        if sharing is not None:
            sharing.finish_transfer()
        if self._placed is not None:
            self._placed.end_round(number, self._part.weight, self._totals)
        if self._assignment.syncing.reset_momentum:
            _reset_momentum(self._optimizers)
        self._rounds += 1
        if self._rounds.bit_count() == 1:  # Ever more rarely, as an audit reads every value.
            replica.audit()
        if self._rounds == 1 and self._replicated:  # And as a segment ends: tables are large.
            self._replicated.audit()
        outdated = replica.needs_layout()
        if not outdated:
            self._collect()
        # Unless the next round has been dispatched, it may be long in coming, or never come.
        wants_staging = (
            not self._connection.rounds_waiting or time.perf_counter() >= self._staging_due
        )
        wants_staging |= self._placed is not None  # They can be taken back by one round only.
        wishes = (
            outdated * _NEW_LAYOUT | self._status.stop_requested * _STOP | wants_staging * _STAGING
        )
        self._timer.switch(Phase.WAITING)
        headers = collective.all_gather(_HEADER.pack(*self._part, wishes))
        self._timer.switch(Phase.EXCHANGE)
        contributions = []
        for steps, weight, wished in map(_HEADER.unpack, headers):
            contributions.append(Contribution(steps, weight))
            wishes |= wished
        if wishes & _NEW_LAYOUT:
            manifest = replica.manifest(sharing.private_entries() if sharing else [])
            replica.adopt(self._connection.request_layout(number, manifest))
            if sharing is not None:
                sharing.check_layout(replica)
            if self._replicated:
                self._replicated.forget_stage()
            self._collect()
            collective.all_gather(b"")
        return contributions, wishes

    def _collect(self) -> None:
        self._replica.collect()
        rows = self._replicated.changed_rows() if self._replicated else []
        if not self._step.saw_all_finite:
            self._finite.check_weights(self._replica.parameter_flat_buffers + rows)

    def finish_transfer(self) -> None:
        if self._sharing is not None:
            with self._timer.during(Phase.EXCHANGE):
                self._sharing.finish_transfer()

    def settle(self, audit: bool) -> SegmentResult:
        self.finish_transfer()
        timings = self._timer.take()
        self.stopped, self._round_began = False, None
        thawed = audit and self._audit()
        settings, loose = read_settings(self._optimizers), self._state.loose()
        own_settings = changes(self._settings, settings) if self._collective.rank == 0 else {}
        # Irregular state changes in place, so it is sent whole.
        irregular = {key: value for key, value in loose.items() if key[0] == IRREGULAR}
        own_loose = changes(self._loose, loose) | irregular
        self._settings, self._loose = settings, loose
        open_round, self._open_round = self._open_round, None
        unscaled = _scale_rates(own_settings, 1 / self._assignment.lr_factor)
        warnings = self._side_effects.look(audit) if self._side_effects else []
        warnings += self._step.warnings
        sent = _sendable(unscaled, warnings), _sendable(own_loose, warnings)
        return SegmentResult(thawed, *sent, open_round, timings, warnings)


def _reset_momentum(optimizers: Sequence[torch.optim.Optimizer]) -> None:
    for optimizer in optimizers:
        for state in optimizer.state.values():
            if isinstance(state, dict) and state.get("momentum_buffer") is not None:
                state["momentum_buffer"].zero_()


def _scale_rates(settings: Mapping[Setting, Any], factor: float) -> dict[Setting, Any]:
    return {
        key: value * factor if key[2] == "lr" and value is not None and factor != 1 else value
        for key, value in settings.items()
    }


def _sendable(values: Mapping[Key, Any], warnings: list[str]) -> dict[Key, Any]:
    sendable = {}
    for key, value in values.items():
        try:
            wire.encode(value)
        except (TypeError, OverflowError) as error:
            warnings.append(f"Part of the trained state stays on its worker: {error}")
        else:
            sendable[key] = value
    return sendable
