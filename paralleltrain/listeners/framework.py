"""What another framework's front end adds to a wrapper, beyond steps and listeners."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from paralleltrain.metrics.accumulator import MetricAccumulator

Figures = dict[str, Any]


class FitOutline(NamedTuple):
    #: Those of an epoch, if they are known.
    batches: int | None
    has_validation: bool
    is_exact: bool
    resumes: bool
    #: Whether the user has named `first_epoch`.
    numbers_epochs: bool


class Framework:
    """Its methods run in the driver while the workers are idle, and may change the model."""

    #: They come before the user's, and `set_listeners` leaves them in place.
    listeners: tuple[Any, ...] = ()

    def check(self, config: Any) -> None:
        """Refuse what the Builder has been told since, if that does not go with the framework."""

    @contextlib.contextmanager
    def fitting(self, fit: FitOutline) -> Iterator[None]:
        """Around a fit, resuming included."""
        yield

    def begin_epoch(self) -> None:
        """Before the data is read, and not for a pass that goes on."""

    def end_epoch(self, trained: MetricAccumulator, validate: Callable[[], Figures]) -> Figures:
        """What the epoch's history gets beside the means of `trained`, or in their place."""
        return validate()

    def evaluate(self, run: Callable[[], Figures]) -> Figures:
        """Around each evaluation, validation included."""
        return run()

    def name_in_history(self, score: str) -> str:
        return f"val_{score}"
