"""What a listener is, and what it is told."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from paralleltrain import checks
from paralleltrain.diagnostics import advice
from paralleltrain.listeners.trigger import Trigger
from paralleltrain.metrics.accumulator import MetricAccumulator

HOOKS = (
    "on_fit_start",
    "on_round_end",
    "on_validation",
    "on_epoch_end",
    "on_checkpoint",
    "on_fit_end",
    "on_fit_error",
)


@dataclass(frozen=True, kw_only=True)
class Event:
    """Where a fit stands. Counts are over all workers, of this call to `fit` or the resumed run.

    Attributes:
        epoch: The current epoch, from 0. Fits of one epoch each go on counting.
        rounds, batches, samples: Those trained so far.
        steps: The optimizer steps so far, each of `accumulate` batches or an epoch's last few.
            Fits of one epoch each go on counting these too.
        total_batches: Those of all the wrapper's fits, and of any checkpoint that it resumed.
        loss: The mean loss of the round or epoch that has ended; NaN at the start.
        max_loss: After a round, the largest loss of any batch in it; NaN if any was.
        metrics: Its other means; after an epoch, also those of validation, as `val_<name>`.
        weights: After a round, what its `loss` and each metric count for beside other rounds'.
        training_seconds: Time spent training, without start-up, validation and listeners.
        bytes_sent: All that has left all workers to keep them in step.
        density, threshold: After a round of threshold sharing, the workers' mean share of the
            weights sent, and their mean threshold. Otherwise None.
        model, wrapper: Your model, with the last round's weights, and its ParallelWrapper.
    """

    epoch: int
    rounds: int
    batches: int
    samples: int
    steps: int = 0
    total_batches: int
    loss: float
    max_loss: float | None
    metrics: Mapping[str, float]
    weights: Mapping[str, float] = field(default_factory=dict, repr=False)
    training_seconds: float
    bytes_sent: int
    density: float | None
    threshold: float | None
    model: nn.Module = field(repr=False)
    wrapper: Any = field(repr=False)


class Listener:
    """Override the hooks that you need. Each is called once per event, in the thread of `fit`.

    A hook sees the current weights in `event.model`, may change the model or the optimizer, and
    may call `evaluate`, `predict` and `stop_fit` on `event.wrapper`. A listener that has
    `state_dict` and `load_state_dict` is part of each checkpoint.
    """

    #: Workers wait for `on_round_end`. Set this to False in a listener that only reads the event's
    #: numbers: they then go on, and `on_round_end` follows a moment behind, without the weights.
    needs_weights: bool = True
    #: `on_round_end` is called only for the first round past each multiple of this; None: never.
    every_batches: int | None = 1
    #: The same in samples, in place of `every_batches`.
    every_samples: int | None = None
    #: The same in optimizer steps, in place of `every_batches`.
    every_steps: int | None = None

    def on_fit_start(self, event: Event) -> None:
        """Before the first batch."""

    def on_round_end(self, event: Event) -> None:
        """After each exchange between the replicas: in the synchronous mode, after each step."""

    def on_validation(self, event: Event) -> None:
        """After each validation that `fit(validate_every_steps=n)` adds to those of the epochs."""

    def on_epoch_end(self, event: Event) -> None:
        """After each whole pass over the data, its validation and its scheduler step."""

    def on_checkpoint(self, event: Event) -> None:
        """After a checkpoint has been taken. It may still be on its way to the disk."""

    def on_fit_end(self, event: Event) -> None:
        """After the last round, unless the fit failed."""

    def on_fit_error(self, event: Event, error: BaseException) -> None:
        """Before `fit` raises `error`, even if it has not started. Workers may be gone."""


def hooks_named(name: str, listeners: Iterable[Any]) -> list[Callable[..., None]]:
    """The listeners' hooks of this name, leaving out those that do nothing."""
    hooks = (getattr(listener, name, None) for listener in listeners)
    idle = getattr(Listener, name)
    return [
        hook for hook in hooks if callable(hook) and getattr(hook, "__func__", None) is not idle
    ]


class RoundHooks:
    """Which listeners hear of a round in a segment that begins after `start`, and when.

    Args:
        earlier_steps: Those that the marks of `every_steps` count beside the fit's own.
    """

    def __init__(
        self, listeners: Sequence[Any], start: MetricAccumulator, earlier_steps: int = 0
    ) -> None:
        self._earlier_steps = earlier_steps
        self._listeners = [each for each in listeners if hooks_named("on_round_end", [each])]
        waiting = [each for each in self._listeners if getattr(each, "needs_weights", True)]
        counts = start.batches, start.samples, earlier_steps + start.steps
        self._pauses = [_trigger_of(each, *counts) for each in waiting]
        batches = min((each.due_at_batches for each in self._pauses), default=math.inf)
        samples = min((each.due_at_samples for each in self._pauses), default=math.inf)
        steps = min((each.due_at_steps for each in self._pauses), default=math.inf)
        #: Workers must wait at the first round's end past so many batches, samples or steps.
        self.pause_after = batches - start.batches
        self.pause_after_samples = samples - start.samples
        self.pause_after_steps = steps - counts[2]

    def at_once(self, total: MetricAccumulator, round: MetricAccumulator) -> list[Any]:
        return [] if self._is_paused(total) else self._due(total, round)

    def after_pause(self, total: MetricAccumulator, round: MetricAccumulator) -> list[Any]:
        return self._due(total, round) if self._is_paused(total) else []

    def _is_paused(self, total: MetricAccumulator) -> bool:
        steps = self._earlier_steps + total.steps
        return any(each.is_due(total.batches, total.samples, 0, steps) for each in self._pauses)

    def _due(self, total: MetricAccumulator, round: MetricAccumulator) -> list[Any]:
        now = total.batches, total.samples, 0, self._earlier_steps + total.steps
        before = now[0] - round.batches, now[1] - round.samples, now[3] - round.steps
        return [each for each in self._listeners if _trigger_of(each, *before).is_due(*now)]


def _trigger_of(listener: Any, batches: int, samples: int, steps: int) -> Trigger:
    """From these counts on. Periods are read each time, as a listener may change its own."""
    every_samples = getattr(listener, "every_samples", None)
    every_steps = getattr(listener, "every_steps", None)
    every_batches = None if every_samples or every_steps else getattr(listener, "every_batches", 1)
    trigger = Trigger(batches=every_batches, samples=every_samples, steps=every_steps)
    trigger.restart(batches, samples, steps=steps)
    return trigger


def periods(every_batches: Any, every_steps: Any) -> tuple[int | None, int | None]:
    """A listener's arguments, of which only one can be heeded."""
    if every_batches is not None and every_steps is not None:
        raise ValueError("every_steps takes the place of every_batches. Give only one of them.")
    batches = checks.count_or_none("every_batches", every_batches)
    return batches, checks.count_or_none("every_steps", every_steps)


def check_listeners(listeners: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(listeners) == 1 and isinstance(listeners[0], list | tuple):
        listeners = tuple(listeners[0])
    for listener in listeners:
        if isinstance(listener, type):
            name = listener.__name__
            raise TypeError(f"A listener must be an instance: pass {name}(), not {name}.")
        if not any(callable(getattr(listener, name, None)) for name in HOOKS):
            raise TypeError(
                f"{listener!r} is not a listener. Subclass paralleltrain.Listener, "
                f"and override any of {', '.join(HOOKS)}."
            )
        for name in ("every_batches", "every_samples", "every_steps"):
            checks.count_or_none(f"{type(listener).__name__}.{name}", getattr(listener, name, None))
    advice.on_listeners(listeners, HOOKS)
    return listeners
