"""Cross-validation as a session goes on, and the test at its end."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paralleltrain import checks
from paralleltrain.listeners import Event
from paralleltrain.listeners.trigger import Trigger
from paralleltrain.session.actions import Periodic
from paralleltrain.session.learners import METRIC
from paralleltrain.session.schedules import parse_frequency
from paralleltrain.session.sources import as_source, check_streams, minibatches

logger = logging.getLogger("paralleltrain")


class _Scoring:
    """One sweep of a source, in order, from its beginning each time."""

    def __init__(self, source: Any, size: int, max_samples: int | None, streams: Any) -> None:
        self._source = None if source is None else as_source(source)
        self._size = checks.whole_number("minibatch_size", size, 1)
        self._max_samples = checks.count_or_none("max_samples", max_samples)
        self._streams = streams and check_streams("model_inputs_to_streams", streams)

    def _batches(self, training_streams: Mapping[str, Any]) -> Any:
        if self._source is None:
            return None
        streams, size = self._streams or training_streams, self._size
        return minibatches(self._source, streams, lambda *_: size, False, self._max_samples)[0]


class CrossValidationConfig(_Scoring):
    """Scores a source as training goes on.

    Args:
        callback: `f(index, average_error, num_samples, num_minibatches)`. If it returns False,
            training stops. Without a source, it is given zeros.
        max_samples: Score only the first so many.
        model_inputs_to_streams: If they differ from the training source's.
    """

    def __init__(
        self,
        minibatch_source: Any = None,
        frequency: Any = None,
        minibatch_size: int = 32,
        callback: Callable[[int, float, int, int], bool | None] | None = None,
        max_samples: int | None = None,
        model_inputs_to_streams: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(minibatch_source, minibatch_size, max_samples, model_inputs_to_streams)
        if self._source is None and callback is None:
            raise ValueError("CrossValidationConfig needs a minibatch_source, a callback or both.")
        self._frequency = parse_frequency("frequency", frequency)
        if self._source and self._frequency not in (None, Trigger()):
            checks.repeatable("The cross-validation source", self._source._data)
        form = "f(index, average_error, num_samples, num_minibatches)"
        self._callback = callback and checks.function("callback", callback, form)


class TestConfig(_Scoring):
    """Scores a source once, with the final weights."""

    __test__ = False  # Or pytest would collect it from the tests of those who import it.

    def __init__(
        self,
        minibatch_source: Any,
        minibatch_size: int = 32,
        model_inputs_to_streams: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(as_source(minibatch_source), minibatch_size, None, model_inputs_to_streams)


def error_in(scores: Mapping[str, float]) -> float:
    return scores.get(METRIC, scores["loss"])


def write_scores(writers: Sequence[Any], title: str, scores: dict[str, Any], batches: int) -> None:
    for writer in (each for each in writers if hasattr(each, "write_figures")):
        writer.write_figures(title, scores, batches)


class SessionCrossValidation(Periodic):
    """Checkpoints know it by the name of its class."""

    def __init__(
        self, config: CrossValidationConfig, streams: Mapping[str, Any], writers: Sequence[Any]
    ) -> None:
        super().__init__(config._frequency or Trigger())
        self._config, self._writers = config, writers
        self._batches = config._batches(streams)
        self._state |= {"errors": [], "has stopped": False}

    def on_fit_start(self, event: Event) -> None:
        super().on_fit_start(event)
        if self._state["has stopped"] and self._config._callback is not None:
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

    def _act(self, index: int, event: Event) -> None:
        error, samples = 0.0, 0
        if self._batches is not None:
            scores = event.wrapper.evaluate(self._batches)
            error, samples = error_in(scores), scores["samples"]
            self._state["errors"].append(error)
            write_scores(self._writers, "cross-validation", scores, event.total_batches)
        if (callback := self._config._callback) is not None:
            goes_on = callback(index, error, samples, math.ceil(samples / self._config._size))
            if goes_on is not None and not goes_on:
                self._state["has stopped"] = True
                event.wrapper.stop_fit()
