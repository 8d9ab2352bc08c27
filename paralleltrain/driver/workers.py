"""Keeping workers warm, and running training and tasks on them."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from paralleltrain.config.placement import Placement
from paralleltrain.diagnostics.timing import Operators
from paralleltrain.driver import lazy
from paralleltrain.driver.datasets import SharedDatasets
from paralleltrain.driver.dispatcher import Dispatcher
from paralleltrain.driver.embeddings.host_memory import HostTableManager
from paralleltrain.driver.embeddings.manager import TableManager
from paralleltrain.driver.embeddings.servers import ServerTableManager
from paralleltrain.driver.plan import Plan
from paralleltrain.driver.segment import SegmentPlan
from paralleltrain.driver.trainer import Trainer
from paralleltrain.embeddings import HostDeviceMix, ParameterServer
from paralleltrain.errors import NotSplitError, ServerError
from paralleltrain.input.cursor import Cursor, UnsendableBatchError
from paralleltrain.job.tasks import Collector, Task
from paralleltrain.launch.failures import FailureBudget, WorkerLostError
from paralleltrain.launch.pool import Pool
from paralleltrain.protocol import messages
from paralleltrain.protocol.object_store import ObjectRef
from paralleltrain.protocol.runtime_env import RuntimeEnv
from paralleltrain.serialization import pickling
from paralleltrain.state.train_state import TrainState

logger = logging.getLogger("paralleltrain")

_LARGE_MODEL = 10_000_000

_Result = TypeVar("_Result")


class Workers:
    """When a worker is lost, the others go on as a smaller group until its replacement is ready.

    Any other failure ends them all, and the next call starts new ones.
    """

    def __init__(
        self,
        plan: Plan,
        state: TrainState,
        failures: FailureBudget,
        warn: Callable[[str], None],
        pool: Pool | None,
    ) -> None:
        self.plan, self.state = plan, state
        managers = {HostDeviceMix: HostTableManager, ParameterServer: ServerTableManager}
        manager = managers.get(type(state.job.table_placement), TableManager)
        self._tables = manager(state.job, state.optimizers)
        self._failures, self._warn = failures, warn
        self._may_share_weights = True
        self._coverage: str | None = None
        self._refusal: NotSplitError | None = None
        #: The position before which to pause, as the step there has raised.
        self._raised_at = 0
        self._start(pool)

    def hand_over(self, placement: Placement) -> Pool | None:
        """Close, but leave the workers to a successor if they are placed as it wants."""
        if not self._pool.is_open or placement != self.plan.role.placement:
            self.close()
            return None
        with self._ending_workers_on_failure():
            self._regroup(whole=True)
        self._tables.close()
        return self._pool

    def _start(self, pool: Pool | None = None) -> None:
        is_large = self.state.job.dense_gradient_size() >= _LARGE_MODEL
        self._pool = pool or Pool(replace(self.plan.role.placement, has_large_model=is_large))
        self._tables.start(self._pool)
        self._datasets = SharedDatasets(self._pool, self.plan.loading_processes)
        self._begin_group()

    def _begin_group(self) -> None:
        pool = self._pool
        if pool.size:
            self.state.regroup(pool.size, self.plan.strategy(pool.size))
        self._trainer = Trainer(
            self.plan, self.state, pool, self._tables, self._warn, self._may_share_weights
        )
        self._datasets.begin_group()
        pool.expect(self._failures, self.state.modules_needed)
        logger.debug("Training on %d worker(s) of %d host(s)", pool.size, len(pool.hosts))

    def _regroup(self, whole: bool = False, needs_one: bool = False) -> None:
        """Make a new group of the workers that are ready, or of all once they are."""
        while True:
            with contextlib.suppress(WorkerLostError):
                self._pool.wait_until_ready()
                self._pool.disband()
                self._note_refusal(self._pool.take_refusal())
                self._trainer.free_memory()
                self._pool.form_group(whole, needs_one)
                return self._begin_group()

    def _note_refusal(self, refusal: NotSplitError | None) -> None:
        if refusal is not None and refusal.cause == NotSplitError.NEEDS_REPLICAS:
            self._may_share_weights = False
        elif refusal is not None and refusal.cause == NotSplitError.UNTRIED:
            self._coverage = refusal.reason
        elif refusal is not None:
            self._refusal = refusal

    def _surviving(self, action: Callable[[], _Result]) -> _Result:
        """Do it again, with the workers that are left, whenever one is lost."""
        with self._ending_workers_on_failure():
            while True:
                try:
                    return action()
                except WorkerLostError:
                    self._regroup()

    @property
    def pids(self) -> list[int]:
        return self._pool.pids if self._pool.is_open else []

    @property
    def count(self) -> int:
        """This host's, or the group's if the driver has none of its own."""
        return max(self._pool.size, 1) if self._pool.is_headless else len(self.pids)

    @property
    def server_pids(self) -> list[int]:
        return list(self._tables.server_pids)

    def begin_call(self, failures: FailureBudget) -> None:
        if self._pool.is_open and self._pool.has_lost_a_worker():
            logger.warning("A worker died while idle. Starting the workers again.")
            self._pool.kill()
            self.close()
        self._failures = failures
        with self._ending_workers_on_failure():
            self._pool.expect_restart(False)
            self._pool.expect(self._failures, self.state.modules_needed)
            # A seed fixes a call's bits only if the call begins with every worker.
            if self._pool.is_short or self._pool.has_joining_workers:
                self._regroup(whole=True)
        self._trainer.replicas.is_stale = True
        self._pool.output.forget()
        self.forget_dataset()

    def note_interruption(self) -> None:
        self._pool.expect_restart(True)

    def forget_dataset(self) -> None:
        self._datasets.forget()

    def noticing_changes(self) -> contextlib.AbstractContextManager[None]:
        return self._trainer.replicas.noticing_changes()

    def note_change(self) -> None:
        """Of something that a step can read."""
        self._trainer.replicas.is_stale = True

    def forget_replicas(self) -> None:
        self._trainer.replicas.forget()

    def begin_profile(self, operators: bool, sync_gpu: bool) -> None:
        self._pool.post_to_all(messages.BeginProfile(operators, sync_gpu))

    def end_profile(self) -> list[Operators]:
        return self._surviving(lambda: self._pool.call_all(messages.EndProfile()))

    def announce(self, payload: bytes) -> None:
        if self._pool.is_open:
            self._pool.announce(payload)
            self._surviving(lambda: self._pool.wait_for_hosts())

    def share(self, data: Any) -> bool:
        """Whether the workers can load this training data's batches from index lists."""
        with self._ending_workers_on_failure():
            return self._datasets.offer(data)

    def train(self, cursor: Cursor, segment: SegmentPlan) -> NotSplitError | None:
        """Train a segment, and return why the job cannot be split if that ends it early.

        A change of the group also ends it early, or takes its place.
        """
        with self._ending_workers_on_failure():
            if not self._pool.size:
                self._regroup(needs_one=segment.is_flush or not segment.should_stop())
                return None
            try:
                if segment.is_flush or not self._pool.has_joining_workers:
                    self._train(cursor, segment)
                    return None
            except WorkerLostError:
                pass
            except NotSplitError as obstacle:
                return obstacle
            self._regroup()
        refusal, self._refusal = self._refusal, None
        if refusal and refusal.cause == NotSplitError.RAISED:
            # Workers train the lost rounds again, so that the driver tries only that step.
            self._raised_at = refusal.position or 0
            return None if self._raised_at > cursor.position else refusal
        return refusal

    def _train(self, cursor: Cursor, segment: SegmentPlan) -> None:
        if (ahead := self._raised_at - cursor.position) > 0:
            segment = replace(segment, pause_after=min(ahead, segment.pause_after))
        else:
            self._raised_at = 0
        if self._trainer.replicas.is_stale:
            self._shape_lazy_layers(cursor, None)
        self._trainer.load(segment.is_checkpointed)
        if self._coverage is not None:
            self._pool.post_to_all(messages.RestoreCoverage(self._coverage))
            self._coverage = None
        self._pool.expect(self._failures, self.state.modules_needed)
        cursor.prepare = functools.partial(self._datasets.prepare, cursor)
        try:
            self._trainer.train(cursor, segment)
        except ServerError:  # The model is further back than the cursor.
            self.state.passes.discard(cursor)
            raise
        except UnsendableBatchError as error:
            self.state.passes.after_failure(cursor, error.position)
            raise
        except BaseException:
            if self._pool.failed_position is not None or cursor.has_failed:
                self.state.passes.after_failure(cursor, self._pool.failed_position)
            raise
        finally:
            cursor.prepare = None

    def check_task(self, task: Task) -> None:
        """In the synchronous mode, `obstacle_in` must have checked the job."""
        job = self.state.job
        with job.naming_what_fails_to_pickle(metrics=task):
            pickling.fingerprint(task if job.is_exact else (job, task))

    def share_for_task(self, data: Any) -> ObjectRef | None:
        with self._ending_workers_on_failure():
            return self._datasets.for_task(data)

    def run_task(self, cursor: Cursor, dataset: ObjectRef | None, collector: Collector) -> bool:
        """False if it has side effects. The batches that are left are then in the cursor."""
        self._surviving(lambda: self._run_task(cursor, dataset, collector))
        refusal, self._refusal = self._refusal, None
        if refusal is not None:
            logger.info("This process evaluates and predicts by itself. %s", refusal.reason)
        return refusal is None

    def _run_task(self, cursor: Cursor, dataset: ObjectRef | None, collector: Collector) -> None:
        if self._refusal is not None:
            return
        if not self._pool.size:
            self._regroup(needs_one=True)
        job, pool = self.state.job, self._pool
        self._shape_lazy_layers(cursor, collector.task)
        if self._tables.refresh(pool):
            self._trainer.replicas.is_stale = True
        replicas = self._trainer.replicas
        borrowed, drops = replicas.lend()
        packed = pickling.dump_shared((job, collector.task), {**borrowed, **self._tables.proxies()})
        ref = pool.objects.put("weights", *packed, job.frozen_addresses())
        tables = self._tables.access(is_for_training=False)
        pool.post_to_all(messages.BeginTask(RuntimeEnv.capture(), ref, dataset, tables, drops))
        # Evaluation has no step to keep exact, and whole batches are right for any model.
        settings = self.plan.settings
        splits = settings.full_batch and not job.is_exact
        with Dispatcher(pool, cursor, settings.prefetch_buffer, splits=splits) as dispatcher:
            pool.wait_until_ready()

            def add(result: Any) -> None:
                collector.add(result)
                self._failures.note_progress(cursor.seed_at(0))

            dispatcher.collect_in_order(add)
        if any(pool.call_all(messages.EndTask())):
            replicas.forget()

    def free_memory(self) -> None:
        if self._pool.is_open:
            self._surviving(lambda: self._pool.call_all(messages.Unload()))
            self._trainer.free_memory()
            self._pool.free_memory()
            self.forget_dataset()

    def close(self) -> None:
        self._trainer.close()
        self._tables.close()
        self._pool.close()

    @contextlib.contextmanager
    def _ending_workers_on_failure(self) -> Iterator[None]:
        if not self._pool.is_open:
            self._start()
        try:
            yield
        except BaseException:
            self._pool.kill()
            self.close()
            raise

    def _shape_lazy_layers(self, cursor: Cursor, task: Task | None) -> None:
        if lazy.unshaped(self.state.job):
            with Dispatcher(self._pool, cursor, self.plan.settings.prefetch_buffer) as dispatcher:
                lazy.shape_for(self.state, cursor, dispatcher.first_batch, task)
