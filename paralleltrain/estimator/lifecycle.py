"""Taking hooks through their lifecycle, in a fit or around another call."""

import math
from collections.abc import Sequence
from typing import Any

from paralleltrain.estimator.hooks import SessionRunContext, SessionRunHook, SessionRunValues
from paralleltrain.listeners.base import Event, Listener


class Lifecycle:
    """Making one calls the hooks' `begin`."""

    context: SessionRunContext

    def __init__(self, hooks: Sequence[SessionRunHook]) -> None:
        self._hooks = hooks
        self._before = [h for h in hooks if type(h).before_run is not SessionRunHook.before_run]
        self.has_session = False
        self._is_in_run = False
        for hook in hooks:
            hook.begin()

    def open(self, context: SessionRunContext) -> None:
        self.context, self.has_session = context, True
        for hook in self._hooks:
            hook.after_create_session(context.session, context)

    def before_run(self) -> None:
        if self._is_in_run:
            return
        self._is_in_run = True
        for hook in self._before:
            asked: Any = hook.before_run(self.context)  # type: ignore[func-returns-value]
            if asked is not None:
                raise TypeError(
                    f"{type(hook).__name__}.before_run returned a value, but there are no fetches. "
                    "Name tensors in the EstimatorSpec, and read them in run_values.results."
                )

    def after_run(self, results: dict[str, Any]) -> None:
        self.before_run()  # Rounds that were under way still arrive after a stop.
        self._is_in_run = False
        values = SessionRunValues(results)
        for hook in self._hooks:
            hook.after_run(self.context, values)

    def end(self) -> None:
        for hook in self._hooks if self.has_session else ():
            hook.end(self.context.session)


class HookListener(Listener):
    """Makes each round of a fit a run of the hooks."""

    def __init__(self, hooks: Sequence[SessionRunHook], limit: int | None) -> None:
        self.lifecycle = Lifecycle(hooks)
        self.needs_weights = any(hook.needs_weights for hook in hooks)
        self._limit = limit or math.inf

    def on_fit_start(self, event: Event) -> None:
        if not self.lifecycle.has_session:
            context = SessionRunContext(event.wrapper, event.batches)
            context._training_seconds = event.training_seconds
            self.lifecycle.open(context)
        self._announce_run()

    def on_round_end(self, event: Event) -> None:
        context = self.lifecycle.context
        context.global_step, context._training_seconds = event.batches, event.training_seconds
        context._has_loss = event.max_loss is not None
        self.lifecycle.after_run(
            {"global_step": event.batches, "loss": event.loss, **event.metrics}
        )
        self._announce_run()

    def _announce_run(self) -> None:
        context = self.lifecycle.context
        if context.global_step < self._limit and not context.stop_requested:
            self.lifecycle.before_run()
