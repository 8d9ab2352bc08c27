"""`EvaluativeListener`."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from paralleltrain import checks
from paralleltrain.listeners.base import Event, Listener, periods
from paralleltrain.listeners.output import as_text
from paralleltrain.metrics.functions import name_metrics

logger = logging.getLogger("paralleltrain")


class EvaluativeListener(Listener):
    """Evaluates on the workers after every epoch, or as often as told, and logs the scores.

    Args:
        metrics: As for `evaluate`.
        callback: Called as `callback(event, scores)`.

    Attributes:
        results: For each evaluation, its scores with `epoch` and `batches`, and under `every_steps`
            also `steps`.
    """

    def __init__(
        self,
        data: Iterable[Any],
        metrics: Any = (),
        *,
        every_epochs: int | None = None,
        every_batches: int | None = None,
        every_steps: int | None = None,
        callback: Callable[[Event, dict[str, Any]], None] | None = None,
    ) -> None:
        checks.check_batches(data)
        self._data = checks.repeatable("data", data)
        self._metrics = name_metrics(metrics, any_name=True)
        self._every_epochs = checks.count_or_none("every_epochs", every_epochs)
        self.every_batches, self.every_steps = periods(every_batches, every_steps)
        if every_epochs is None and every_batches is None and every_steps is None:
            self._every_epochs = 1
        self._callback = callback
        if callback is not None:
            checks.function("callback", callback, "f(event, scores)")
        self.results: list[dict[str, Any]] = []

    def on_round_end(self, event: Event) -> None:
        self._evaluate(event)

    def on_epoch_end(self, event: Event) -> None:
        if self._every_epochs and (event.epoch + 1) % self._every_epochs == 0:
            self._evaluate(event)

    def state_dict(self) -> dict[str, Any]:
        """The `results`, for a checkpoint."""
        return {"results": self.results}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up a checkpoint's `results`."""
        self.results = state["results"]

    def _evaluate(self, event: Event) -> None:
        scores = event.wrapper.evaluate(self._data, self._metrics)
        steps = {"steps": event.steps} if self.every_steps else {}
        self.results.append({"epoch": event.epoch, "batches": event.batches, **steps, **scores})
        figures = {name: value for name, value in scores.items() if type(value) is float}
        logger.info("Evaluation after %d batches: %s", event.batches, as_text(figures))
        if self._callback is not None:
            self._callback(event, scores)
