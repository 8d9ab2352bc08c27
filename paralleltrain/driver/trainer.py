"""Training on one group of workers, seen from the driver."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

from paralleltrain.config.job_checks import check_finite, check_model, check_optimizers
from paralleltrain.driver.balancing import LoadBalancer, RoundRobin
from paralleltrain.driver.dispatcher import Dispatcher
from paralleltrain.driver.embeddings.manager import TableManager
from paralleltrain.driver.in_flight import InFlightRounds
from paralleltrain.driver.plan import Plan
from paralleltrain.driver.schedule import Schedule
from paralleltrain.driver.segment import Rounds, Segment, SegmentPlan
from paralleltrain.input.cursor import Cursor
from paralleltrain.launch.failures import WorkerLostError
from paralleltrain.launch.pool import Pool
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.protocol import messages
from paralleltrain.protocol.runtime_env import RuntimeEnv
from paralleltrain.serialization import pickling, wire
from paralleltrain.state.agreed import AgreedState
from paralleltrain.state.layout import SnapshotId
from paralleltrain.state.model_state import IRREGULAR
from paralleltrain.state.per_worker import OpenRound
from paralleltrain.state.snapshots import SnapshotStore
from paralleltrain.system.interrupts import DeferredInterrupt
from paralleltrain.worker.spec import TrainingSpec

_NOT_AVERAGED = (
    "Optimizer state that holds more than dense tensors and numbers is not averaged. "
    "Each worker keeps its own, and the caller gets worker 0's."
)


class Trainer:
    def __init__(self, plan: Plan, pool: Pool, agreed: AgreedState, tables: TableManager) -> None:
        self._tables = tables
        self._plan = plan
        self._pool = pool
        self._agreed = agreed
        self._workers = pool.size
        rows = max(map(len, pool.hosts.values())) if pool.placement.shared_memory else 0
        self._stage = SnapshotStore(pool.file, self._workers, rows)
        self._in_flight = InFlightRounds(self._workers)
        self._schedule = Schedule(
            optimizers_in(plan.optimizer), plan.step_schedulers, plan.sample_schedule
        )
        self._in_turn = RoundRobin(self._workers, plan.steps_per_round)
        self._by_pace = (
            LoadBalancer(self._workers, plan.steps_per_round) if plan.is_load_balanced else None
        )
        self._received = SnapshotId(0, 0)
        self._received_batches = 0
        self._head_start = 0
        self._syncing = plan.syncing(self._workers)
        #: The last round before the workers were given the driver's objects; None if they must be.
        self._loaded_after: int | None = None
        #: Rounds that a failure left committed, and for which `on_round` has not been called.
        self.unreported: deque[MetricAccumulator] = deque()

    def forget_replicas(self) -> None:
        """Send the driver's objects again before the next segment."""
        self._loaded_after = None

    @property
    def is_loaded(self) -> bool:
        return self._loaded_after is not None

    def load(self, is_checkpointed: bool) -> None:
        plan, agreed = self._plan, self._agreed
        is_warm = agreed.batches < plan.warm_batches
        syncing = (plan.warm_syncing if is_warm else plan.syncing)(self._workers)
        if self._loaded_after is not None and syncing is self._syncing:
            return
        check_model(plan.job)
        check_optimizers(plan.job, plan.optimizer)
        if syncing.rules:
            check_finite(plan.job, plan.optimizer)
        agreed.rebind()
        reopened = agreed.take_reopened()
        if reopened:
            self._tables.reopen(agreed.state, [each.values for each in reopened])
        self._tables.refresh(self._pool)
        self._head_start = sum(each.steps for each in reopened or ())
        agreed.needs_flush |= bool(reopened and syncing.rules)
        assignment = TrainingSpec(
            job=plan.job,
            optimizer=plan.optimizer,
            syncing=syncing,
            lr_factor=plan.lr_factor(self._workers),
            slot_states=agreed.slot_states(),
            rule_states=agreed.rule_states() if syncing.rules else [{}] * self._workers,
            scalers=agreed.state.scalers,
            loose_states=agreed.loose_states(),
            open_rounds=reopened,
            is_checkpointed=is_checkpointed,
            is_first=not agreed.batches,
            watchlist=agreed.watchlist,
        )
        agreed.modules_needed += assignment.slow_imports
        with plan.job.naming_what_fails_to_pickle(optimizer=plan.optimizer):
            packed = pickling.dump_shared(assignment, self._tables.stand_ins())
        ref = self._pool.objects.put("model", *packed, plan.job.frozen_addresses())
        tables, imports = self._tables.access(is_for_training=True), assignment.slow_imports
        self._pool.post_to_all(messages.LoadTraining(RuntimeEnv.capture(), ref, tables, imports))
        self._schedule.note_loaded(self._workers)
        self._loaded_after, self._syncing = self._in_flight.committed, syncing

    def train(self, cursor: Cursor, orders: SegmentPlan) -> None:
        """Train one segment.

        However it ends, the driver's objects hold the last committed round, and the batches
        beyond it are back in the cursor. After WorkerLostError the group is disbanded, and after
        any other exception the workers are dead.
        """
        plan = self._plan
        warm_left = max(plan.warm_batches - self._agreed.batches, 0) or math.inf
        # In a warm start, all workers take every step together.
        assigner = self._by_pace if self._by_pace and warm_left == math.inf else self._in_turn
        rounds = Rounds(assigner, self._head_start, warm_left)
        self._head_start = 0
        self._pool.wait_until_ready()
        dispatcher = Dispatcher(self._pool, cursor, plan.prefetch, plan.batches_per_step, assigner)
        with dispatcher, DeferredInterrupt() as interrupt:
            segment = Segment(
                self._pool, self._stage, self._in_flight, self._schedule, cursor, orders, rounds
            )
            try:
                answers = self._run(segment, dispatcher, interrupt, cursor)
            except BaseException:
                interrupt.recovering = True
                self._pool.halt()
                self._tables.settle(self._pool.committed.round, is_cut_short=True)
                self._pool.kill()  # Only now, as other hosts' servers end with their connections.
                self._salvage(cursor)
                raise
            if answers is None:
                while self.unreported:
                    orders.on_round(self.unreported.popleft())
                raise WorkerLostError
            self._agreed.needs_flush &= not orders.flushing
            self._accept(answers)

    def _run(
        self, segment: Segment, dispatcher: Dispatcher, interrupt: DeferredInterrupt, cursor: Cursor
    ) -> list[messages.SegmentResult] | None:
        """None if a worker was lost."""
        try:
            answers = segment.run(dispatcher, interrupt)
            self._take_back(cursor)
            segment.run_empty_round(dispatcher, interrupt)
            interrupt.recovering = True
            self._tables.settle(self._pool.committed.round, is_cut_short=False)
            self._receive()
        except WorkerLostError:
            segment.note_last_reports(self._pool.disband(interrupt.check))
            interrupt.recovering = True
            self._tables.settle(self._pool.committed.round, is_cut_short=True)
            self._salvage(cursor)
            return None
        return answers

    def _salvage(self, cursor: Cursor) -> None:
        """Take what the control blocks say is committed. No worker may be writing."""
        rounds = self._in_flight.commit_through(self._pool.committed.round)
        self.unreported += rounds
        self._schedule.commit(sum(each.batches for each in rounds))
        self._receive()
        self._take_back(cursor)

    def _accept(self, answers: Sequence[messages.SegmentResult]) -> None:
        agreed = self._agreed
        self._schedule.accept(answers[0].settings)
        agreed.receive_loose([each.loose for each in answers])
        # Of a short round and the flush after it, the first has the state to go on from.
        if agreed.unclosed is None and (kept := [a.open_round for a in answers if a.open_round]):
            agreed.unclosed = [OpenRound(*wire.decode(each)) for each in kept]
        irregular = any(key[0] == IRREGULAR for key in answers[0].loose)
        is_averaged = self._workers > 1 and not self._syncing.private_optimizer
        agreed.warn_once([_NOT_AVERAGED] * (irregular and is_averaged))
        agreed.warn_once(warning for each in answers for warning in each.warnings)

    @contextlib.contextmanager
    def noticing_changes(self) -> Iterator[None]:
        """Around user code that runs between segments: what it changes reaches the workers."""
        if self._loaded_after in (None, self._received.round):
            self.forget_replicas()
            yield
            return
        before = self._agreed.fingerprint()
        yield
        if (
            self._pool.is_open
            and self.is_loaded
            and (
                self._agreed.fingerprint() != before
                or not self._agreed.matches(self._stage, self._received)
                or self._tables.has_stale_copies()
            )
        ):
            self.forget_replicas()
            self._agreed.unclosed = None

    def free_memory(self) -> None:
        """The workers must have unloaded."""
        self.forget_replicas()
        self._stage.clear()

    def close(self) -> None:
        self._stage.unmap()

    def _take_back(self, cursor: Cursor) -> None:
        cursor.give_back(self._in_flight.withdraw())
        self._schedule.rewind()

    def _receive(self) -> None:
        agreed, mark = self._agreed, self._pool.committed
        if self._received.round < mark.round:
            slots = self._pool.fetch(partial(self._stage.private_extents, mark))
            agreed.receive(self._stage, mark, slots, self._syncing.private_optimizer)
            batches = self._in_flight.committed_batches
            if new := batches - self._received_batches:
                agreed.batches, agreed.needs_flush = agreed.batches + new, bool(self._syncing.rules)
            self._received, self._received_batches = mark, batches
