"""`TrainState`: all that training changes, as the driver has it."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from paralleltrain.compat.openmp import on_one_thread
from paralleltrain.embeddings.pieces import table_checksum
from paralleltrain.input.cursor import Cursor
from paralleltrain.input.passes import Passes
from paralleltrain.job.job import Job
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.serialization import pickling
from paralleltrain.state.attributes import ModuleAttributes
from paralleltrain.state.counters import Counters
from paralleltrain.state.ema_model import EmaModel
from paralleltrain.state.layout import SnapshotId
from paralleltrain.state.model_state import Key, ModelState
from paralleltrain.state.per_worker import OpenRound, PerWorkerState
from paralleltrain.state.reachable.stored import ReachableState
from paralleltrain.state.snapshots import SnapshotStore
from paralleltrain.state.strategy_state import StatefulStrategy
from paralleltrain.state.values import copy_of, same_value
from paralleltrain.system.urls import Location

# Copying more than this takes longer than woken threads go on spinning.
_MOST_SERIAL_BYTES = 1 << 25


class TrainState:
    """Between two segments it is as of the last committed round, and workers hold nothing more.

    So a recovery gives it to a new group of workers, and a checkpoint is a copy of it. The weights,
    optimizers and schedulers are the user's own objects, which the user may change at any time.
    """

    def __init__(
        self,
        job: Job,
        optimizer: Any,
        schedulers: Sequence[Any],
        workers: int,
        strategy: StatefulStrategy,
    ) -> None:
        self.job = job
        #: As the user gave it, one or a dict of them, and as a list.
        self.optimizer, self.optimizers = optimizer, optimizers_in(optimizer)
        self.schedulers = schedulers
        self.attributes = ModuleAttributes(job)
        self.reachable = ReachableState()
        self.ema_model = EmaModel(job)
        #: What the last commit held, so that state which has gone from the next one goes too.
        self._received: set[Key] = set()
        self._scan()
        self.per_worker = PerWorkerState(self.model_state, workers, strategy)
        self.counters = Counters()
        #: The position in the data, and what the seeds of passes and tasks are derived from.
        self.passes = Passes()
        self.passes_begun = self.tasks_begun = 0
        #: For each directory, the last checkpoint that was written or resumed from.
        self.last_checkpoints: dict[Location, int] = {}
        #: The last fit returned, and had checkpoints.
        self.ended_saved = False
        #: The names in the optimizers' groups at the start of each fit with checkpoints.
        self.earlier_groups: list[Any] = []
        #: Batches have been trained since the strategy last flushed.
        self.needs_flush = False
        #: What the driver has counted of one step, if it is left to choose the workers.
        self.step_cost: list[float] | None = None
        #: Each worker as it was before this fit ended a round early, for the last checkpoint.
        self.open_rounds: list[OpenRound] | None = None
        self._reopened: tuple[list[OpenRound], dict[Key, Any]] | None = None

    def rebind(self, has_same_structure: bool = False) -> None:
        """Take the objects as they are now: the model may have other layers than before."""
        self._scan(has_same_structure)
        self.per_worker.follow(self.model_state)

    def regroup(self, workers: int, strategy: StatefulStrategy) -> None:
        if workers != self.per_worker.workers:
            self.forget_open_rounds()
        self.per_worker.regroup(workers, strategy)

    def count_round(self, totals: MetricAccumulator, cursor: Cursor, needs_flush: bool) -> None:
        """Book a committed round. Its weights arrive with the `commit` at the segment's end."""
        size, before = self.job.batches_per_step, cursor.trained.batches
        steps, rest = divmod(before % size + totals.batches, size)
        is_last = rest and totals.batches and before + totals.batches == cursor.position
        totals.steps = steps + bool(is_last and cursor.finished)
        self.counters.add_round(totals)
        cursor.trained.add(totals)
        if totals.batches:
            self.needs_flush = needs_flush
        self.ema_model.is_stale = True

    def commit(
        self,
        store: SnapshotStore,
        snapshot: SnapshotId,
        ranks: Sequence[int],
        is_private: bool,
        shares_weights: bool,
    ) -> None:
        """Copy a committed round into the user's objects. An interrupted call can be made again.

        Args:
            ranks: The workers whose own state is in the store. That of a lost host is not.
            is_private: Whether each has optimizer state of its own.
            shares_weights: The workers have stepped the user's weights and optimizer in place.
        """
        current, received = self.model_state.scan(), set()
        for key, value in store.read(snapshot):
            is_large = isinstance(value, torch.Tensor) and value.nbytes > _MOST_SERIAL_BYTES
            with contextlib.nullcontext() if is_large else on_one_thread():
                self.model_state.write(key, current.get(key), value)
            received.add(key)
        for key in () if shares_weights else (self._received - received) & current.keys():
            self.model_state.remove(key)
        self._received = received
        if len(ranks) < self.per_worker.workers:
            self.forget_open_rounds()
        self.per_worker.commit(store, snapshot, ranks, is_private)

    def reopen(self, rounds: list[OpenRound]) -> None:
        """Have the workers go on from these, unless the user changes something first."""
        self._reopened = rounds, copy_of(self._contents())

    def take_reopened(self) -> list[OpenRound] | None:
        reopened, self._reopened = self._reopened, None
        return reopened[0] if reopened and same_value(reopened[1], self._contents()) else None

    def forget_open_rounds(self) -> None:
        self.open_rounds = self._reopened = None

    def _scan(self, has_same_structure: bool = False) -> None:
        job = self.job
        if job.ema is not None:
            job.ema.follow(job.model)
        if not has_same_structure:
            with job.naming_what_fails_to_pickle():
                contents = pickling.contents_of(job, strict=not job.is_exact)
            self.modules_needed, self._scalers = contents.modules, contents.scalers
        self.model_state = ModelState(job, self.optimizers, self._scalers, job.device)
        self._received = set(self.model_state.optimizer_state())

    def _contents(self) -> dict[Key, Any]:
        """With checksums for placed tables, which may be too large to copy."""
        held, everything = self.model_state.scan(), self.model_state.scan(with_placed=True)
        placed = {key: table_checksum(each) for key, each in everything.items() if key not in held}
        return held | placed
