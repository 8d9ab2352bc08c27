"""The driver's side of a wrapper: it keeps the passes over the data, and says where steps run."""

import collections
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from paralleltrain.checkpoint.checkpoint import Checkpoint
from paralleltrain.checkpoint.train_state import restore
from paralleltrain.compat.overrides import enclosing_mode
from paralleltrain.config.placement import Placement
from paralleltrain.diagnostics.timing import Operators
from paralleltrain.driver.plan import Plan
from paralleltrain.driver.reading import Reading
from paralleltrain.driver.segment import SegmentPlan
from paralleltrain.driver.synchronous.in_process import InProcess
from paralleltrain.driver.synchronous.sizing import Sizing
from paralleltrain.driver.synchronous.state import obstacle_in
from paralleltrain.driver.workers import Workers
from paralleltrain.errors import NotSplitError, ParallelTrainError, SideEffectError
from paralleltrain.input.cursor import Cursor, no_batches
from paralleltrain.input.references import Snapshot
from paralleltrain.input.seeds import derive_seed
from paralleltrain.job.tasks import Collector
from paralleltrain.launch.failures import FailureBudget
from paralleltrain.launch.pool import Pool
from paralleltrain.state.train_state import TrainState

logger = logging.getLogger("paralleltrain")

_USE_THE_DEFAULT = "Or use the default training mode, which trains any step."


class Driver:
    """Steps run on the workers. In the synchronous mode they may run in this process instead.

    They do so until workers are worth starting, if the user has named none, and for good once the
    job has been found not to split exactly. A model on the only accelerator needs no workers.
    """

    def __init__(self, plan: Plan, state: TrainState, pool: Pool | None = None) -> None:
        self.plan, self.state = plan, state
        self._warn_once = functools.cache(lambda text: logger.warning("%s", text))
        #: Those of the user's current call.
        self.failures = FailureBudget(plan.settings.max_worker_failures)
        self._sizing = Sizing(state, plan.role.placement) if plan.chooses_workers else None
        self._refusal: NotSplitError | None = None
        self._has_trained_here = self._takes_one_step = False
        #: By the kind of task. The first time, it may only have filled a cache.
        self._tasks_with_side_effects: collections.Counter[type] = collections.Counter()
        self._profile: tuple[bool, bool] | None = None
        self._workers: Workers | None = None
        self._reading = Reading(state, plan)
        self._in_process = InProcess(plan, state, self._warn_once, self._watch)
        if self._sizing is None and not plan.needs_no_workers:
            self._start_workers(pool)
        elif pool is not None:
            pool.close()

    @property
    def fallback(self) -> str | None:
        return self._fallback_of_call if self._refusal is None else self._refusal.reason

    @property
    def _fallback_of_call(self) -> str | None:
        if (context := enclosing_mode()) is not None:
            return (
                f"The call is inside {context}, which workers would not be. Enter that in a step."
            )
        return self._reading.fallback

    @property
    def worker_pids(self) -> list[int]:
        return self._workers.pids if self._workers else []

    @property
    def server_pids(self) -> list[int]:
        return self._workers.server_pids if self._workers else []

    @property
    def _active(self) -> Workers | None:
        """The workers, if it is they that take the next step."""
        is_here = self._refusal is not None or (self._sizing and not self._sizing.has_handed_over)
        return None if is_here else self._workers

    @property
    def _receiving_data(self) -> Workers | None:
        return None if self._refusal else self._workers

    def hand_over(self, placement: Placement) -> Pool | None:
        """Close, but leave the workers to a successor if they are placed as it wants."""
        self.state.passes.clear()
        return self._workers.hand_over(placement) if self._workers else None

    def begin_call(self) -> None:
        """Before a call from the user, who may have changed anything since the last one."""
        self.failures = FailureBudget(self.plan.settings.max_worker_failures)
        self.state.forget_open_rounds()
        self.state.ema_model.take_writes()
        self._reading.begin_call()
        if self._workers:
            self._workers.begin_call(self.failures)

    def end_call(self) -> None:
        self._in_process.end_call()

    def note_interruption(self) -> None:
        """Unless another call follows, remote hosts will wait for the script to be run again."""
        if self._workers:
            self._workers.note_interruption()

    def forget_dataset(self) -> None:
        """Look at the data set again before its next batch, as user code may have changed it."""
        self._in_process.forget_dataset()
        if self._workers:
            self._workers.forget_dataset()

    @contextlib.contextmanager
    def noticing_changes(self) -> Iterator[None]:
        """Around the user's code, which may look at the model and change it."""
        self._in_process.return_model()
        with self._active.noticing_changes() if self._active else contextlib.nullcontext():
            yield
            self.state.ema_model.take_writes()

    def restore(self, data: Any, saved: Checkpoint) -> None:
        self._in_process.return_model()
        if self._workers:
            self._workers.forget_replicas()
        open_pass = functools.partial(self._reading.resume_pass, data, self._receiving_data)
        restore(self.state, saved, data, open_pass)

    def begin_profile(self, operators: bool, sync_gpu: bool) -> None:
        self._profile = operators, sync_gpu
        self._in_process.timer.begin(operators, sync_gpu)
        if self._workers:
            self._workers.begin_profile(operators, sync_gpu)

    def end_profile(self) -> list[Operators]:
        own, self._profile = self._in_process.timer.end(), None
        others = self._workers.end_profile() if self._workers else []
        return [own, *others]

    def announce(self, payload: bytes) -> None:
        """Give this to each remote host's agent, and wait until those that live have it."""
        if self._workers:
            self._workers.announce(payload)

    def pass_over(self, data: Any, seed: int, listeners: Sequence[Any]) -> Cursor:
        """The unfinished pass over `data`, or a new one."""
        workers = self._receiving_data
        return self._reading.pass_over(data, seed, listeners, workers, self.forget_dataset)

    def end_pass(self, cursor: Cursor) -> None:
        self.state.passes.discard(cursor)
        self.state.open_rounds = None
        if cursor.position == 0:
            self.state.passes_begun -= 1

    def train(self, cursor: Cursor, segment: SegmentPlan) -> None:
        """Train a segment. A change of where steps run ends it early, or takes its place."""
        workers = None if self._fallback_of_call else self._active
        if workers and self._reading.writes_for_step(cursor, workers.count):
            workers.note_change()
        if (reason := self._fallback_of_call) is not None:
            if not self.state.job.is_exact:
                raise SideEffectError(f"{reason} {_USE_THE_DEFAULT}")
            self._warn_once(f"Training runs in this process, without workers. {reason}")
        elif self._sizing and self._refusal is None:
            self._follow_sizing(self._sizing, cursor)
        workers = None if reason or self._takes_one_step else self._active
        segment = self._reading.fitted(cursor, segment, workers.count if workers else None)
        if workers is None:
            return self._train_here(cursor, segment)
        self._in_process.forget_dataset()
        self._in_process.return_model()
        before = self.state.counters.all_batches
        refusal = workers.train(cursor, segment)
        if refusal is None:
            return None
        if not self.state.job.is_exact:
            raise SideEffectError(f"{refusal.reason} {_USE_THE_DEFAULT}")
        # A cache or a data-dependent initialisation changes state only once.
        is_first = before == self.state.counters.all_batches and not self._has_trained_here
        if refusal.cause == NotSplitError.CHANGED_STATE and is_first:
            self._takes_one_step = True
            return None
        return self._fall_back(refusal)

    def run_task(self, data: Any, seed: int, collector: Collector) -> None:
        """Give `collector` the result of each batch, computed with the user's own weights."""
        state = self.state
        if self._active:
            self._in_process.return_model()
        if self._active and state.job.is_exact and (obstacle := obstacle_in(state)):
            self._fall_back(obstacle)
        seed = derive_seed(seed, "task", state.tasks_begun + 1)
        kind = type(collector.task)
        is_here = self._tasks_with_side_effects[kind] > 1 or enclosing_mode() is not None
        workers = None if is_here else self._active
        if workers is not None:
            workers.check_task(collector.task)
        state.tasks_begun += 1
        dataset = workers.share_for_task(data) if workers else None
        with self._reading.for_task(data, seed, bool(dataset) or not workers) as cursor:
            if workers is None or not workers.run_task(cursor, dataset, collector):
                self._tasks_with_side_effects[kind] += workers is not None
                with self.noticing_changes() if self._active else contextlib.nullcontext():
                    try:
                        self._in_process.run_task(cursor, collector)
                    finally:
                        if self._active:
                            self._in_process.return_model()
        if cursor.position == 0:
            raise no_batches(cursor)

    def free_memory(self) -> None:
        if self._workers:
            self._workers.free_memory()

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self.state.passes.clear()

    def _watch(self, loader: Any) -> Snapshot | None:
        """A job that has fallen back reads ahead only if its plain loop would."""
        return None if self.fallback and not loader.num_workers else self._reading.watch()

    def _start_workers(self, pool: Pool | None = None) -> None:
        self._workers = Workers(self.plan, self.state, self.failures, self._warn_once, pool)
        if self._profile:
            self._workers.begin_profile(*self._profile)

    def _follow_sizing(self, sizing: Sizing, cursor: Cursor) -> None:
        if self._workers is None and (placement := sizing.placement_to_start()):
            if obstacle := obstacle_in(self.state):
                return self._fall_back(obstacle)
            role = dataclasses.replace(self.plan.role, placement=placement)
            self.plan = dataclasses.replace(self.plan, role=role)
            self._start_workers()
        if self._workers and not sizing.has_handed_over and sizing.batches_until_change() <= 0:
            # A data set that cannot be sent is sent in batches, from the next pass on.
            sizing.has_handed_over = not cursor.index_lists or self._workers.share(cursor.data)
        return None

    def _train_here(self, cursor: Cursor, segment: SegmentPlan) -> None:
        counting = None
        if self._takes_one_step:
            segment, self._takes_one_step = dataclasses.replace(segment, pause_after=1), False
        elif self._sizing and self._refusal is None:
            counting, left = self._sizing.counting(), self._sizing.batches_until_change()
            if left > 0:
                segment = dataclasses.replace(segment, pause_after=min(left, segment.pause_after))
        if self._workers:
            self._workers.forget_replicas()
        self._has_trained_here, before = True, self.state.counters.all_batches
        try:
            self._in_process.train(cursor, segment, counting)
        except ParallelTrainError:
            # It was the job that failed on the workers, and not the splitting of it.
            is_first = self.state.counters.all_batches == before
            if self._refusal and self._refusal.cause == NotSplitError.RAISED and is_first:
                self._refusal = None
            raise
        if self._refusal is not None:
            self._leave_workers(self._refusal)

    def _fall_back(self, refusal: NotSplitError) -> None:
        self._refusal = refusal
        if refusal.cause != NotSplitError.RAISED:
            self._leave_workers(refusal)

    def _leave_workers(self, refusal: NotSplitError) -> None:
        self._warn_once(f"Training goes on in this process, without workers. {refusal.reason}")
        # Other hosts hear of each call's outcome through them.
        if self._workers and self.plan.role.placement.listening is None:
            self._workers.close()
            self._workers = None
