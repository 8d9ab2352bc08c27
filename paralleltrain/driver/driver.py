"""The engine's front: it keeps workers warm, and runs training and tasks on them."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from paralleltrain.checkpoint.checkpoint import Checkpoint
from paralleltrain.config.placement import Placement
from paralleltrain.diagnostics.timing import Operators
from paralleltrain.driver import lazy, saving
from paralleltrain.driver.dispatcher import Dispatcher
from paralleltrain.driver.embeddings.host_memory import HostTableManager
from paralleltrain.driver.embeddings.manager import TableManager
from paralleltrain.driver.embeddings.servers import ServerTableManager
from paralleltrain.driver.plan import Plan
from paralleltrain.driver.segment import SegmentPlan
from paralleltrain.driver.trainer import Trainer
from paralleltrain.embeddings import HostDeviceMix, ParameterServer
from paralleltrain.errors import DataError, ServerError
from paralleltrain.input import positions
from paralleltrain.input.cursor import Cursor
from paralleltrain.input.indices import fetcher_for
from paralleltrain.input.passes import UnfinishedPasses
from paralleltrain.input.positions import DataPosition
from paralleltrain.input.seeds import PrivateRandom, derive_seed
from paralleltrain.job.tasks import Collector, Task
from paralleltrain.launch.failures import FailureBudget, WorkerLostError
from paralleltrain.launch.pool import Pool
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.protocol import messages
from paralleltrain.protocol.object_store import ObjectRef
from paralleltrain.protocol.runtime_env import RuntimeEnv
from paralleltrain.serialization import pickling
from paralleltrain.state.agreed import AgreedState

logger = logging.getLogger("paralleltrain")

_Result = TypeVar("_Result")


class Driver:
    """What must outlive a worker is kept here: the position in the data, and each slot's state.

    When a worker is lost, the others go on as a smaller group until its replacement is ready.
    Any other failure ends them all, and the next call starts new ones.
    """

    def __init__(self, plan: Plan, placement: Placement, pool: Pool | None = None) -> None:
        self._plan = plan
        self._placement = placement
        self._agreed = AgreedState(plan.job, plan.optimizer, placement.workers)
        self._unfinished = UnfinishedPasses()
        homes = {HostDeviceMix: HostTableManager, ParameterServer: ServerTableManager}
        home = homes.get(type(plan.job.table_placement), TableManager)
        self._tables = home(plan.job, optimizers_in(plan.optimizer))
        self._passes_begun = 0
        self._tasks_begun = 0
        #: Those of the user's current call.
        self.failures = FailureBudget(plan.max_worker_failures)
        self._start(pool)

    def replanned(self, plan: Plan, placement: Placement) -> "Driver":
        """A successor for another plan. It gets these workers, if they are placed as it wants."""
        if not self._pool.is_open or placement != self._placement:
            self.close()
            return Driver(plan, placement)
        self._unfinished.clear()
        with self._ending_workers_on_failure():
            self._regroup(whole=True)
        self._tables.close()
        return Driver(plan, placement, self._pool)

    def _start(self, pool: Pool | None = None) -> None:
        self._pool = pool or Pool(self._placement)
        self._tables.start(self._pool)
        self._shared_loader: Any = None
        self._shared_dataset: ObjectRef | None = None
        self._begin_group()

    def _begin_group(self) -> None:
        pool = self._pool
        self._agreed.regroup(pool.size, self._plan.syncing(pool.size).rules)
        self._trainer = Trainer(self._plan, pool, self._agreed, self._tables)
        self._loaded_dataset: ObjectRef | None = None
        pool.expect(self.failures, self._agreed.modules_needed)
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

    @property
    def needs_flush(self) -> bool:
        """Whether the sync rule may be holding something back from the driver's model."""
        return self._agreed.needs_flush

    @property
    def must_flush(self) -> bool:
        """Whether what an earlier group held back must be folded in, before this one adds to it."""
        return self._agreed.needs_flush and self._agreed.is_regrouped

    def begin_call(self) -> None:
        """Before a call from the user, who may have changed anything since the last one."""
        if self._pool.is_open and self._pool.has_lost_a_worker():
            logger.warning("A worker died while idle. Starting the workers again.")
            self._pool.kill()
            self._close_pool()
        self.failures = FailureBudget(self._plan.max_worker_failures)
        with self._ending_workers_on_failure():
            self._pool.expect(self.failures, self._agreed.modules_needed)
            # A seed fixes a call's bits only if the call begins with every worker.
            if self._pool.is_short or self._pool.has_newcomers:
                self._regroup(whole=True)
        self._trainer.forget_replicas()
        self._agreed.forget_open_rounds()
        self.forget_dataset()

    def forget_dataset(self) -> None:
        """Look at the data set again before its next batch, as user code may have changed it."""
        self._shared_loader = None

    def noticing_changes(self) -> contextlib.AbstractContextManager[None]:
        return self._trainer.noticing_changes()

    def capture(self, data: Any, cursor: Cursor | None) -> dict[str, Any]:
        """The state between two segments, in a pass or (None) between passes."""
        cursor = cursor or self._unfinished.find(data)
        place = {
            "passes begun": self._passes_begun,
            "tasks begun": self._tasks_begun,
            "order": cursor.order_state if cursor else positions.order_state(data),
            "pass": cursor.bookmark().stored() if cursor else None,
            "trained": vars(cursor.trained) if cursor else None,
        }
        return {"training": saving.capture(self._plan, self._agreed), "data": place}

    def differences(self, saved: Checkpoint) -> list[str]:
        return saving.differences(self._plan, self._agreed, saved)

    def restore(self, data: Any, saved: Checkpoint) -> None:
        """Go back to what `capture` returned."""
        saving.restore(self._plan, self._agreed, saved)
        place = saved.state["data"]
        self._passes_begun, self._tasks_begun = place["passes begun"], place["tasks begun"]
        start = DataPosition.from_stored(place["pass"]) if place["pass"] else None
        cursor = self._unfinished.find(data)
        # A stream's buffered batches cannot be read again.
        if cursor is not None and not (cursor.is_one_shot or cursor.bookmark() == start):
            self._unfinished.discard(cursor)
            cursor = None
        if cursor is None:
            positions.set_order_state(data, place["order"])
        if start is not None:
            cursor = cursor or self._begin_pass(data, start.seed, start)
            cursor.trained = MetricAccumulator(**place["trained"])

    def forget_open_rounds(self) -> None:
        self._agreed.forget_open_rounds()

    def take_unreported(self) -> MetricAccumulator:
        """What a failure left committed, without a call of `on_round`."""
        total = MetricAccumulator()
        while self._trainer.unreported:
            total.add(self._trainer.unreported.popleft())
        return total

    def begin_profile(self, operators: bool, sync_gpu: bool) -> None:
        self._pool.post_to_all(messages.BeginProfile(operators, sync_gpu))

    def end_profile(self) -> list[Operators]:
        return self._surviving(lambda: self._pool.call_all(messages.EndProfile()))

    def announce(self, news: bytes) -> None:
        """Give this to each remote host's agent, and wait until those that live have it."""
        if self._pool.is_open:
            self._pool.announce(news)
            self._surviving(lambda: self._pool.wait_for_hosts())

    def pass_over(self, data: Any, seed: int) -> Cursor:
        """The unfinished pass over `data`, or a new one."""
        cursor = self._unfinished.find(data)
        if cursor is None:
            cursor = self._begin_pass(data, derive_seed(seed, "pass", self._passes_begun))
            self._passes_begun += 1
        return cursor

    def _begin_pass(self, data: Any, seed: int, start: DataPosition | None = None) -> Cursor:
        with self._ending_workers_on_failure():
            index_lists = self._share_for_training(data)
        cursor = self._open(data, seed, index_lists, start)
        self._unfinished.add(cursor)
        return cursor

    def end_pass(self, cursor: Cursor) -> None:
        self._unfinished.discard(cursor)
        self._agreed.unclosed = None
        if cursor.position == 0:
            self._passes_begun -= 1

    def train(self, cursor: Cursor, orders: SegmentPlan) -> None:
        """Train a segment. A change of the group ends it early, or takes its place."""
        with self._ending_workers_on_failure():
            try:
                if orders.flushing or not self._pool.has_newcomers:
                    return self._train(cursor, orders)
            except WorkerLostError:
                pass
            self._regroup()

    def _train(self, cursor: Cursor, orders: SegmentPlan) -> None:
        if not self._trainer.is_loaded:
            self._shape_lazy_layers(cursor, None)
        self._trainer.load(orders.is_checkpointed)
        self._pool.expect(self.failures, self._agreed.modules_needed)
        if cursor.index_lists and not self._share_for_training(cursor.data):
            self._unfinished.discard(cursor)
            raise DataError(
                "The data set can no longer be sent to the workers, so its unfinished pass "
                "has been dropped. Call fit again to begin a new one."
            )
        dataset = self._shared_dataset
        if cursor.index_lists and dataset is not None and dataset is not self._loaded_dataset:
            self._pool.post_to_all(messages.LoadDataset(dataset))
            self._loaded_dataset = dataset
        try:
            self._trainer.train(cursor, orders)
        except ServerError:  # The model is further back than the cursor.
            self._unfinished.discard(cursor)
            raise
        except BaseException:
            if self._pool.failed_position is not None or cursor.has_failed:
                self._unfinished.after_failure(cursor, self._pool.failed_position)
            raise

    def run_task(self, data: Any, seed: int, collector: Collector) -> None:
        """Give `collector` the result of each batch, computed with the driver's own weights."""
        job = self._plan.job
        with job.naming_what_fails_to_pickle(metrics=collector.task):
            pickling.fingerprint((job, collector.task))
        self._tasks_begun += 1
        with self._ending_workers_on_failure():
            dataset = self._share(data, "evaluation data")
            cursor = self._open(data, derive_seed(seed, "task", self._tasks_begun), bool(dataset))
        with contextlib.closing(cursor):
            self._surviving(lambda: self._run_task(cursor, dataset, collector))
        if cursor.position == 0:
            raise no_batches(cursor)

    def _run_task(self, cursor: Cursor, dataset: ObjectRef | None, collector: Collector) -> None:
        job, pool = self._plan.job, self._pool
        self._shape_lazy_layers(cursor, collector.task)
        if self._tables.refresh(pool):
            self._trainer.forget_replicas()
        packed = pickling.dump_shared((job, collector.task), self._tables.stand_ins())
        ref = pool.objects.put("weights", *packed, job.frozen_addresses())
        tables = self._tables.access(is_for_training=False)
        pool.post_to_all(messages.BeginTask(RuntimeEnv.capture(), ref, dataset, tables))
        with Dispatcher(pool, cursor, self._plan.prefetch) as dispatcher:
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
        self._unfinished.clear()

    def _close_pool(self) -> None:
        self._trainer.close()
        self._tables.close()
        self._pool.close()

    def _ensure_workers(self) -> None:
        if not self._pool.is_open:
            self._start()

    @contextlib.contextmanager
    def _ending_workers_on_failure(self) -> Iterator[None]:
        self._ensure_workers()
        try:
            yield
        except BaseException:
            self._pool.kill()
            self._close_pool()
            raise

    def _shape_lazy_layers(self, cursor: Cursor, task: Task | None) -> None:
        job = self._plan.job
        if not lazy.unshaped(job):
            return
        with Dispatcher(self._pool, cursor, 0) as dispatcher:
            try:
                batch = dispatcher.first_batch()
            except DataError:
                self._unfinished.after_failure(cursor, None)
                raise
        if batch is None:
            self._unfinished.discard(cursor)
            raise no_batches(cursor)
        with PrivateRandom(cursor.seed_at(-1)):
            lazy.shape_layers(job, self._plan.optimizer, batch, task)

    def _open(
        self, data: Any, seed: int, index_lists: bool, start: DataPosition | None = None
    ) -> Cursor:
        background, splitter = self._plan.prefetch != 0, self._plan.job.splitter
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
