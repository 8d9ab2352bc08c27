"""One call to `fit`: its epochs, limits, validation and listeners."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paralleltrain.engine.coordinator import Coordinator, no_batches
from paralleltrain.engine.feed import Cursor
from paralleltrain.engine.job import Job
from paralleltrain.engine.stretch import Orders
from paralleltrain.engine.tally import Tally
from paralleltrain.errors import DataError
from paralleltrain.listeners.base import Event, hooks_named
from paralleltrain.listeners.progress import Progress
from paralleltrain.optimizers import Scheduling
from paralleltrain.settings import Settings

logger = logging.getLogger("paralleltrain")


@dataclass(frozen=True, kw_only=True)
class FitResult:
    """What one call to `fit` did, over all workers.

    Attributes:
        loss: The mean training loss over what it trained of its last epoch.
        seconds: The whole call's duration, start-up and validation included.
        bytes_sent: All that left all workers to keep them in step.
        worker_failures: Deaths survived. As a death ends the fit with WorkerError, this is 0.
        history: For each epoch that it completed: `epoch`, `loss`, `samples`, `batches`,
            `seconds` of training, the train_step's metrics, and validation's as `val_<name>`.
    """

    samples: int
    batches: int
    rounds: int
    loss: float
    seconds: float
    bytes_sent: int
    worker_failures: int
    history: list[dict[str, float]]


@dataclass(frozen=True)
class Limits:
    """Infinite where there is none."""

    epochs: float
    batches: float
    samples: float


class Fit:
    def __init__(
        self,
        wrapper: Any,
        job: Job,
        settings: Settings,
        scheduling: Scheduling,
        listeners: Callable[[], Sequence[Any]],
        limits: Limits,
        validation: Any,
    ) -> None:
        self._wrapper = wrapper
        self._settings = settings
        self._scheduling = scheduling
        self._listeners = listeners
        self._limits = limits
        self._validation = validation
        self._validation_metrics = scheduling.validation_metrics(job, validation is not None)
        self._progress = Progress() if settings.progress else None
        self._total = Tally()
        self._latest = Tally()
        self._rounds = 0
        self._epoch = 0
        self._history: list[dict[str, float]] = []
        #: A plain flag, since it is also set from signal handlers.
        self.stop_requested = False
        #: The workers are in the middle of training, and can take no other work.
        self.workers_busy = False

    def run(self, coordinator: Coordinator, data: Any, seed: int) -> FitResult:
        began = time.perf_counter()
        self._coordinator = coordinator
        self._notify("on_fit_start", self._listeners(), {})
        epochs = 0
        while epochs < self._limits.epochs and not self._is_over():
            cursor = coordinator.pass_over(data, seed)
            batches_before = self._total.batches
            if not self._run_epoch(cursor, epochs):
                break
            # A pass that an earlier fit trained to its very last batch is ended, but not counted.
            epochs += self._total.batches > batches_before
        self._notify("on_fit_end", self._listeners(), self._latest.means())
        return FitResult(
            samples=self._total.samples,
            batches=self._total.batches,
            rounds=self._rounds,
            loss=self._latest.loss,
            seconds=time.perf_counter() - began,
            bytes_sent=self._total.bytes_sent,
            worker_failures=0,
            history=self._history,
        )

    def _is_over(self) -> bool:
        return (
            self.stop_requested
            or self._total.batches >= self._limits.batches
            or self._total.samples >= self._limits.samples
        )

    def _run_epoch(self, cursor: Cursor, number: int) -> bool:
        """Train the rest of a pass, and return whether it came to a proper end."""
        trained = Tally()
        self._begin_progress(cursor, number)
        try:
            while not cursor.finished and not self._is_over():
                self._train_stretch(cursor, number, trained)
            if self._coordinator.needs_flush:
                self._train_stretch(cursor, number, trained, flushing=True)
            if not cursor.finished:
                return False
            self._coordinator.end_pass(cursor)
            if cursor.position == 0:
                # With no bound on epochs, an iterator that has run dry is the end that was meant.
                if self._total.batches and self._limits.epochs == math.inf:
                    return False
                raise no_batches(cursor)
            self._epoch = number
            figures = {"loss": math.nan, **cursor.trained.means(), **self._validate()}
            if self._progress:
                self._progress.end_epoch(figures)
        finally:
            if self._progress:
                self._progress.end_epoch()
        whole = cursor.trained
        counts = {"samples": whole.samples, "batches": whole.batches, "seconds": whole.seconds}
        self._history.append({"epoch": number, **figures, **counts})
        self._scheduling.end_epoch(figures)
        if self._notify("on_epoch_end", self._listeners(), figures):
            self._coordinator.forget_dataset()
        return True

    def _train_stretch(
        self, cursor: Cursor, epoch: int, trained: Tally, flushing: bool = False
    ) -> None:
        listeners = self._listeners()
        needing_weights = [each for each in listeners if getattr(each, "needs_weights", True)]
        waits = bool(hooks_named("on_round_end", needing_weights))
        hooks = [] if waits else hooks_named("on_round_end", listeners)
        ended: list[Tally] = []

        def on_round(tally: Tally) -> None:
            for total in (self._total, trained, cursor.trained):
                total.add(tally)
            if not tally.batches:
                return
            self._rounds += 1
            self._epoch, self._latest = epoch, trained
            self._report(tally, trained)
            if waits:
                ended.append(tally)
            for hook in hooks:
                hook(self._event(tally.means(), tally))

        orders = Orders(
            max_batches=self._limits.batches - self._total.batches,
            max_samples=self._limits.samples - self._total.samples,
            one_round=waits,
            should_stop=lambda: self.stop_requested,
            on_round=on_round,
            flushing=flushing,
        )
        self.workers_busy = True
        try:
            self._coordinator.train(cursor, orders)
        finally:
            self.workers_busy = False
        for tally in ended:
            self._notify("on_round_end", listeners, tally.means(), tally)

    def _validate(self) -> dict[str, float]:
        if self._validation is None:
            return {}
        try:
            scores = self._wrapper.evaluate(self._validation, self._validation_metrics)
        except DataError as error:
            raise DataError(f"In validation: {error}") from error.__cause__
        return {f"val_{name}": value for name, value in scores.items() if name != "samples"}

    def _notify(
        self,
        name: str,
        listeners: Sequence[Any],
        figures: Mapping[str, float],
        round: Tally | None = None,
    ) -> bool:
        """Call hooks while the workers are idle, and return whether there were any."""
        hooks = hooks_named(name, listeners)
        if hooks:
            event = self._event(figures, round)
            with self._coordinator.noticing_changes():
                for hook in hooks:
                    hook(event)
        return bool(hooks)

    def _event(self, figures: Mapping[str, float], round: Tally | None) -> Event:
        sharing = round.sharing_means() if round else {}
        return Event(
            epoch=self._epoch,
            rounds=self._rounds,
            batches=self._total.batches,
            samples=self._total.samples,
            loss=figures.get("loss", math.nan),
            metrics={name: value for name, value in figures.items() if name != "loss"},
            training_seconds=self._total.seconds,
            bytes_sent=self._total.bytes_sent,
            density=sharing.get("density"),
            threshold=sharing.get("threshold"),
            model=self._wrapper.model,
            wrapper=self._wrapper,
        )

    def _begin_progress(self, cursor: Cursor, number: int) -> None:
        if self._progress:
            in_pass = math.inf if cursor.length is None else cursor.length - cursor.position
            total = min(in_pass, self._limits.batches - self._total.batches)
            of_epochs = "" if self._limits.epochs == math.inf else f"/{self._limits.epochs}"
            title = f"Epoch {number + 1}{of_epochs}"
            self._progress.begin_epoch(title, int(total) if 0 < total < math.inf else None)

    def _report(self, round_tally: Tally, trained: Tally) -> None:
        if self._settings.report_score_after_averaging:
            logger.info("Averaged score after round %d: loss %.6g", self._rounds, round_tally.loss)
        if self._progress:
            speed = trained.samples / max(trained.seconds, 1e-9)
            self._progress.update(trained.batches, speed, trained.means())
