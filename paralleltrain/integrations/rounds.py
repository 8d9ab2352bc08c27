"""Following the rounds of a fit without holding the workers up."""

from collections.abc import Mapping
from typing import Any

from paralleltrain.listeners import Event, Listener


class RoundFollower(Listener):
    """It refers to no object of the user's, so the data is read ahead as without it."""

    needs_weights = False

    def __init__(self) -> None:
        #: Those of all fits, and of any checkpoint that was resumed.
        self.steps = 0
        #: The metrics that have been reported, each as of its latest round.
        self.latest: dict[str, float] = {}
        self._seen = 0
        self._loss_sum, self._loss_steps = 0.0, 0

    def on_fit_start(self, event: Event) -> None:
        self._seen = event.steps

    def on_round_end(self, event: Event) -> None:
        steps, self._seen = event.steps - self._seen, event.steps
        self.steps += steps
        self.latest.update(event.metrics)
        if event.loss == event.loss:
            self._loss_sum += event.loss * steps
            self._loss_steps += steps

    def take_loss(self) -> float | None:
        """The mean over the steps since the last call; None if there were none."""
        total, steps = self._loss_sum, self._loss_steps
        self._loss_sum, self._loss_steps = 0.0, 0
        return total / steps if steps else None

    def state_dict(self) -> dict[str, Any]:
        loss = [self._loss_sum, self._loss_steps]
        return {"steps": self.steps, "latest": dict(self.latest), "loss": loss}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self.latest = state["steps"], dict(state["latest"])
        self._loss_sum, self._loss_steps = state["loss"]
