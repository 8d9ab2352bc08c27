"""The driver's side of a wrapper: it keeps workers warm, and runs training and tasks on them."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from paralleltrain.checkpoint.checkpoint import Checkpoint
from paralleltrain.checkpoint.train_state import restore
from paralleltrain.config.placement import Placement
from paralleltrain.diagnostics.timing import Operators
from paralleltrain.driver import lazy
from paralleltrain.driver.dispatcher import Dispatcher
from paralleltrain.driver.embeddings.host_memory import HostTableManager
from paralleltrain.driver.embeddings.manager import TableManager
from paralleltrain.driver.embeddings.servers import ServerTableManager
from paralleltrain.driver.plan import Plan
from paralleltrain.driver.segment import SegmentPlan
from paralleltrain.driver.trainer import Trainer
from paralleltrain.embeddings import HostDeviceMix, ParameterServer
from paralleltrain.errors import DataError, ServerError
from paralleltrain.input.cursor import Cursor
from paralleltrain.input.indices import fetcher_for
from paralleltrain.input.positions import DataPosition
from paralleltrain.input.seeds import PrivateRandom, derive_seed
from paralleltrain.job.tasks import Collector, Task
from paralleltrain.launch.failures import FailureBudget, WorkerLostError
from paralleltrain.launch.pool import Pool
from paralleltrain.protocol import messages
from paralleltrain.protocol.object_store import ObjectRef
from paralleltrain.protocol.runtime_env import RuntimeEnv
from paralleltrain.serialization import pickling
from paralleltrain.state.train_state import TrainState

logger = logging.getLogger("paralleltrain")

_Result = TypeVar("_Result")


class Driver:
    """When a worker is lost, the others go on as a smaller group until its replacement is ready.

    Any other failure ends them all, and the next call starts new ones.
    """

    def __init__(self, plan: Plan, state: TrainState, pool: Pool | None = None) -> None:
        self.plan, self.state = plan, state
        managers = {HostDeviceMix: HostTableManager, ParameterServer: ServerTableManager}
        manager = managers.get(type(state.job.table_placement), TableManager)
        self._tables = manager(state.job, state.optimizers)
        self._warn_once = functools.cache(lambda text: logger.warning("%s", text))
        #: Those of the user's current call.
        self.failures = FailureBudget(plan.settings.max_worker_failures)
        self._start(pool)

    def hand_over(self, placement: Placement) -> Pool | None:
        """Close, but leave the workers to a successor if they are placed as it wants."""
        if not self._pool.is_open or placement != self.plan.role.placement:
            self.close()
            return None
        self.state.passes.clear()
        with self._ending_workers_on_failure():
            self._regroup(whole=True)
        self._tables.close()
        return self._pool

    def _start(self, pool: Pool | None = None) -> None:
        self._pool = pool or Pool(self.plan.role.placement)
        self._tables.start(self._pool)
        self._shared_loader: Any = None
        self._shared_dataset: ObjectRef | None = None
        self._begin_group()

    def _begin_group(self) -> None:
        pool = self._pool
        self.state.regroup(pool.size, self.plan.strategy(pool.size))
        self._trainer = Trainer(self.plan, self.state, pool, self._tables, self._warn_once)
        self._loaded_dataset: ObjectRef | None = None
        pool.expect(self.failures, self.state.modules_needed)
        logger.debug("Training on %d worker(s) of %d host(s)", pool.size, len(pool.hosts))

    def _regroup(self, whole: bool = False) -> None:
        """Make a new group of the workers that are ready, or of all once they are."""
        while True:
            with contextlib.suppress(WorkerLostError):
                self._pool.wait_until_ready()
                self._pool.disband()
                self._trainer.free_memory()
                self._pool.form_group(whole)
                return self._begin_group()

    def _surviving(self, action: Callable[[], _Result]) -> _Result:
        """Do it again, with the workers that are left, whenever one is lost."""
        with self._ending_workers_on_failure():
            while True:
                try:
                    return action()
                except WorkerLostError:
                    self._regroup()

    @property
    def worker_pids(self) -> list[int]:
        return self._pool.pids if self._pool.is_open else []

    @property
    def server_pids(self) -> list[int]:
        return list(self._tables.server_pids)

    def begin_call(self) -> None:
        """Before a call from the user, who may have changed anything since the last one."""
        if self._pool.is_open and self._pool.has_lost_a_worker():
            logger.warning("A worker died while idle. Starting the workers again.")
            self._pool.kill()
            self._close_pool()
        self.failures = FailureBudget(self.plan.settings.max_worker_failures)
        with self._ending_workers_on_failure():
            self._pool.expect(self.failures, self.state.modules_needed)
            # A seed fixes a call's bits only if the call begins with every worker.
            if self._pool.is_short or self._pool.has_joining_workers:
                self._regroup(whole=True)
        self._trainer.replicas.is_stale = True
        self.state.forget_open_rounds()
        self.forget_dataset()

    def forget_dataset(self) -> None:
        """Look at the data set again before its next batch, as user code may have changed it."""
        self._shared_loader = None

    def noticing_changes(self) -> contextlib.AbstractContextManager[None]:
        return self._trainer.replicas.noticing_changes()

    def restore(self, data: Any, saved: Checkpoint) -> None:
        self._trainer.replicas.forget()
        restore(self.state, saved, data, lambda start: self._begin_pass(data, start.seed, start))

    def begin_profile(self, operators: bool, sync_gpu: bool) -> None:
        self._pool.post_to_all(messages.BeginProfile(operators, sync_gpu))

    def end_profile(self) -> list[Operators]:
        return self._surviving(lambda: self._pool.call_all(messages.EndProfile()))

    def announce(self, payload: bytes) -> None:
        """Give this to each remote host's agent, and wait until those that live have it."""
        if self._pool.is_open:
            self._pool.announce(payload)
            self._surviving(lambda: self._pool.wait_for_hosts())

    def pass_over(self, data: Any, seed: int) -> Cursor:
        """The unfinished pass over `data`, or a new one."""
        cursor = self.state.passes.find(data)
        if cursor is None:
            cursor = self._begin_pass(data, derive_seed(seed, "pass", self.state.passes_begun))
            self.state.passes_begun += 1
        return cursor

    def _begin_pass(self, data: Any, seed: int, start: DataPosition | None = None) -> Cursor:
        with self._ending_workers_on_failure():
            index_lists = self._share_for_training(data)
        cursor = self._open(data, seed, index_lists, start)
        self.state.passes.add(cursor)
        return cursor

    def end_pass(self, cursor: Cursor) -> None:
        self.state.passes.discard(cursor)
        self.state.open_rounds = None
        if cursor.position == 0:
            self.state.passes_begun -= 1

    def train(self, cursor: Cursor, segment: SegmentPlan) -> None:
        """Train a segment. A change of the group ends it early, or takes its place."""
        with self._ending_workers_on_failure():
            try:
                if segment.is_flush or not self._pool.has_joining_workers:
                    return self._train(cursor, segment)
            except WorkerLostError:
                pass
            self._regroup()

    def _train(self, cursor: Cursor, segment: SegmentPlan) -> None:
        if self._trainer.replicas.is_stale:
            self._shape_lazy_layers(cursor, None)
        self._trainer.load(segment.is_checkpointed)
        self._pool.expect(self.failures, self.state.modules_needed)
        if cursor.index_lists and not self._share_for_training(cursor.data):
            self.state.passes.discard(cursor)
            raise DataError(
                "The data set can no longer be sent to the workers, so its unfinished pass "
                "has been dropped. Call fit again to begin a new one."
            )
        dataset = self._shared_dataset
        if cursor.index_lists and dataset is not None and dataset is not self._loaded_dataset:
            self._pool.post_to_all(messages.LoadDataset(dataset))
            self._loaded_dataset = dataset
        try:
            self._trainer.train(cursor, segment)
        except ServerError:  # The model is further back than the cursor.
            self.state.passes.discard(cursor)
            raise
        except BaseException:
            if self._pool.failed_position is not None or cursor.has_failed:
                self.state.passes.after_failure(cursor, self._pool.failed_position)
            raise

    def run_task(self, data: Any, seed: int, collector: Collector) -> None:
        """Give `collector` the result of each batch, computed with the user's own weights."""
        job = self.state.job
        with job.naming_what_fails_to_pickle(metrics=collector.task):
            pickling.fingerprint((job, collector.task))
        self.state.tasks_begun += 1
        with self._ending_workers_on_failure():
            dataset = self._share(data, "evaluation data")
            cursor = self._open(
                data, derive_seed(seed, "task", self.state.tasks_begun), bool(dataset)
            )
        with contextlib.closing(cursor):
            self._surviving(lambda: self._run_task(cursor, dataset, collector))
        if cursor.position == 0:
            raise no_batches(cursor)

    def _run_task(self, cursor: Cursor, dataset: ObjectRef | None, collector: Collector) -> None:
        job, pool = self.state.job, self._pool
        self._shape_lazy_layers(cursor, collector.task)
        if self._tables.refresh(pool):
            self._trainer.replicas.is_stale = True
        packed = pickling.dump_shared((job, collector.task), self._tables.proxies())
        ref = pool.objects.put("weights", *packed, job.frozen_addresses())
        tables = self._tables.access(is_for_training=False)
        pool.post_to_all(messages.BeginTask(RuntimeEnv.capture(), ref, dataset, tables))
        with Dispatcher(pool, cursor, self.plan.settings.prefetch_buffer) as dispatcher:
            pool.wait_until_ready()
            dispatcher.collect_in_order(collector.add)
        pool.call_all(messages.EndTask())

    def free_memory(self) -> None:
        if self._pool.is_open:
            self._surviving(lambda: self._pool.call_all(messages.Unload()))
            self._trainer.free_memory()
            self._pool.objects.clear()
            self.forget_dataset()

    def close(self) -> None:
        self._close_pool()
        self.state.passes.clear()

    def _close_pool(self) -> None:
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
            self._close_pool()
            raise

    def _shape_lazy_layers(self, cursor: Cursor, task: Task | None) -> None:
        job = self.state.job
        if not lazy.unshaped(job):
            return
        with Dispatcher(self._pool, cursor, 0) as dispatcher:
            try:
                batch = dispatcher.first_batch()
            except DataError:
                self.state.passes.after_failure(cursor, None)
                raise
        if batch is None:
            self.state.passes.discard(cursor)
            raise no_batches(cursor)
        with PrivateRandom(cursor.seed_at(-1)):
            lazy.shape_layers(job, self.state.optimizer, batch, task)

    def _open(
        self, data: Any, seed: int, index_lists: bool, start: DataPosition | None = None
    ) -> Cursor:
        background, splitter = self.plan.settings.prefetch_buffer != 0, self.state.job.splitter
        return Cursor(
            data,
            seed,
            index_lists=index_lists,
            background=background,
            start=start,
            splitter=splitter,
        )

    def _share_for_training(self, data: Any) -> bool:
        if self._shared_loader is not data:
            self._shared_dataset = self._share(data, "training data")
            self._shared_loader = None if self._shared_dataset is None else data
        return self._shared_loader is data

    def _share(self, data: Any, name: str) -> ObjectRef | None:
        """Share a DataLoader's data set, if workers can load its batches from index lists."""
        fetcher = fetcher_for(data)
        if fetcher is None:
            return None
        try:
            return self._pool.objects.put_if_changed(name, *pickling.dump_shared(fetcher))
        except Exception as error:
            logger.info("The %s will be loaded in this process, not by workers: %s", name, error)
            return None


def no_batches(cursor: Cursor) -> DataError:
    if cursor.is_one_shot:
        fix = "An iterator or generator can be read only once; pass a DataLoader or a list."
    elif getattr(cursor.data, "drop_last", False):
        fix = "drop_last=True drops a data set that is smaller than batch_size; lower batch_size."
    else:
        fix = "Check that the data set holds samples, and that its iterator starts afresh."
    return DataError(f"The data is empty: it gave no batches. {fix}")
