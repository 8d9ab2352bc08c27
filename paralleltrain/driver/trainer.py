"""Training on one group of workers, seen from the driver."""

import functools
import math
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from paralleltrain.config.job_checks import check_model, check_optimizers
from paralleltrain.config.modes import warm_start_strategy
from paralleltrain.driver.assignment import LoadBalancer, RoundRobin
from paralleltrain.driver.dispatcher import Dispatcher
from paralleltrain.driver.embeddings.manager import TableManager
from paralleltrain.driver.in_flight import InFlightRounds, UnfetchedRounds
from paralleltrain.driver.plan import Plan
from paralleltrain.driver.replicas import Replicas
from paralleltrain.driver.schedule import Schedule
from paralleltrain.driver.segment import RoundLengths, Segment, SegmentPlan
from paralleltrain.driver.synchronous.state import SynchronousState
from paralleltrain.errors import NotSplitError
from paralleltrain.input.cursor import Cursor, UnsendableBatchError
from paralleltrain.launch.failures import WorkerLostError
from paralleltrain.launch.pool import Pool
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.protocol.messages import SegmentResult
from paralleltrain.serialization import wire
from paralleltrain.state.layout import SnapshotId
from paralleltrain.state.per_worker import OpenRound
from paralleltrain.state.snapshots import SnapshotStore
from paralleltrain.state.train_state import TrainState
from paralleltrain.system.signals import DeferredSignals


class Trainer:
    """Runs segments, and commits what they train to the `TrainState`."""

    def __init__(
        self,
        plan: Plan,
        state: TrainState,
        pool: Pool,
        tables: TableManager,
        warn: Callable[[str], None],
        may_share_weights: bool,
    ) -> None:
        self._settings = settings = plan.settings
        self._state, self._pool, self._tables, self._warn = state, pool, tables, warn
        self._workers = workers = pool.size or 1  # An empty group never trains.
        self._strategy = self._main_strategy = plan.strategy(workers)
        rows = max(map(len, pool.hosts.values()), default=0) if pool.placement.shared_memory else 0
        are_rows_spare = pool.is_headless or pool.placement.flat_buffers_on_device
        self._store = SnapshotStore(pool.file, workers, rows, are_rows_spare)
        self.replicas = Replicas(state, pool, self._store, tables)
        self._synchronous = None
        if state.job.is_exact:
            self._synchronous = SynchronousState(state, pool, rows, may_share_weights)
        self._unfetched = UnfetchedRounds(workers, state.job.is_exact) if pool.is_headless else None
        self._in_flight = self._unfetched or InFlightRounds(workers, state.job.is_exact)
        scheduling = plan.scheduling
        self._schedule = Schedule(state.optimizers, scheduling.per_step, scheduling.by_samples)
        self._round_robin = RoundRobin(workers, settings.averaging_frequency)
        self._balancer = LoadBalancer(workers, settings.averaging_frequency)
        self._last_commit = 0
        #: Rounds that a failure or a fetch has committed, and that have yet to be counted.
        self._salvaged: deque[MetricAccumulator] = deque()
        #: The steps that the next round holds already, from a checkpoint.
        self._head_start = 0

    def load(self, is_checkpointed: bool) -> None:
        """Bring the workers' replicas up to date, if they are not."""
        state, synchronous = self._state, self._synchronous
        is_warm = self._warm_batches_left < math.inf
        strategy = self._main_strategy
        if is_warm:
            strategy = warm_start_strategy(self._settings, self._workers)
        if self.replicas.are_current(self._strategy if synchronous else strategy):
            return
        check_model(state.job)
        check_optimizers(state.job, state.optimizer)
        # If nothing but values has changed, the checks that pickle the job need no repeating.
        is_same = self.replicas.check()
        state.rebind(is_same)
        strategy, memory = synchronous.prepare(is_same) if synchronous else (strategy, None)
        lr_factor = self._settings.lr_factor(self._workers)
        reopened = self.replicas.load(strategy, memory, lr_factor, is_checkpointed, is_same)
        self._head_start, self._strategy = sum(each.steps for each in reopened), strategy
        self._state.needs_flush |= bool(reopened) and strategy.needs_flush
        self._schedule.note_loaded()

    def train(self, cursor: Cursor, plan: SegmentPlan) -> None:
        """Train one segment.

        However it ends, the state is that of the last committed round, and the batches beyond it
        are back in the cursor. After WorkerLostError the group is disbanded, and after any other
        exception the workers are dead.
        """
        settings, warm_left = self._settings, self._warm_batches_left
        # In a warm start, all workers take every step together.
        is_balanced = settings.load_balancing and warm_left == math.inf
        assigner = self._balancer if is_balanced else self._round_robin
        lengths, self._head_start = RoundLengths(assigner, self._head_start, warm_left), 0

        def count(totals: MetricAccumulator) -> None:
            self._state.count_round(totals, cursor, self._strategy.needs_flush)
            if totals.batches:
                self._pool.failures.note_progress(cursor.seed_at(0))

        def on_round(totals: MetricAccumulator) -> None:
            count(totals)
            plan.on_round(totals)

        self._pool.wait_until_ready()
        prefetch, batches_per_step = settings.prefetch_buffer, settings.accumulate
        dispatcher = Dispatcher(
            self._pool, cursor, prefetch, batches_per_step, assigner, settings.full_batch
        )
        if self._synchronous:
            self._synchronous.begin_segment()
        if (unfetched := self._unfetched) is not None:
            unfetched.begin_segment()
            is_asked = plan.should_pause
            plan = replace(plan, should_pause=lambda: is_asked() or unfetched.needs_fetch())
        segment = Segment(
            dispatcher, self._store, self._in_flight, self._schedule, plan, lengths, on_round
        )
        # Between any two lines, Ctrl-C could lose a batch, or tear the copy into the user's model.
        with dispatcher, DeferredSignals(signal.SIGINT) as interrupt:
            try:
                results = self._run(segment, interrupt, cursor)
                if results is not None:
                    self._state.needs_flush &= not plan.is_flush
                    self._accept(results)
                while self._salvaged:
                    on_round(self._salvaged.popleft())
                if results is None:
                    raise WorkerLostError
            except Exception:
                interrupt.check()
                raise
            finally:
                while self._salvaged:
                    count(self._salvaged.popleft())

    def free_memory(self) -> None:
        """The workers must have unloaded."""
        self.replicas.forget()
        self._store.clear()
        if self._synchronous:
            self._synchronous.free()

    def close(self) -> None:
        self.replicas.forget()
        self._store.unmap()
        if self._synchronous:
            self._synchronous.free()

    @property
    def _warm_batches_left(self) -> float:
        return max(self._settings.warm_start - self._state.counters.all_batches, 0) or math.inf

    def _run(
        self, segment: Segment, interrupt: DeferredSignals, cursor: Cursor
    ) -> list[SegmentResult] | None:
        """None if a worker was lost."""
        try:
            try:
                results = segment.run(interrupt)
                if self._unfetched is not None:
                    self._fetch_and_commit(self._unfetched, segment, interrupt, cursor)
                    return results
                self._take_back(cursor)
                segment.run_empty_round(interrupt)
                interrupt.is_critical = True
                self._tables.commit(self._pool.committed.round, is_cut_short=False)
                self._commit()
            except (WorkerLostError, UnsendableBatchError) as error:
                if isinstance(error, UnsendableBatchError):
                    if not self._synchronous:
                        raise
                    self._pool.refuse(NotSplitError(str(error)))
                segment.note_last_reports(self._pool.disband(interrupt.check))
                interrupt.is_critical = True
                self._tables.commit(self._pool.committed.round, is_cut_short=True)
                self._salvage(cursor)
                return None
        except BaseException:
            interrupt.is_critical = True
            self._pool.halt()
            self._tables.commit(self._pool.committed.round, is_cut_short=True)
            self._pool.kill()  # Only now, as other hosts' servers end with their connections.
            self._salvage(cursor)
            raise
        return results

    def _fetch_and_commit(
        self, rounds: UnfetchedRounds, segment: Segment, interrupt: DeferredSignals, cursor: Cursor
    ) -> None:
        """End a headless pool's segment. Nothing of it counts until all of its state is here."""
        cursor.give_back(rounds.withdraw_skipped())
        segment.run_empty_round(interrupt)
        began, store, snapshot = time.monotonic(), self._store, self._pool.ask_committed()
        if snapshot.round > self._last_commit:
            shared = {0: store.shared_extents(snapshot)}
            ranks = self._pool.fetch(
                lambda rank: shared.get(rank, []) + store.private_extents(snapshot, rank)
            )
            interrupt.is_critical = True
            self._copy_to_state(snapshot, ranks)
            self._commit_rounds(snapshot.round)
            store.retire_before(snapshot.round)
            rounds.note_fetch(time.monotonic() - began)
        self._take_back(cursor)

    def _salvage(self, cursor: Cursor) -> None:
        """Take the rounds that the control blocks say are committed. No worker may be writing."""
        if self._unfetched is not None:
            self._take_back(cursor)
            return
        last = self._pool.committed.round
        for number in range(self._in_flight.committed + 1, last + 1):
            for rank, report in self._pool.kept_reports(number).items():
                self._in_flight.note_unsent(rank, number, MetricAccumulator(*report))
        self._commit_rounds(last)
        is_new = self._commit()
        self._take_back(cursor)
        if is_new and self._synchronous:
            self._synchronous.salvage_changes(self._pool.committed)

    def _commit_rounds(self, last: int) -> None:
        rounds = self._in_flight.commit_through(last)
        self._salvaged += rounds
        self._schedule.commit(sum(each.batches for each in rounds))

    def _take_back(self, cursor: Cursor) -> None:
        cursor.give_back(self._in_flight.withdraw())
        self._schedule.rewind()

    def _commit(self) -> bool:
        """Whether there was a new round."""
        snapshot = self._pool.committed
        if self._last_commit >= snapshot.round:
            return False
        if self._synchronous:
            self._synchronous.commit(snapshot)
        ranks = self._pool.fetch(functools.partial(self._store.private_extents, snapshot))
        self._copy_to_state(snapshot, ranks)
        return True

    def _copy_to_state(self, snapshot: SnapshotId, ranks: Sequence[int]) -> None:
        strategy = self._strategy
        self._state.commit(
            self._store, snapshot, ranks, strategy.private_optimizer, strategy.shares_weights
        )
        self._last_commit, self.replicas.snapshot = snapshot.round, snapshot

    def _accept(self, results: Sequence[SegmentResult]) -> None:
        state = self._state
        self._schedule.accept(results[0].settings)
        state.per_worker.receive_local([each.local_state for each in results])
        # Of a short round and the flush after it, the first has the state to go on from.
        if state.open_rounds is None and (kept := [r.open_round for r in results if r.open_round]):
            state.open_rounds = [OpenRound(*wire.decode(each)) for each in kept]
        for each in results:
            for warning in each.warnings:
                self._warn(warning)
