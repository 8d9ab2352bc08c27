"""The listeners that do a session's periodic work."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from paralleltrain.listeners import Event, Listener, ProgressPrinter
from paralleltrain.listeners.base import hooks_named
from paralleltrain.listeners.output import add_means
from paralleltrain.listeners.trigger import Trigger
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.session.sources import Sweeps


def without_epochs(writer: Any) -> Any:
    """Writers hear of a period of `progress_frequency` as an epoch, and not of sweeps."""
    if not hooks_named("on_epoch_end", [writer]):
        return writer  # A fit knows a Profiler or a CheckpointListener by its class.
    members = {"on_epoch_end": None, "__getattr__": lambda _, name: getattr(writer, name)}
    # Checkpoints know a listener by the name of its class.
    return type(type(writer).__name__, (), members)()


class Periodic(Listener, ABC):
    """Acts when a count passes a multiple of its frequency, and for an unfinished last period."""

    def __init__(self, frequency: Trigger) -> None:
        self.every_samples, self.every_batches = frequency.samples, frequency.batches
        self._every_sweeps = frequency.epochs
        self._began_at = 0
        #: Checkpointed: how often it has acted, and the counts when it last did.
        self._state: dict[str, Any] = {"index": 0, "samples": 0, "batches": 0}

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state |= state

    def on_fit_start(self, event: Event) -> None:
        self._began_at = event.samples

    def on_round_end(self, event: Event) -> None:
        self._end_period(event)

    def on_epoch_end(self, event: Event) -> None:
        if self._every_sweeps and (event.epoch + 1) % self._every_sweeps == 0:
            self._end_period(event)

    def on_fit_end(self, event: Event) -> None:
        if event.samples > max(self._began_at, self._state["samples"]):
            self._end_period(event)

    def _end_period(self, event: Event) -> None:
        index = self._state["index"]
        self._state |= {"index": index + 1, "samples": event.samples, "batches": event.batches}
        self._act(index, event)

    @abstractmethod
    def _act(self, index: int, event: Event) -> None: ...


# Checkpoints know these three by the names of their classes.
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


class SessionSummaries(Periodic):
    def __init__(self, frequency: Trigger, writers: Sequence[Any]) -> None:
        super().__init__(frequency)
        self._hooks = hooks_named("on_epoch_end", writers)
        self._printers = [each for each in writers if isinstance(each, ProgressPrinter)]
        hearing = (each for each in writers if hooks_named("on_epoch_end", [each]))
        self.needs_weights = any(getattr(each, "needs_weights", True) for each in hearing)
        self._state |= {"sums": {}, "seconds": 0.0}

    def listeners(self) -> list[Any]:
        """Rounds are added up apart, so that workers wait for a summary at most."""
        return [SimpleNamespace(on_round_end=self._add_round, needs_weights=False), self]

    def on_fit_start(self, event: Event) -> None:
        super().on_fit_start(event)
        if not self._state["sums"]:
            self._state |= {"samples": event.samples, "seconds": event.training_seconds}
        # The period may have begun before the checkpoint that this fit resumes.
        for printer in self._printers:
            printer.start_epoch_at(self._state["samples"], self._state["seconds"])

    def _add_round(self, event: Event) -> None:
        add_means(event, MetricAccumulator(sums=self._state["sums"]))

    def _act(self, index: int, event: Event) -> None:
        means, self._state["sums"] = MetricAccumulator(sums=self._state["sums"]).means(), {}
        self._state["seconds"] = event.training_seconds
        loss = means.pop("loss", math.nan)
        summary = dataclasses.replace(event, epoch=index, loss=loss, metrics=means, max_loss=None)
        for hook in self._hooks:
            hook(summary)
