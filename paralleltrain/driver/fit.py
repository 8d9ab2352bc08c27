"""One call to `fit`: its epochs, limits, validation, listeners and checkpoints."""

import contextlib
import copy
import functools
import logging
import math
import signal
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from paralleltrain.checkpoint import checkpoint, train_state, weights
from paralleltrain.checkpoint.histories import Histories
from paralleltrain.diagnostics import advice
from paralleltrain.driver.checkpointing import Checkpointing, listener_states, restore_listeners
from paralleltrain.driver.driver import Driver
from paralleltrain.driver.segment import SegmentPlan
from paralleltrain.errors import (
    CheckpointError,
    DataError,
    DivergedError,
    ParallelTrainError,
    ServerError,
    WorkerError,
)
from paralleltrain.input.cursor import Cursor, no_batches
from paralleltrain.launch.waiting import waits_ended_by
from paralleltrain.listeners.base import Event, RoundHooks, hooks_named
from paralleltrain.listeners.checkpoints import CheckpointListener
from paralleltrain.listeners.framework import FitOutline, Framework
from paralleltrain.listeners.logs import ProgressPrinter
from paralleltrain.listeners.progress import Progress
from paralleltrain.listeners.trigger import Trigger
from paralleltrain.metrics.accumulator import CACHE_HIT_RATE, MetricAccumulator
from paralleltrain.optim import views
from paralleltrain.profiler.timed import recording_among
from paralleltrain.results import FitResult
from paralleltrain.serialization import tree
from paralleltrain.state.counters import Counters
from paralleltrain.system.signals import DeferredSignals

logger = logging.getLogger("paralleltrain")


@dataclass(frozen=True)
class Limits:
    """Infinite where there is none."""

    epochs: float
    batches: float
    samples: float
    steps: float


@dataclass(frozen=True)
class Request:
    """The arguments of `fit`, and the seed in force."""

    data: Any
    limits: Limits
    validation: Any
    resume: bool
    seed: int
    validate_every_steps: int | None = None
    first_epoch: int | None = None
    framework: Framework | None = None
    #: For `iterate`: the user's loop gets the first round past each multiple of so many steps.
    yield_every_steps: int | None = None


class Fit:
    def __init__(
        self, wrapper: Any, driver: Driver, listeners: Callable[[], Sequence[Any]], request: Request
    ) -> None:
        self._wrapper, self._driver, self._state = wrapper, driver, driver.state
        self._settings, self._scheduling = driver.plan.settings, driver.plan.scheduling
        self._framework = request.framework
        own = request.framework.listeners if request.framework else ()
        self._listeners = (lambda: (*own, *listeners())) if own else listeners
        self._request, self._limits, self.seed = request, request.limits, request.seed
        has_validation = request.validation is not None
        monitored = self._scheduling.validation_metrics(self._state.job, has_validation)
        self._metrics = {**{name: name for name in monitored}, **self._state.job.metrics}
        self._progress = Progress() if self._settings.progress else None
        saving = [each for each in listeners() if isinstance(each, CheckpointListener)]
        self._recording = recording_among(listeners())
        if self._recording and self._recording.is_trial:
            saving = []
        if request.resume and not saving:
            raise ValueError("resume=True needs checkpoints. Add .checkpoints(directory).")
        self._checkpoints = Checkpointing(saving, self._state, self._settings.timeout)
        self._histories = Histories()
        #: What a resumed checkpoint held for listeners that this fit lacks.
        self._unclaimed_states: dict[str, Any] = {}
        #: A failure that has left the state just as an unbroken run would have had it.
        self._clean_failure: Exception | None = None
        # With checkpoints, these save one first, and then end the fit.
        self._signal = DeferredSignals(signal.SIGINT, signal.SIGTERM)
        #: This call's, and those that limits and events count.
        self._own = Counters()
        self._counted = self._state.counters if request.resume else self._own
        self._latest = MetricAccumulator()
        #: The current epoch among those counted, and the number that the first of those goes by.
        self._epoch = self._first_epoch = 0
        #: Those of earlier fits, from which a fit of one epoch goes on counting.
        self._earlier_steps = 0
        self._validating = Trigger(steps=request.validate_every_steps)
        self._yielding = Trigger(steps=request.yield_every_steps)
        self._validations: list[dict[str, float]] = []
        #: Of the epoch that has yet to be entered in the history.
        self._cursor: Cursor | None = None
        self._stop_requested = False
        #: The workers are in the middle of training, and can take no other work.
        self.workers_busy = False

    @property
    def _steps(self) -> int:
        """As events and intervals count them."""
        return self._earlier_steps + self._counted.total.steps

    def stop(self) -> None:
        # A plain flag, since it is also set from signal handlers.
        self._stop_requested = True

    def run(self) -> Generator[Event, None, FitResult]:
        """It yields only for `iterate`, at moments when a listener could be called."""
        began = time.perf_counter()
        self._state.attributes.begin_fit()
        self._check_schedules(self._length())
        with self._reporting_errors(), contextlib.ExitStack() as stack:
            stack.enter_context(waits_ended_by(self._should_stop))
            stack.enter_context(views.training(self._state.optimizers))
            if self._framework is not None:
                stack.enter_context(self._framework.fitting(self._outline()))
            if self._checkpoints:
                train_state.note_groups(self._state)
                state = self._state
                state.reachable.begin_fit(state.job, state.model_state, self._listeners())
                # Now, so that the first checkpoint is not the first to find what cannot be stored.
                tree.flatten(listener_states(self._listeners()), {}, "listeners")
                stack.enter_context(self._signal)
                stack.enter_context(self._checkpoints.holding_directories(self._request.resume))
            if self._request.resume:
                self._checkpoints.resume(self._restore)
                self._epoch = len(self._counted.history)
            self._number_epochs()
            if self._limits.epochs == 1 and not self._request.resume:
                self._earlier_steps = self._state.counters.total.steps
            self._validating.restart(steps=self._steps)
            self._yielding.restart(steps=self._steps)
            self._state.ended_saved = False
            if self._recording:
                turns = 1 if self._settings.full_batch else len(self._driver.worker_pids)
                steps = turns * self._settings.averaging_frequency
                self._recording.check_skip(steps * self._settings.accumulate)
                self._driver.begin_profile(self._recording.operators, self._recording.sync_gpu)
            self._notify("on_fit_start", self._listeners(), {})
            try:
                yield from self._run_epochs()
            except Exception as error:
                if self._checkpoints:
                    self._save_after(error)
                raise
            finally:
                self._clean_failure = None  # Its traceback refers to this object.
            if self._checkpoints.save_last(self._capture) and self._signal.received is None:
                self._notify("on_checkpoint", self._listeners(), self._latest.means())
        self._state.ended_saved = bool(self._checkpoints)
        if self._recording:
            self._recording.operator_tables = self._driver.end_profile()
            self._recording.fallback = self._driver.fallback
        with self._reporting_errors():
            self._notify("on_fit_end", self._listeners(), self._latest.means())
        own, history = self._own, copy.deepcopy(self._counted.history)
        for each in history:
            each["epoch"] += self._first_epoch
        return FitResult(
            samples=own.total.samples,
            batches=own.total.batches,
            steps=own.total.steps,
            rounds=own.rounds,
            loss=history[-1]["loss"] if history and not self._latest.batches else self._latest.loss,
            seconds=time.perf_counter() - began,
            bytes_sent=own.total.bytes_sent,
            worker_failures=len(self._driver.failures),
            history=history,
            validations=self._validations,
            cache_hit_rate=own.total.means().get(CACHE_HIT_RATE),
            fallback=self._driver.fallback,
        )

    def _outline(self) -> FitOutline:
        request = self._request
        return FitOutline(
            batches=self._length(),
            has_validation=request.validation is not None,
            is_exact=self._settings.is_exact,
            resumes=request.resume,
            numbers_epochs=request.first_epoch is not None,
        )

    def _number_epochs(self) -> None:
        state, named = self._state, self._request.first_epoch
        counters = state.counters
        done = 0 if self._request.resume else len(counters.history)
        if named is not None:
            counters.first_epoch = named - done
            # The order of the data goes only forwards, so that no shuffle comes twice.
            following = counters.first_epoch + len(counters.history)
            if state.passes.find(self._request.data) is None:
                state.passes_begun = max(state.passes_begun, following)
                state.passes.epochs.named = following
        if named is not None or self._request.resume or self._limits.epochs == 1:
            self._first_epoch = max(counters.first_epoch + done, 0)

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            for hook in hooks_named("on_fit_error", self._listeners()):
                try:
                    hook(self._event({}, None), error)
                except Exception:  # It must not hide the failure itself.
                    logger.exception("A listener's on_fit_error has failed.")
            raise

    def _length(self) -> int | None:
        try:
            return len(self._request.data)
        except (TypeError, NotImplementedError):
            return None

    def _check_schedules(self, batches: int | None) -> None:
        """`batches` are those of an epoch."""
        limits, size = self._limits, getattr(self._request.data, "batch_size", None)
        most = min(limits.batches, limits.steps * self._settings.accumulate)
        if limits.samples < math.inf:
            most = min(most, limits.samples / size) if isinstance(size, int) else 0
        # Without a length, any limit may fall within the first epoch.
        has_several = most > batches if batches else most == math.inf > limits.epochs
        if self._state.counters.history or (has_several and limits.epochs > 1):
            steps = batches and math.ceil(batches / self._settings.accumulate)
            self._scheduling.check_course(steps, limits.epochs)

    def _restore(self, saved: checkpoint.Checkpoint) -> None:
        if not train_state.is_held(self._state, saved):
            weights.refuse(saved.path, train_state.differences(self._state, saved))
        self._unclaimed_states = restore_listeners(self._listeners(), saved.state["listeners"])
        built = _starting_rates(self._state.optimizers)
        self._driver.restore(self._request.data, saved)
        if "steps" not in saved.state["record"]["total"]:
            self._state.counters.infer_steps(self._settings.accumulate)
        rates = _starting_rates(self._state.optimizers)
        # The run may have added groups.
        differ = any(rates.get(group, rate) != rate for group, rate in built.items())
        if differ and not self._scheduling.moves_rates_freely:
            logger.warning(
                "The checkpoint's learning rate, %s, replaces your %s. To change it, do so in a "
                "listener's on_fit_start.",
                ", ".join(rates.values()),
                ", ".join(built.values()),
            )
        if self._settings.seed is None:
            self.seed = saved.state["seed"]

    def _capture(self, cursor: Cursor | None = None) -> checkpoint.Packed:
        states = self._unclaimed_states | listener_states(self._listeners())
        extras = {"seed": self.seed, "listeners": states}
        return train_state.pack(self._state, self._request.data, cursor, extras, self._histories)

    def _save_after(self, error: Exception) -> None:
        # After a lost server, the weights are further back than the rest.
        if isinstance(error, ServerError) or (isinstance(error, DivergedError) and self._has_nan()):
            return
        capture = functools.partial(self._capture, self._cursor)
        self._checkpoints.save_after_failure(capture, is_exact=error is self._clean_failure)

    def _has_nan(self) -> bool:
        tensors = self._state.job.model.state_dict().values()
        return any(tree.is_plain_tensor(each) and each.isnan().any() for each in tensors)

    def _save_if_due(self) -> None:
        try:
            has_saved = self._checkpoints.save_if_due(self._capture)
        except CheckpointError as error:
            self._clean_failure = error
            raise
        if has_saved:
            self._notify("on_checkpoint", self._listeners(), self._latest.means())

    def _run_epochs(self) -> Iterator[Event]:
        epochs = len(self._counted.history)
        if epochs >= self._limits.epochs or self._is_at_limit():
            logger.warning(
                "Nothing is left to train: the run has had %d epoch(s) and %d batches, and with "
                "resume=True the limits are totals. Raise them, or use another directory.",
                epochs,
                self._counted.total.batches,
            )
        while epochs < self._limits.epochs and not self._is_over():
            if self._framework and self._state.passes.find(self._request.data) is None:
                with self._users_code():
                    self._framework.begin_epoch()
                self._driver.forget_dataset()
            cursor = self._driver.pass_over(self._request.data, self.seed, self._listeners())
            batches_before = self._own.total.batches
            if not (yield from self._run_epoch(cursor, epochs)):
                break
            # A pass that an earlier fit trained to its very last batch is ended, but counts only
            # towards a total.
            epochs += self._request.resume or self._own.total.batches > batches_before
            if epochs < self._limits.epochs and not self._is_over():
                self._save_if_due()
                if cursor.length is None and not cursor.is_one_shot:
                    self._check_schedules(cursor.position)
        is_cut_short = epochs >= self._limits.epochs == 1 and not self._is_over()
        if (
            is_cut_short
            and self._limits.steps < math.inf
            and len(self._state.counters.history) == 1
        ):
            advice.on_steps_left(self._counted.total.steps, self._limits.steps)

    def _should_stop(self) -> bool:
        if self._signal.received is not None and not self._stop_requested:
            self._stop_requested = True
            logger.warning("Stopping after a checkpoint. Another signal ends the fit without it.")
        return self._stop_requested

    def _is_over(self) -> bool:
        return self._should_stop() or self._is_at_limit()

    def _is_at_limit(self) -> bool:
        return (
            self._counted.total.batches >= self._limits.batches
            or self._counted.total.samples >= self._limits.samples
            or self._counted.total.steps >= self._limits.steps
        )

    def _batches_in(self, steps: float, cursor: Cursor) -> float:
        """Those of the next so many steps, if the pass lasts."""
        size = self._settings.accumulate
        return steps * size - cursor.trained.batches % size

    def _batches_left(self, cursor: Cursor) -> float:
        limits, total = self._limits, self._counted.total
        by_steps = self._batches_in(limits.steps - total.steps, cursor)
        return min(limits.batches - total.batches, by_steps)

    def _run_epoch(self, cursor: Cursor, number: int) -> Generator[Event, None, bool]:
        """Train the rest of a pass, and return whether it came to a proper end."""
        trained, self._cursor = MetricAccumulator(), cursor
        self._begin_progress(cursor, number)
        now, before = self._counted.total, cursor.trained  # An earlier fit may have begun the pass.
        for printer in (each for each in self._listeners() if isinstance(each, ProgressPrinter)):
            printer.start_epoch_at(now.samples - before.samples, now.seconds - before.seconds)
        try:
            yield from self._train_pass(cursor, number, trained)
            if not cursor.finished:
                return False
            self._driver.end_pass(cursor)
            if cursor.position == 0:
                # With no bound on epochs, an iterator that has run dry is the end that was meant.
                if self._counted.total.batches and self._limits.epochs == math.inf:
                    return False
                raise no_batches(cursor)
            self._epoch = number
            figures = {"loss": math.nan, **cursor.trained.means()}
            if self._framework is None:
                figures |= self._validate()
            else:
                with self._users_code():
                    figures |= self._framework.end_epoch(cursor.trained, self._validate)
            if self._progress:
                self._progress.end_epoch(figures)
        finally:
            if self._progress:
                self._progress.end_epoch()
        whole = cursor.trained
        counts = {"samples": whole.samples, "batches": whole.batches, "seconds": whole.seconds}
        self._own.add_epoch({"epoch": number, **figures, **counts})
        self._state.counters.add_epoch({**figures, **counts})
        self._cursor = None
        self._checkpoints.note_progress()
        self._scheduling.end_epoch(figures)
        if self._notify("on_epoch_end", self._listeners(), figures) or self._is_iterated:
            self._driver.forget_dataset()
        return True

    def _train_pass(
        self, cursor: Cursor, number: int, trained: MetricAccumulator
    ) -> Iterator[Event]:
        state = self._state
        # A lost worker ends any segment early, a flush too, and gives batches back to the cursor.
        while (has_more := not cursor.finished and not self._is_over()) or state.needs_flush:
            # What an earlier group held back must be folded in before a new one adds to it.
            if has_more and not (state.needs_flush and state.per_worker.is_regrouped):
                self._save_if_due()
                if not self._should_stop():
                    yield from self._train_segment(cursor, number, trained)
                continue
            yield from self._train_segment(cursor, number, trained, is_flush=True)
            if has_more:
                state.forget_open_rounds()

    def _train_segment(
        self, cursor: Cursor, epoch: int, trained: MetricAccumulator, is_flush: bool = False
    ) -> Iterator[Event]:
        counted = self._counted.total
        hooks = RoundHooks(self._listeners(), counted, self._earlier_steps)
        last: list[MetricAccumulator] = []

        def on_round(totals: MetricAccumulator) -> None:
            self._own.add_round(totals)
            trained.add(totals)
            if totals.batches:
                self._epoch, self._latest, last[:] = epoch, trained, [totals]
                self._report(totals, trained)
                for listener in hooks.at_once(counted, totals):
                    listener.on_round_end(self._event(totals.means(), totals))

        steps = min(hooks.pause_after_steps, self._checkpoints.steps_until_due())
        mark = min(self._yielding.due_at_steps, self._validating.due_at_steps)
        by_steps = self._batches_in(min(steps, mark - self._steps), cursor)
        plan = SegmentPlan(
            max_batches=self._batches_left(cursor),
            max_samples=self._limits.samples - counted.samples,
            should_stop=self._should_stop,
            on_round=on_round,
            pause_after=min(hooks.pause_after, self._checkpoints.batches_until_due(), by_steps),
            pause_after_samples=min(
                hooks.pause_after_samples, self._checkpoints.samples_until_due()
            ),
            samples_before=self._state.counters.total.samples,
            should_pause=self._checkpoints.needs_pause,
            is_checkpointed=bool(self._checkpoints),
            is_flush=is_flush,
            expected_batches=self._expected_batches(cursor, epoch),
        )
        if self._recording:
            timed = self._recording.window(self._own.total.batches)
            plan = replace(plan, timed=timed, on_timings=self._recording.add)
        self._train(cursor, plan)
        for totals in last:
            due = hooks.after_pause(counted, totals)
            self._notify("on_round_end", due, totals.means(), totals)
            self._validate_if_due(trained)
            if self._yielding.fires(steps=self._steps) and not self._should_stop():
                with self._users_code(), self._signal.suspended():
                    yield self._event(totals.means(), totals)

    @property
    def _is_iterated(self) -> bool:
        return self._request.yield_every_steps is not None

    def _expected_batches(self, cursor: Cursor, epoch: int) -> float:
        if not cursor.length:
            return 0
        goes_on = not (self._is_iterated or hooks_named("on_epoch_end", self._listeners()))
        later = (self._limits.epochs - epoch - 1) * cursor.length if goes_on else 0
        return min(cursor.length - cursor.position + later, self._batches_left(cursor))

    def _train(self, cursor: Cursor, plan: SegmentPlan) -> None:
        self._checkpoints.note_progress()
        self.workers_busy = True
        views.begin_training(self._state.optimizers)
        try:
            self._driver.train(cursor, plan)
        except ParallelTrainError as error:
            # A signal to the whole job also ends its loader processes.
            if self._signal.received is None or isinstance(error, ServerError):
                # With averaging, what workers keep to themselves may be from an earlier round.
                is_loss = isinstance(error, WorkerError) and error.traceback is None
                is_unread = isinstance(error, DataError) and cursor.has_failed
                if self._state.job.is_exact and (is_loss or is_unread):
                    self._clean_failure = error
                raise
            logger.warning("While stopping: %s", error)
            self._checkpoints.save_last(lambda: self._capture(cursor))
            self._signal.check()
        finally:
            self.workers_busy = False

    def _validate(self) -> dict[str, float]:
        if self._request.validation is None:
            return {}
        tasks_begun = self._state.tasks_begun
        try:
            scores = self._scores()
        except Exception as error:
            # A resumed run validates again, with the same seed.
            self._clean_failure, self._state.tasks_begun = error, tasks_begun
            raise
        named = self._framework.name_in_history if self._framework else "val_{}".format
        return {named(name): value for name, value in scores.items() if name != "samples"}

    def _scores(self) -> dict[str, Any]:
        try:
            return self._wrapper.evaluate(self._request.validation, self._metrics)
        except DataError as error:
            raise DataError(f"In validation: {error}") from error.__cause__
        except WorkerError as error:
            error.args = (f"In validation: {error.args[0]}", *error.args[1:])
            raise

    def _validate_if_due(self, trained: MetricAccumulator) -> None:
        if self._validating.fires(steps=(steps := self._steps)):
            scores, epoch = self._validate(), self._first_epoch + self._epoch
            self._validations.append({"epoch": epoch, "steps": steps, **scores})
            self._notify("on_validation", self._listeners(), trained.means() | scores)

    def _notify(
        self,
        name: str,
        listeners: Sequence[Any],
        figures: Mapping[str, float],
        round: MetricAccumulator | None = None,
    ) -> bool:
        """Call hooks while the workers are idle, and return whether there were any."""
        hooks = hooks_named(name, listeners)
        if hooks:
            event = self._event(figures, round)
            with self._users_code():
                for hook in hooks:
                    hook(event)
        return bool(hooks)

    @contextlib.contextmanager
    def _users_code(self) -> Iterator[None]:
        with self._driver.noticing_changes(), views.evaluating(self._state.optimizers):
            yield

    def _event(self, figures: Mapping[str, float], round: MetricAccumulator | None) -> Event:
        sharing, counted = round.sharing_means() if round else {}, self._counted
        return Event(
            epoch=self._first_epoch + self._epoch,
            rounds=counted.rounds,
            batches=counted.total.batches,
            samples=counted.total.samples,
            steps=self._steps,
            total_batches=self._state.counters.all_batches,
            loss=figures.get("loss", math.nan),
            max_loss=round.max_loss if round and round.max_loss != -math.inf else None,
            metrics={name: value for name, value in figures.items() if name != "loss"},
            weights=round.weights() if round else {},
            training_seconds=counted.total.seconds,
            bytes_sent=counted.total.bytes_sent,
            density=sharing.get("density"),
            threshold=sharing.get("threshold"),
            model=self._wrapper.model,
            wrapper=self._wrapper,
        )

    def _begin_progress(self, cursor: Cursor, number: int) -> None:
        if self._progress:
            in_pass = math.inf if cursor.length is None else cursor.length - cursor.position
            total = min(in_pass, self._batches_left(cursor))
            last = self._first_epoch + self._limits.epochs
            of_epochs = "" if last == math.inf else f"/{last}"
            title = f"Epoch {self._first_epoch + number + 1}{of_epochs}"
            self._progress.begin_epoch(title, int(total) if 0 < total < math.inf else None)

    def _report(self, round_totals: MetricAccumulator, trained: MetricAccumulator) -> None:
        if self._settings.report_score_after_averaging:
            rounds = self._counted.rounds
            logger.info("Averaged score after round %d: loss %.6g", rounds, round_totals.loss)
        if self._progress:
            speed = trained.samples / max(trained.seconds, 1e-9)
            self._progress.update(trained.batches, speed, trained.means())


def _starting_rates(optimizers: Sequence[Any]) -> dict[tuple[int, int], str]:
    """By the numbers of the optimizer and of the group."""
    return {
        (number, at): f"{float(rate):g}"
        for number, optimizer in enumerate(optimizers)
        for at, group in enumerate(optimizer.param_groups)
        if (rate := group.get("initial_lr", group.get("lr"))) is not None
    }
