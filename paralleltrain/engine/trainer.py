"""Training on one group of workers, seen from the caller."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from paralleltrain.engine import messages, pickling
from paralleltrain.engine.agreed import AgreedState
from paralleltrain.engine.ambience import Ambience
from paralleltrain.engine.assignment import Assignment, OpenRound, Syncing
from paralleltrain.engine.board import Mark
from paralleltrain.engine.casualties import WorkerLostError
from paralleltrain.engine.dealer import Dealer
from paralleltrain.engine.feed import Cursor
from paralleltrain.engine.interrupts import DeferredInterrupt
from paralleltrain.engine.job import Job, check_finite, check_model, check_optimizers, optimizers_in
from paralleltrain.engine.ledger import Ledger
from paralleltrain.engine.pool import Pool
from paralleltrain.engine.schedule import Schedule
from paralleltrain.engine.sparse.home import Home
from paralleltrain.engine.stage import Stage
from paralleltrain.engine.state import IRREGULAR
from paralleltrain.engine.stretch import Orders, Rounds, Stretch
from paralleltrain.engine.tally import Tally
from paralleltrain.engine.turns import ByPace, InTurn
from paralleltrain.transport import wire

_NOT_AVERAGED = (
    "Optimizer state that holds more than dense tensors and numbers is not averaged. "
    "Each worker keeps its own, and the caller gets worker 0's."
)


@dataclass(frozen=True)
class Plan:
    """What to train, and how the replicas stay in step."""

    job: Job
    optimizer: Any
    step_schedulers: Sequence[Any]
    sample_schedule: Callable[[int, int], None] | None
    #: For each number of workers, as a death or a join changes that.
    syncing: Callable[[int], Syncing]
    #: What takes its place for the wrapper's first `warm_batches`.
    warm_syncing: Callable[[int], Syncing]
    warm_batches: int
    steps_per_round: int
    is_load_balanced: bool
    batches_per_step: int
    lr_factor: Callable[[int], float]
    max_worker_failures: int
    prefetch: int | None


class Trainer:
    def __init__(self, plan: Plan, pool: Pool, agreed: AgreedState, tables: Home) -> None:
        self._tables = tables
        self._plan = plan
        self._pool = pool
        self._agreed = agreed
        self._workers = pool.size
        rows = max(map(len, pool.hosts.values())) if pool.placement.shared_memory else 0
        self._stage = Stage(pool.file, self._workers, rows)
        self._ledger = Ledger(self._workers)
        self._schedule = Schedule(
            optimizers_in(plan.optimizer), plan.step_schedulers, plan.sample_schedule
        )
        self._in_turn = InTurn(self._workers, plan.steps_per_round)
        self._by_pace = (
            ByPace(self._workers, plan.steps_per_round) if plan.is_load_balanced else None
        )
        self._received = Mark(0, 0)
        self._received_batches = 0
        self._head_start = 0
        self._syncing = plan.syncing(self._workers)
        #: The last round before the workers were given the caller's objects; None if they must be.
        self._loaded_after: int | None = None
        #: Rounds that a failure left committed, and for which `on_round` has not been called.
        self.unreported: deque[Tally] = deque()

    def forget_replicas(self) -> None:
        """Send the caller's objects again before the next stretch."""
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
        assignment = Assignment(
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
            suspects=agreed.suspects,
        )
        agreed.modules_needed += assignment.slow_imports
        with plan.job.naming_what_fails_to_pickle(optimizer=plan.optimizer):
            packed = pickling.dump_shared(assignment, self._tables.stand_ins())
        parcel = self._pool.shelf.put("model", *packed, plan.job.frozen_addresses())
        tables, imports = self._tables.access(is_for_training=True), assignment.slow_imports
        self._pool.post_to_all(messages.LoadTraining(Ambience.capture(), parcel, tables, imports))
        self._schedule.note_loaded(self._workers)
        self._loaded_after, self._syncing = self._ledger.committed, syncing

    def train(self, cursor: Cursor, orders: Orders) -> None:
        """Train one stretch.

        However it ends, the caller's objects hold the last committed round, and the batches
        beyond it are back in the cursor. After WorkerLostError the group is disbanded, and after
        any other exception the workers are dead.
        """
        plan = self._plan
        warm_left = max(plan.warm_batches - self._agreed.batches, 0) or math.inf
        # In a warm start, all workers take every step together.
        turns = self._by_pace if self._by_pace and warm_left == math.inf else self._in_turn
        rounds = Rounds(turns, self._head_start, warm_left)
        self._head_start = 0
        self._pool.wait_until_ready()
        dealer = Dealer(self._pool, cursor, plan.prefetch, plan.batches_per_step, turns)
        with dealer, DeferredInterrupt() as interrupt:
            stretch = Stretch(
                self._pool, self._stage, self._ledger, self._schedule, cursor, orders, rounds
            )
            try:
                answers = self._run(stretch, dealer, interrupt, cursor)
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
        self, stretch: Stretch, dealer: Dealer, interrupt: DeferredInterrupt, cursor: Cursor
    ) -> list[messages.Settled] | None:
        """None if a worker was lost."""
        try:
            answers = stretch.run(dealer, interrupt)
            self._take_back(cursor)
            stretch.run_empty_round(dealer, interrupt)
            interrupt.recovering = True
            self._tables.settle(self._pool.committed.round, is_cut_short=False)
            self._receive()
        except WorkerLostError:
            stretch.note_last_reports(self._pool.disband(interrupt.check))
            interrupt.recovering = True
            self._tables.settle(self._pool.committed.round, is_cut_short=True)
            self._salvage(cursor)
            return None
        return answers

    def _salvage(self, cursor: Cursor) -> None:
        """Take what the boards say is committed. No worker may be writing."""
        rounds = self._ledger.commit_through(self._pool.committed.round)
        self.unreported += rounds
        self._schedule.commit(sum(each.batches for each in rounds))
        self._receive()
        self._take_back(cursor)

    def _accept(self, answers: Sequence[messages.Settled]) -> None:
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
        """Around user code that runs between stretches: what it changes reaches the workers."""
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
        cursor.give_back(self._ledger.withdraw())
        self._schedule.rewind()

    def _receive(self) -> None:
        agreed, mark = self._agreed, self._pool.committed
        if self._received.round < mark.round:
            slots = self._pool.fetch(partial(self._stage.private_extents, mark))
            agreed.receive(self._stage, mark, slots, self._syncing.private_optimizer)
            batches = self._ledger.committed_batches
            if new := batches - self._received_batches:
                agreed.batches, agreed.needs_flush = agreed.batches + new, bool(self._syncing.rules)
            self._received, self._received_batches = mark, batches
