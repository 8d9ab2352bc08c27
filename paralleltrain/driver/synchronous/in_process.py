"""Training and evaluating in the user's own process: a plain loop, which is right for any step."""

import collections
import contextlib
import dataclasses
import math
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from paralleltrain.config.job_checks import check_model, check_optimizers
from paralleltrain.diagnostics.timing import Phase, PhaseTimer, Timings
from paralleltrain.driver import lazy
from paralleltrain.driver.plan import Plan
from paralleltrain.driver.segment import SegmentPlan
from paralleltrain.driver.synchronous.given import GivenBatches
from paralleltrain.driver.synchronous.late_steps import LateSteps
from paralleltrain.driver.synchronous.loading import ParallelLoading, Watch
from paralleltrain.driver.synchronous.outline import JobOutline
from paralleltrain.driver.synchronous.reader import Reader, is_itemwise
from paralleltrain.driver.synchronous.sizing import has_large_products
from paralleltrain.errors import DataError, DivergedError, NotFiniteError, WorkerError
from paralleltrain.input.cursor import Batch, Cursor
from paralleltrain.input.dependence import Dependence
from paralleltrain.input.references import Snapshot
from paralleltrain.input.seeds import generators_kept
from paralleltrain.job.ema import AverageUpdates
from paralleltrain.job.layer_modes import enter_training_mode
from paralleltrain.job.tasks import Collector, encoded
from paralleltrain.kernels import keeping_installed
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.metrics.late import Late
from paralleltrain.optim.groups import parameters_in
from paralleltrain.serialization import wire
from paralleltrain.state.hyperparameters import note_steps, step_scheduler
from paralleltrain.state.reachable.host_tensors import lending_host_tensors
from paralleltrain.state.reachable.walk import places_in
from paralleltrain.state.train_state import TrainState
from paralleltrain.system.allocator import keeping_freed_memory
from paralleltrain.system.signals import DeferredSignals
from paralleltrain.system.streams import has_streams
from paralleltrain.worker.finite import FiniteCheck
from paralleltrain.worker.splitting.late_rounds import MOST_STEPS_AHEAD
from paralleltrain.worker.step import BuiltInStep, TrainingStep, UsersStep
from paralleltrain.worker.strategies.base import RoundEnd, Strategy

_NOTHING = contextlib.nullcontext()
# After so many segments of one step, the call's later ones are taken to be as short.
_MANY_SINGLE_STEPS = 4


class _Alone(Strategy):
    """With no other replica, it only keeps a gradient that is not finite from the weights."""

    def __init__(self, finite: FiniteCheck) -> None:
        self._finite = finite

    def after_backward(self, optimizer: Optimizer) -> None:
        if not hasattr(optimizer, "found_inf"):  # With that, a GradScaler has it skip the step.
            self._finite.check_gradients(parameters_in(optimizer))
            self._finite.check_buffers()

    def end_round(self, round: RoundEnd) -> None:
        pass

    def snapshot(self, round: RoundEnd) -> None:
        pass


@dataclasses.dataclass
class _Prepared:
    """What one segment leaves to the call's next. Making it takes as long as a small step."""

    outline: JobOutline
    strategy: Strategy | None = None
    step: TrainingStep | None = None


class InProcess:
    """It reads a batch only when the one before has been trained, unless nothing can tell.

    Args:
        watch: Takes note of what the training data shares with the run.
    """

    def __init__(
        self, plan: Plan, state: TrainState, warn: Callable[[str], None], watch: Watch
    ) -> None:
        self._plan, self._state, self._job, self._warn = plan, state, state.job, warn
        self._watch = watch
        #: The training data's. It lasts through a call's epochs.
        self._loading: ParallelLoading | None = None
        self.timer = PhaseTimer(self._device)
        #: The ids of the schedulers that the train_step has been seen to step itself.
        self._left_to_step: set[int] = set()
        #: What lasts until the call ends.
        self._kept: contextlib.ExitStack | None = None
        self._single_steps = 0
        #: Where the user has put the model, while it is elsewhere.
        self._home: torch.device | None = None
        #: Whether this call's steps can reach a tensor on the host, once that is known.
        self._has_host_tensors: bool | None = None
        self._prepared: _Prepared | None = None
        job = self._job
        self._average = None if job.ema is None else AverageUpdates(job.ema, job.model)

    @property
    def _device(self) -> torch.device:
        own, placed = self._job.device, self._plan.role.placement.devices
        return torch.device(placed[0]) if own.type == "cpu" and placed else own

    def train(self, cursor: Cursor, plan: SegmentPlan, around_steps: Any = None) -> None:
        """Train a segment. However it ends, the batches that have not been are in the cursor."""
        job, state, size = self._job, self._state, self._plan.settings.accumulate
        given = cursor if isinstance(cursor, GivenBatches) else None
        if self._prepared is not None and not self._prepared.outline.holds():
            self._prepared = self._has_host_tensors = None
        if self._prepared is None:
            if given is not None:
                given.confirm()
            check_model(job)
            check_optimizers(job, state.optimizer)
        if self._loading is None or self._loading.loader is not cursor.data:
            self.forget_dataset()
            self._loading = self._loading_for(cursor, self._watch)
        loading = self._loading if is_itemwise(cursor) else None
        # A loader's processes never fill the same tensor again.
        has_processes = isinstance(cursor.data, DataLoader) and cursor.data.num_workers > 0
        reader = Reader(cursor, size > 1 and not has_processes, loading, plan.expected_batches)
        if self._prepared is None:
            lazy.shape_for(state, cursor, reader.first_batch, None)
            if job.ema is not None and self._average is not None:
                job.ema.follow(job.model)
                self._average.follow(job.model)
            self._prepared = _Prepared(JobOutline(job, state.optimizers))
        prepared = self._prepared
        with self._running(prepared.outline) as device, DeferredSignals(signal.SIGINT) as interrupt:
            self._single_steps += plan.pause_after <= size
            if self._single_steps == _MANY_SINGLE_STEPS and self._kept is not None:
                self._single_steps += 1
                self._kept.enter_context(keeping_installed())
            step, late = self._step_for(prepared, cursor, plan, device)
            step.host_tensors, step.scalers = self._host_tensors(device), state.model_state.scalers
            try:
                try:
                    self._train(reader, plan, step, late, device, interrupt, around_steps)
                finally:
                    if given is not None:
                        given.late = late
                    elif late is not None:
                        late.confirm(0)
            except Exception:
                interrupt.check()
                raise
            finally:
                step.close()
                self.timer.pause_operators()
        for warning in step.warnings:
            self._warn(warning)
        if (timings := self.timer.take()) is not None:
            plan.on_timings(0, Timings(*timings)._replace(in_process=True))

    def _step_for(
        self, prepared: _Prepared, cursor: Cursor, plan: SegmentPlan, device: torch.device
    ) -> tuple[TrainingStep, LateSteps | None]:
        job, state, strategy = self._job, self._state, prepared.strategy
        if not has_streams(device):
            strategy = strategy or _Alone(FiniteCheck({}, job))
        elif not isinstance(cursor, GivenBatches) or cursor.late is None:
            schedulers = self._plan.scheduling.per_step
            strategy = LateSteps(state, schedulers, cursor, plan.on_round, _reported)
        assert strategy is not None
        # A train_step's has replaced the optimizers' methods, which it must not between segments.
        if prepared.step is None or strategy is not prepared.strategy or job.train_step is not None:
            kind = BuiltInStep if job.train_step is None else UsersStep
            prepared.step = kind(job, state.optimizer, strategy, device, self.timer)
        prepared.strategy = strategy
        return prepared.step, strategy if isinstance(strategy, LateSteps) else None

    def return_model(self) -> None:
        """Before anything but a step uses it. Between segments it stays on the device."""
        if (home := self._home) is not None:
            self._move(home)
            self._home = self._prepared = None
        self._state.ema_model.refresh()

    def end_call(self) -> None:
        self._has_host_tensors = self._prepared = None
        self.return_model()
        self.forget_dataset()
        if self._kept is not None:
            self._kept.close()
        self._kept, self._single_steps = None, 0

    def forget_dataset(self) -> None:
        """User code may change it."""
        if self._loading is not None:
            self._loading.close()
        self._loading = None

    def _loading_for(self, cursor: Cursor, watch: Watch) -> ParallelLoading | None:
        settings = self._plan.settings
        # A device stands idle during the forks' turns, so it gets them only in place of others.
        if self._device.type != "cpu" and not getattr(cursor.data, "num_workers", 0):
            settings = dataclasses.replace(settings, prefetch_buffer=0)
        return ParallelLoading(cursor.data, watch, settings) if is_itemwise(cursor) else None

    def _train(
        self,
        reader: Reader,
        plan: SegmentPlan,
        step: TrainingStep,
        late: LateSteps | None,
        device: torch.device,
        interrupt: DeferredSignals,
        around_steps: Any,
    ) -> None:
        cursor, scheduling = reader.cursor, self._plan.scheduling
        size, began = self._plan.settings.accumulate, time.perf_counter()
        most_batches = min(plan.max_batches, plan.pause_after)
        most_samples = min(plan.max_samples, plan.pause_after_samples)
        batches = samples = 0

        def should_stop() -> bool:
            return interrupt.received is not None or plan.should_stop()

        while not plan.should_stop():
            interrupt.check()
            position, totals = cursor.position, MetricAccumulator()
            self.timer.begin_step(batches in plan.timed)
            count = int(min(size - position % size, plan.max_batches - batches))
            try:
                taken = reader.take(count, plan.max_samples - samples)
            finally:
                if cursor.has_failed:
                    self._state.passes.after_failure(cursor, None)
            if not taken:
                return
            inputs = reader.inputs(position, taken)
            if late is not None:
                totals = late.begin(taken)
            counts = [getattr(each, "last_epoch", None) for each in scheduling.per_step]
            try:
                if scheduling.by_samples is not None:
                    scheduling.by_samples(plan.samples_before + samples, _samples_in(taken))
                reader.load(inputs, device, should_stop)
                if (transform := self._job.transform_batch) is not None:
                    with step.host_tensors:
                        inputs.transform(transform, device)
                if around_steps is None:
                    with self._job.compiled_step(), step.host_tensors:
                        step(inputs, totals)
                else:
                    with around_steps(inputs, reader.loading), self._job.compiled_step():
                        step(inputs, totals)
                if self._average is not None and not step.has_skipped:
                    self._average()
            except BaseException as error:
                if late is None:
                    cursor.give_back(taken)
                else:
                    late.confirm(0)  # The fault may be an earlier step's.
                    late.withdraw()
                if not isinstance(error, Exception):
                    raise
                self._state.passes.after_failure(cursor, inputs.position)
                raise _reported(error, inputs.position) from error
            totals.batches, totals.samples = len(taken), inputs.samples
            if late is not None:
                late.end(inputs.position)
            if not batches:
                note_steps(self._state.optimizers)
            if counts and (cursor.position % size == 0 or cursor.finished):
                self._step_schedulers(counts, step.has_skipped)
            now = time.perf_counter()
            totals.seconds = now - began
            began, batches, samples = now, batches + len(taken), samples + _samples_in(taken)
            self.timer.switch(Phase.CALLER)
            if late is None:
                self._state.count_round(totals, cursor, needs_flush=False)
                plan.on_round(totals)
            else:
                late.confirm(MOST_STEPS_AHEAD if plan.may_report_late else 0)
            if batches >= most_batches or samples >= most_samples or plan.should_pause():
                return

    def _step_schedulers(self, counts: list[int | None], has_skipped: bool) -> None:
        """`counts` are their steps from before the training step."""
        for scheduler, count in zip(self._plan.scheduling.per_step, counts, strict=True):
            if getattr(scheduler, "last_epoch", None) != count:
                self._left_to_step.add(id(scheduler))
            if not has_skipped and id(scheduler) not in self._left_to_step:
                step_scheduler(scheduler)

    def run_task(self, cursor: Cursor, collector: Collector) -> None:
        loading = self._loading_for(cursor, lambda _: self._shared_with(cursor, collector))
        reader = Reader(cursor, False, loading, cursor.length or 0)
        lazy.shape_for(self._state, cursor, reader.first_batch, collector.task)
        with (
            self._running(JobOutline(self._job, ()), is_training=False) as device,
            contextlib.closing(loading) if loading else contextlib.nullcontext(),
        ):
            layout, host_tensors = self._job.fast_layout(), self._host_tensors(device, collector)
            waiting: collections.deque[tuple[Any, int]] = collections.deque()

            def collect(ahead: int) -> None:
                while waiting and (len(waiting) > ahead or not isinstance(waiting[0][0], Late)):
                    result, position = waiting.popleft()
                    try:
                        result = result.result() if isinstance(result, Late) else result
                    except ValueError as error:
                        raise _reported(error, position) from error
                    collector.add(wire.decode(result))

            while taken := reader.take(1, math.inf):
                inputs = reader.inputs(cursor.position - 1, taken)
                try:
                    reader.load(inputs, device, lambda: False)
                    with layout, host_tensors:
                        result = collector.task(self._job, *next(iter(inputs)))
                    waiting.append((encoded(result), inputs.position))
                except Exception as error:
                    raise _reported(error, inputs.position) from error
                collect(MOST_STEPS_AHEAD)
            collect(0)

    def _host_tensors(self, device: torch.device, collector: Collector | None = None) -> Any:
        if device.type == "cpu":
            return _NOTHING
        if collector is None and self._has_host_tensors is False:
            return _NOTHING  # Segments may be single steps, and the search takes longer than one.
        others = {"metrics": collector.task} if collector else {}
        places = places_in(self._job, self._state.model_state, others)
        context = lending_host_tensors(places, device, self._job.modules())
        if collector is None:
            self._has_host_tensors = not isinstance(context, contextlib.nullcontext)
        return context

    def _shared_with(self, cursor: Cursor, collector: Collector) -> Snapshot | None:
        job = self._job
        metrics = vars(collector.task).values()
        steps = [job.eval_step, job.predict_step, job.loss, job.model, *metrics]
        return Dependence(cursor.data, job.modules(), steps, (), ()).watch()

    @contextlib.contextmanager
    def _running(self, outline: JobOutline, is_training: bool = True) -> Iterator[torch.device]:
        """The model is where the first worker would have it, and in that worker's mode."""
        job, device = self._job, self._device
        if self._kept is None:
            self._kept = contextlib.ExitStack()
            self._kept.enter_context(keeping_freed_memory())
        modes = [(each, each.training) for each in outline.modules]
        if not is_training:
            outline.roots.eval()
        elif not all(mode for _, mode in modes):
            enter_training_mode(job.model, self._state.optimizers)
        # In training, a mode that the step itself sets stays, as in a plain loop.
        switches = any(each.training != mode for each, mode in modes) or not is_training
        with_products = not is_training or has_large_products(self._state)
        others = [] if device.type == "cpu" else [device]
        try:
            with (
                generators_kept(),
                torch.accelerator.device_index(device.index) if has_streams(device) else _NOTHING,
                torch.random.fork_rng(others, enabled=bool(others), device_type=device.type),
                torch.set_grad_enabled(is_training),
                job.fast_kernels(device, outline.parameters if with_products else ()),
            ):
                if device != job.device:
                    self._home = job.device
                    self._move(device)
                yield device
        finally:
            for module, mode in modes if switches else ():
                module.training = mode
            for parameter in outline.parameters if is_training and job.train_step is None else ():
                parameter.grad = None

    def _move(self, device: torch.device) -> None:
        nn.ModuleList(self._job.modules()).to(device)
        for optimizer in self._state.optimizers:
            optimizer.load_state_dict(optimizer.state_dict())  # It follows the weights.


def _samples_in(batches: list[Batch]) -> int:
    return sum([each.samples for each in batches])


def _reported(error: Exception, position: int) -> Exception:
    """As a worker's would be, so that a program catches the same errors wherever it trains."""
    if isinstance(error, DataError):
        return DataError(f"{error} (At batch {position}.)")
    kind = DivergedError if isinstance(error, NotFiniteError) else WorkerError
    summary = "".join(traceback.format_exception_only(error)).strip()
    summary = str(error) if kind is DivergedError else summary
    text = "".join(traceback.format_exception(error))
    return kind(f"The step failed at batch {position}: {summary}", 0, text)
