"""What the listeners for experiment trackers share."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from paralleltrain import checks
from paralleltrain.errors import ParallelTrainError
from paralleltrain.listeners.base import Event, Listener, periods
from paralleltrain.listeners.output import means_of, sharing_of
from paralleltrain.listeners.trackers.delivery import Delivery, Ending, Point, Run

logger = logging.getLogger("paralleltrain")

EVERY_BATCHES = 100


class Identity:
    """What finds a run again: its `id`, and whatever else the tracker needs. Empty at first."""

    def __init__(self, fields: Mapping[str, str] | None = None) -> None:
        self.fields = dict(fields or {})

    def settle(self, listener: str, **fields: str) -> None:
        if (before := self.fields.get("id", fields["id"])) != fields["id"]:
            text = "%s logs to the run %s, while this training's earlier figures are in the run %s."
            logger.warning(text, listener, fields["id"], before)
        self.fields = fields


class TrackerListener(Listener, ABC):
    needs_weights = False

    def __init__(self, every_batches: int | None, every_steps: int | None, timeout: float) -> None:
        if every_steps is not None and every_batches == EVERY_BATCHES:
            every_batches = None
        self.every_batches, self.every_steps = periods(every_batches, every_steps)
        self._timeout = checks.number("timeout", timeout, above=0)
        self._identity = Identity()
        self._delivery: Delivery | None = None
        self._is_open = self._has_resumed = False
        self._batches, self._ending = 0, Ending.FINISHED

    @property
    def run_id(self) -> str | None:
        """The tracker's id of the run, once a fit has begun."""
        return self._identity.fields.get("id")

    def on_fit_start(self, event: Event) -> None:
        self._end(Ending.FINISHED)  # It may have been removed in the middle of a fit.
        if event.total_batches < self._batches and not self._has_resumed:
            self._identity = Identity()  # Another wrapper's training is another run.
        self._batches, self._has_resumed = event.total_batches, False
        self._begin()

    def on_round_end(self, event: Event) -> None:
        self._write_event("round", event)

    def on_validation(self, event: Event) -> None:
        self._write_event("validation", event)

    def on_epoch_end(self, event: Event) -> None:
        self._write_event("epoch", event)

    def on_fit_end(self, event: Event) -> None:
        self._batches = event.total_batches
        self._end(Ending.FINISHED)

    def on_fit_error(self, event: Event, error: BaseException) -> None:
        self._batches = max(self._batches, event.total_batches)
        self._end(Ending.FAILED if isinstance(error, Exception) else Ending.INTERRUPTED)

    def write_figures(self, title: str, figures: Mapping[str, float], batches: int) -> None:
        """Log `<title>/<name>` at that step. Outside a fit, it opens the run and ends it again."""
        named = {f"{title}/{name}": float(value) for name, value in figures.items()}
        was_open = self._is_open
        delivery = self._delivery if was_open and self._delivery else self._begin()
        delivery.add(Point(named, batches, time.time()))
        if not was_open:
            self._end(self._ending)

    def state_dict(self) -> dict[str, Any]:
        """Which run it logs to, for a checkpoint."""
        return dict(self._identity.fields)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on with that run."""
        if state and state != self._identity.fields:
            self._identity = Identity(state)
        self._has_resumed = True

    @abstractmethod
    def _new_run(self, identity: Identity) -> Run:
        """It must not wait for the server."""

    def _begin(self) -> Delivery:
        delivery = Delivery(type(self).__name__, self._new_run(self._identity), self._delivery)
        self._delivery, self._is_open = delivery, True
        try:
            delivery.begin(self._timeout)
        except ParallelTrainError:
            self._is_open = False
            raise
        return delivery

    def _end(self, ending: Ending) -> None:
        if self._is_open and self._delivery is not None:
            self._is_open, self._ending = False, ending
            self._delivery.end(ending, self._timeout)

    def _write_event(self, kind: str, event: Event) -> None:
        # A training session reports its last period after the fit has ended.
        is_late = self._delivery is not None and event.total_batches == self._batches
        if not self._is_open and not is_late:  # It was added in the middle of a fit.
            self.on_fit_start(event)
        self.write_figures(kind, sharing_of(event) | means_of(event), event.total_batches)
