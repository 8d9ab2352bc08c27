"""The listeners that do a session's periodic work."""

import dataclasses
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from paralleltrain.listeners import Event, Listener, ProgressPrinter
from paralleltrain.listeners.base import hooks_named
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.session.configs import CrossValidationConfig, Frequency
from paralleltrain.session.learners import METRIC
from paralleltrain.session.sources import Sweeps

logger = logging.getLogger("paralleltrain")


def error_in(scores: Mapping[str, float]) -> float:
    return scores.get(METRIC, scores["loss"])


def tell(writers: Sequence[Any], title: str, scores: Mapping[str, float], batches: int) -> None:
    for writer in (each for each in writers if hasattr(each, "write_figures")):
        writer.write_figures(title, scores, batches)


class _WithoutEpochs:
    on_epoch_end = None

    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)


def without_epochs(writers: Sequence[Any], saved_names: Collection[str]) -> list[Any]:
    """Writers hear of a period of `progress_frequency` as an epoch, and not of sweeps.

    Args:
        saved_names: Those of the listeners in the checkpoint that will be resumed.
    """
    names = [type(each).__name__ for each in writers]
    # A checkpoint may have all writers' states under the base class's name, in their order.
    base = Listener.__name__
    is_by_order = base in saved_names and all(n == base or n not in saved_names for n in names)

    def stand_in(writer: Any, name: str) -> Any:
        if is_by_order and hasattr(writer, "state_dict"):
            name = base
        elif not hooks_named("on_epoch_end", [writer]):
            return writer  # A fit knows a Profiler or a CheckpointListener by its class.
        # Checkpoints know a listener by the name of its class.
        return type(name, (_WithoutEpochs,), {})(writer)

    return list(map(stand_in, writers, names))


class _Periodic(Listener):
    """Acts when a count passes a multiple of its frequency, and for an unfinished last period."""

    def __init__(self, frequency: Frequency) -> None:
        self.every_samples, self.every_batches = frequency.samples, frequency.batches
        self._every_sweeps = frequency.sweeps
        self._began_at = 0
        #: Checkpointed: how often it has acted, and the counts when it last did.
        self._state: dict[str, Any] = {"index": 0, "samples": 0, "batches": 0}

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state

    def on_fit_start(self, event: Event) -> None:
        self._began_at = event.samples

    def on_round_end(self, event: Event) -> None:
        self._take_turn(event)

    def on_epoch_end(self, event: Event) -> None:
        if self._every_sweeps and (event.epoch + 1) % self._every_sweeps == 0:
            self._take_turn(event)

    def on_fit_end(self, event: Event) -> None:
        if event.samples > max(self._began_at, self._state["samples"]):
            self._take_turn(event)

    def _take_turn(self, event: Event) -> None:
        index = self._state["index"]
        self._state |= {"index": index + 1, "samples": event.samples, "batches": event.batches}
        self._act(index, event)

    def _act(self, index: int, event: Event) -> None:
        raise NotImplementedError


# Checkpoints know these four by the names of their classes.
class SessionTotals(Listener):
    """Adds a run's counts to those of the trainer's earlier sessions."""

    def __init__(self, samples: int = 0, sweeps: int = 0) -> None:
        self.earlier = {"samples": samples, "sweeps": sweeps}
        #: The run's own, once it has ended.
        self.samples = self.batches = 0

    def over_all(self, samples: int, sweeps: int) -> tuple[int, int]:
        return self.earlier["samples"] + samples, self.earlier["sweeps"] + sweeps

    def state_dict(self) -> dict[str, int]:
        return self.earlier

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.earlier = state

    def on_fit_end(self, event: Event) -> None:
        self.samples, self.batches = event.samples, event.total_batches


class SessionSweep(Listener):
    """Keeps the sizes in which the current sweep has been cut."""

    def __init__(self, sweeps: Sweeps) -> None:
        self._sweeps = sweeps
        self.state_dict, self.load_state_dict = sweeps.state_dict, sweeps.load_state_dict

    def on_fit_start(self, event: Event) -> None:
        self._sweeps.replay_up_to(event.samples)


class _EachRound(Listener):
    needs_weights = False

    def __init__(self, hook: Callable[[Event], None]) -> None:
        self._hook = hook

    def on_round_end(self, event: Event) -> None:
        self._hook(event)


class SessionSummaries(_Periodic):
    def __init__(self, frequency: Frequency, writers: Sequence[Any]) -> None:
        super().__init__(frequency)
        self._hooks = hooks_named("on_epoch_end", writers)
        self._printers = [each for each in writers if isinstance(each, ProgressPrinter)]
        self.needs_weights = any(
            getattr(each, "needs_weights", True)
            for each in writers
            if hooks_named("on_epoch_end", [each])
        )
        self._state |= {"sums": {}, "seconds": 0.0}
        self._seen = 0

    def listeners(self) -> list[Listener]:
        """Rounds are added up apart, so that workers wait for a summary at most."""
        return [_EachRound(self._add_round), self]

    def on_fit_start(self, event: Event) -> None:
        super().on_fit_start(event)
        self._seen = event.samples
        if not self._state["sums"]:
            self._state |= {"samples": event.samples, "seconds": event.training_seconds}
        # The period may have begun before the checkpoint that this fit resumes.
        if "seconds" in self._state:
            for printer in self._printers:
                printer._epoch_samples = self._state["samples"]
                printer._epoch_began = self._state["seconds"]

    def _add_round(self, event: Event) -> None:
        figures = {"loss": event.loss, **event.metrics}
        MetricAccumulator(sums=self._state["sums"]).record_means(
            figures, event.samples - self._seen
        )
        self._seen = event.samples

    def _act(self, index: int, event: Event) -> None:
        means, self._state["sums"] = MetricAccumulator(sums=self._state["sums"]).means(), {}
        self._state["seconds"] = event.training_seconds
        loss = means.pop("loss", math.nan)
        summary = dataclasses.replace(event, epoch=index, loss=loss, metrics=means, max_loss=None)
        for hook in self._hooks:
            hook(summary)


class SessionCrossValidation(_Periodic):
    def __init__(
        self, config: CrossValidationConfig, streams: Mapping[str, Any], writers: Sequence[Any]
    ) -> None:
        super().__init__(config._frequency)
        self._config, self._batches, self._writers = config, config._batches(streams), writers
        self._state |= {"errors": [], "has stopped": False}

    @property
    def has_stopped(self) -> bool:
        return self._state["has stopped"]

    def on_fit_start(self, event: Event) -> None:
        super().on_fit_start(event)
        if self.has_stopped and self._config._callback is not None:
            logger.warning(
                "The cross-validation callback had stopped this run, so nothing is trained. To go "
                "on, leave the callback out, or load the weights and use another directory."
            )
            event.wrapper.stop_fit()
        else:
            self._state["has stopped"] = False

    def on_fit_end(self, event: Event) -> None:
        # A finished run's closing score came after its last checkpoint, so it is found again.
        if self._batches is not None and self._began_at == event.samples > self._state["samples"]:
            self._state["errors"].append(error_in(event.wrapper.evaluate(self._batches)))
        super().on_fit_end(event)

    @property
    def errors(self) -> list[float]:
        return list(self._state["errors"])

    def _act(self, index: int, event: Event) -> None:
        error, samples = 0.0, 0
        if self._batches is not None:
            scores = event.wrapper.evaluate(self._batches)
            error, samples = error_in(scores), scores["samples"]
            self._state["errors"].append(error)
            tell(self._writers, "cross-validation", scores, event.total_batches)
        if (callback := self._config._callback) is not None:
            goes_on = callback(index, error, samples, math.ceil(samples / self._config._size))
            if goes_on is not None and not goes_on:
                self._state["has stopped"] = True
                event.wrapper.stop_fit()
