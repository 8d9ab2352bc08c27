"""What a listener is, and what it is told."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from paralleltrain import advice

HOOKS = ("on_fit_start", "on_round_end", "on_epoch_end", "on_fit_end")


@dataclass(frozen=True, kw_only=True)
class Event:
    """Where a fit stands. Counts are of this call to `fit`, over all workers.

    Attributes:
        epoch: The current epoch, from 0.
        loss: The mean loss of the round or epoch that has ended; NaN at the start.
        metrics: Its other means; after an epoch, also those of validation, as `val_<name>`.
        training_seconds: Time spent training, without start-up, validation and listeners.
        bytes_sent: All that has left all workers to keep them in step.
        density, threshold: After a round of threshold sharing, the workers' mean share of the
            weights sent, and their mean threshold. Otherwise None.
    """

    epoch: int
    rounds: int
    batches: int
    samples: int
    loss: float
    metrics: Mapping[str, float]
    training_seconds: float
    bytes_sent: int
    density: float | None
    threshold: float | None
    model: nn.Module = field(repr=False)
    wrapper: Any = field(repr=False)


class Listener:
    """Override the hooks that you need. Each is called once per event, in the thread of `fit`.

    A hook sees the agreed weights in `event.model`, may change the model or the optimizer, and
    may call `evaluate`, `predict` and `stop_fit` on `event.wrapper`.
    """

    #: Workers wait for `on_round_end`. Set this to False in a listener that only reads the event's
    #: numbers: they then go on, and `on_round_end` follows a moment behind, without the weights.
    needs_weights: bool = True

    def on_fit_start(self, event: Event) -> None:
        """Before the first batch."""

    def on_round_end(self, event: Event) -> None:
        """After each exchange between the replicas."""

    def on_epoch_end(self, event: Event) -> None:
        """After each whole pass over the data, its validation and its scheduler step."""

    def on_fit_end(self, event: Event) -> None:
        """After the last round, unless the fit failed."""


def hooks_named(name: str, listeners: Iterable[Any]) -> list[Callable[[Event], None]]:
    """The listeners' hooks of this name, leaving out those that do nothing."""
    hooks = (getattr(listener, name, None) for listener in listeners)
    idle = getattr(Listener, name)
    return [
        hook for hook in hooks if callable(hook) and getattr(hook, "__func__", None) is not idle
    ]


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
    advice.on_listeners(listeners, HOOKS)
    return listeners
