"""A worker's copy of the model and optimizers, and the training of it."""

import time
from collections.abc import Mapping
from typing import Any

import torch

from paralleltrain.diagnostics.timing import Phase, PhaseTimer
from paralleltrain.embeddings.access import Store
from paralleltrain.errors import NotSplitError
from paralleltrain.input.indices import Fetcher
from paralleltrain.job.layer_modes import enter_training_mode
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.protocol.control_block import WorkerStatus
from paralleltrain.protocol.messages import EndRound, SegmentResult
from paralleltrain.protocol.synchronous import SynchronousMemory
from paralleltrain.serialization import wire
from paralleltrain.state.hyperparameters import Setting, changes, read_settings, write_settings
from paralleltrain.state.model_state import (
    ATTRIBUTE,
    BUFFER,
    IRREGULAR,
    LOCAL,
    OPTIMIZER,
    STRATEGY,
    Key,
    ModelState,
    only,
)
from paralleltrain.state.reachable.host_tensors import lending_host_tensors
from paralleltrain.state.reachable.places import Place
from paralleltrain.state.reachable.walk import places_in
from paralleltrain.state.structure import structure_digest, tracked_tensors
from paralleltrain.sync.flat_buffers import Contribution
from paralleltrain.worker.connection import DriverConnection
from paralleltrain.worker.embeddings.setup import placed_tables, replicated_tables
from paralleltrain.worker.embeddings.tables import Tables
from paralleltrain.worker.finite import FiniteCheck
from paralleltrain.worker.flat_state import FlatState
from paralleltrain.worker.inputs import StepInputs
from paralleltrain.worker.on_device.shards import OptimizerShards
from paralleltrain.worker.rounds import Rounds
from paralleltrain.worker.side_effects import LocalSideEffects, SideEffects
from paralleltrain.worker.spec import ReplicaUpdate, TrainingSpec
from paralleltrain.worker.splitting.steps import SplitBuiltInStep, SplitStep, SplitUsersStep
from paralleltrain.worker.splitting.trial import Findings, Trial
from paralleltrain.worker.staged_state import StagedState
from paralleltrain.worker.step import BuiltInStep, UsersStep
from paralleltrain.worker.strategies.base import Context, Strategy
from paralleltrain.worker.strategies.replicated import Replicated
from paralleltrain.worker.workspace import Workspace


class Replica:
    """It outlives a call: unless its structure has changed, `update` prepares it for the next.

    Args:
        aliased: The spec's tensors that share memory with another.
        variables: The modules' and classes' variables that came with the spec.
        store: Where placed tables lie, if there are any.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        aliased: list[torch.Tensor],
        variables: Mapping[str, Any],
        store: Store | None,
        memory: SynchronousMemory | None,
        device: torch.device,
        workspace: Workspace,
        connection: DriverConnection,
        status: WorkerStatus,
        timer: PhaseTimer,
    ) -> None:
        self.job = job = spec.job
        self._spec, self._device, self._workspace = spec, device, workspace
        self._memory, self._variables, self._steps = memory, variables, 0
        self._trial: Trial | None = None
        self.findings = Findings()
        self._connection, self._status, self._timer = connection, status, timer
        self._rank, collective = workspace.rank, workspace.collective
        self._optimizers = optimizers_in(spec.optimizer)
        self._state = ModelState(job, self._optimizers, spec.scalers, device)
        placed = placed_tables(spec, store, collective, device)
        self._move_to_device()
        reopened = spec.open_rounds[self._rank] if spec.open_rounds else None
        saved = reopened.values if reopened else only(spec.worker_states[self._rank], STRATEGY)
        self._tables = placed or replicated_tables(job, collective)
        self._tables.follow(self._state, saved)
        self._set_up(spec.strategy, saved)
        workspace.place_owned(spec.strategy.device)
        self._flat_state = (
            StagedState(self._state, workspace, spec.strategy)
            if spec.strategy.is_on_devices and type(self._tables) is Tables
            else FlatState(self._state, aliased, workspace, spec.strategy, self._tables)
        )
        #: The hyperparameters and local state, as the driver knows them.
        self._settings: dict[Setting, Any] = {}
        self._local: dict[Key, Any] = {}
        self._begin(read_settings(self._optimizers))
        if reopened is not None:
            self._flat_state.overwrite(reopened.values, has_optimizer_state=True)
            self._state.set_local_state(only(reopened.values, IRREGULAR))
            self._flat_state.mark_changed(reopened.changed)
            self._tables.reopen(reopened.values)
            self.rounds.contribution = Contribution(reopened.steps, reopened.weight)
        self._digest = None if placed else self._read_digest()

    @property
    def suspect(self) -> int | None:
        return self.rounds.suspect

    def is_reusable(self) -> bool:
        """Whether its steps have changed nothing that the driver does not know of."""
        return (
            self._digest is not None
            and self._flat_state.are_frozen_unchanged()
            and self._read_digest() == self._digest
        )

    def update(self, update: ReplicaUpdate) -> None:
        """Take what the user has changed. Every tensor keeps its address."""
        states, optimizer_state = update.strategy_states, update.optimizer_state
        saved = self._strategy.state_dict() if states is None else states[self._rank]
        self._flat_state.overwrite(
            update.tensors | (optimizer_state or {}), optimizer_state is not None
        )
        self._tables.restart()
        local = update.local_state | update.local_states[self._rank]
        self._state.set_local_state(changed := changes(self._state.local_state(), local))
        modes = [module.training for module in self._state.modules]
        for module, mode in zip(self._state.modules, update.modes, strict=True):
            module.training = mode
        for parameter in self.job.parameters():
            parameter.grad = None
        self._enter_training_mode()
        is_alike = modes == [module.training for module in self._state.modules]
        if only(changed, ATTRIBUTE) or only(update.tensors, BUFFER) or not is_alike:
            self.findings.data = None  # The step may take another path now.
        self._steps = 0
        self._step.close()
        self._strategy.close()
        self._set_up(update.strategy, saved)
        self._begin(update.settings)

    def close(self) -> None:
        """Python's collector cannot see through hooks on weights, which would keep all alive."""
        self._strategy.close()

    def apply_settings(self, settings: Mapping[Setting, Any]) -> None:
        scaled = _scale_rates(settings, self._spec.lr_factor)
        write_settings(self._optimizers, scaled)
        self._settings |= scaled

    def train_on(self, inputs: StepInputs, fetcher: Fetcher | None) -> None:
        if self._trial is None:
            return self._train_alone(inputs, fetcher)
        with self._trial.around_step(inputs, fetcher):
            return self._train_on(inputs)

    def _train_alone(self, inputs: StepInputs, fetcher: Fetcher | None) -> None:
        assert isinstance(self._side_effects, LocalSideEffects)
        if (transform := self.job.transform_batch) is not None:
            inputs.load(fetcher, self._device, None)
            with self._side_effects.seeded(inputs.seed, "transform"), self._step.host_tensors:
                inputs.transform(transform, self._device)
            inputs.keep_whole()
        inputs.load(fetcher, self._device, self.job.splitter)
        with self._side_effects.around_step(inputs.seed, self._rank * bool(self.job.splitter)):
            self._train_on(inputs)
        self._steps += 1
        if self._steps == 1:  # Now, while nothing is lost by stopping.
            _check_sendable(self._changes())
        self._side_effects.check(thorough=self._steps.bit_count() == 1)

    def _train_on(self, inputs: StepInputs) -> None:
        rounds = self.rounds
        totals = rounds.totals
        rounds.began = rounds.began or time.perf_counter()
        totals.batches += inputs.counted_batches
        totals.samples += inputs.samples
        if inputs.is_empty:
            return
        is_split = self.job.is_exact and self._workspace.workers > 1
        with self.job.compiled_step(is_split), self._step.host_tensors:
            weight = self._step(inputs, totals)
        self._tables.end_step(weight)
        self._timer.switch(Phase.DATA)
        rounds.count_step(inputs, weight)
        rounds.busy_seconds += time.perf_counter() - inputs.began

    def end_round(self, command: EndRound) -> None:
        self._timer.switch(Phase.EXCHANGE)
        self.rounds.end(command, self._step.saw_all_finite)
        self._timer.switch(Phase.DATA)

    def synchronize(self) -> None:
        with self._timer.during(Phase.EXCHANGE):
            self._strategy.synchronize()

    def end_segment(self, audit: bool) -> SegmentResult:
        self.synchronize()
        if audit:
            self._side_effects.check(thorough=True)
        timings, rounds = self._timer.take(), self.rounds
        open_round = rounds.open_round
        rounds.stopped, rounds.began, rounds.open_round = False, None, None
        # The user's code may have written to what was taken to be unchanged.
        needs_round = audit and (self._flat_state.audit() | self._tables.audit())
        settings, local = self._changes()
        self._settings, self._local = read_settings(self._optimizers), self._state.local_state()
        unscaled = _scale_rates(settings, 1 / self._spec.lr_factor) if self._rank == 0 else {}
        if self._rank == 0 and isinstance(self._side_effects, LocalSideEffects):
            local |= self._side_effects.take_assigned()
        _check_sendable(unscaled, local)
        warnings = list(self._step.warnings)
        return SegmentResult(needs_round, unscaled, local, open_round, timings, warnings)

    def _changes(self) -> list[dict[Any, Any]]:
        """Of the hyperparameters and of the local state, since the driver was last told."""
        settings, local = read_settings(self._optimizers), self._state.local_state()
        # Irregular state changes in place, so it is sent whole.
        own_local = changes(self._local, local) | only(local, IRREGULAR)
        return [changes(self._settings, settings), own_local]

    def _move_to_device(self) -> None:
        """And give it this worker's own state."""
        state, own = self._state, self._spec.worker_states[self._rank]
        self._enter_training_mode()
        if self._device.type != "cpu" or self.job.device.type not in ("cpu", "meta"):
            for module in self.job.modules():
                module.to(self._device)
        optimizer_state = state.optimizer_state()
        if self._spec.has_own_optimizers:
            for key in optimizer_state:
                state.remove(key)
            optimizer_state = only(own, OPTIMIZER)
        self._shards = None
        if self._spec.strategy.shards_optimizer:
            rank, workers = self._rank, self._workspace.workers
            self._shards = OptimizerShards(self._optimizers, rank, workers, self._device)
            for key in optimizer_state:
                state.remove(key)
            optimizer_state = self._shards.load(optimizer_state)
        for key, value in optimizer_state.items():
            state.put(key, value.to(state.device_of(key)) if torch.is_tensor(value) else value)
        state.set_local_state(state.irregular_state() | only(own, *LOCAL))

    def _enter_training_mode(self) -> None:
        enter_training_mode(self.job.model, self._optimizers)

    def _set_up(self, strategy: Strategy, saved: Mapping[Key, torch.Tensor]) -> None:
        weights = self._state.weights()
        context = Context(
            optimizers=self._optimizers,
            weights=weights,
            dense_weights={key: each for key, each in weights.items() if key not in self._tables},
            collective=self._workspace.collective,
            device=self._workspace.device,
            status=self._status,
            timer=self._timer,
            finite=FiniteCheck(weights, self.job),
            note_gradient=self._tables.note_gradient,
            state=self._state,
            model_device=self._device,
            fd=self._workspace.fd,
            memory=self._memory,
            encode_changes=lambda: wire.encode(self._changes()),
            shards=self._shards,
        )
        self._strategy = strategy
        strategy.setup(context, saved)

    def _begin(self, settings: Mapping[Setting, Any]) -> None:
        job, strategy, tables = self.job, self._strategy, self._tables
        kinds = (SplitBuiltInStep, SplitUsersStep) if job.is_exact else (BuiltInStep, UsersStep)
        step = self._step = kinds[job.train_step is not None](
            job, self._spec.optimizer, strategy, self._device, self._timer, tables.take_gradients
        )
        step.scalers = self._state.scalers
        self.rounds = Rounds(strategy, self._flat_state, tables, self._connection, job)
        self._local = self._state.local_state()
        self.apply_settings(settings)
        if self._device.type != "cpu":
            step.host_tensors = lending_host_tensors(self._places(), self._device)
        self._side_effects: SideEffects
        if isinstance(step, SplitStep) and isinstance(strategy, Replicated):
            self._side_effects = SideEffects(self._places())
            self._trial = Trial(job, self._state, self._side_effects, strategy, step, self.findings)
        else:
            workers = self._workspace.workers
            self._side_effects = LocalSideEffects(self._places, self._state, workers)

    def _places(self) -> list[Place]:
        return places_in(self.job, self._state, self._variables, self._hook_owners())

    def _read_digest(self) -> bytes | None:
        state = self._state
        parts = self.job, state.optimizers, state.irregular_state()
        return structure_digest(parts, state, tracked_tensors(state), self._hook_owners())

    def _hook_owners(self) -> list[Any]:
        return [self._strategy, *self._tables.hook_owners()]


def _scale_rates(settings: Mapping[Setting, Any], factor: float) -> dict[Setting, Any]:
    return {
        key: value * factor if key[2] == "lr" and value is not None and factor != 1 else value
        for key, value in settings.items()
    }


def _check_sendable(*values: Any) -> None:
    try:
        wire.encode(list(values))
    except (TypeError, OverflowError) as error:
        raise NotSplitError(
            f"Part of the trained state cannot come back from a worker: {error} Keep the state of "
            "optimizers and layers in tensors, numbers and plain containers."
        ) from error
