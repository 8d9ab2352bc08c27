"""`SessionRunHook`, the hooks that come with it, and the listener that calls them."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from paralleltrain import checks
from paralleltrain.errors import DivergedError
from paralleltrain.estimator.arguments import METHODS, ModeKeys, listed
from paralleltrain.listeners.base import Event, Listener
from paralleltrain.listeners.output import means_of
from paralleltrain.listeners.trigger import Trigger

logger = logging.getLogger("paralleltrain")


class SessionRunContext:
    """Where a call stands.

    Attributes:
        session: The ParallelWrapper, with its `model` and `optimizer`.
        global_step: The batches trained so far, by all workers.
    """

    def __init__(self, session: Any, global_step: int) -> None:
        self.session = session
        self.global_step = global_step
        self.stop_requested = False
        self._training_seconds = 0.0
        #: A round whose batches all weigh nothing has no loss, which reads as NaN.
        self._has_loss = True

    def request_stop(self) -> None:
        """End the call after the current run. Training then saves a checkpoint."""
        self.stop_requested = True
        self.session.stop_fit()


class SessionRunValues(NamedTuple):
    """What a run gave."""

    #: `global_step`, and the run's means of `loss` and of the spec's tensors.
    results: dict[str, Any]


class SessionRunHook:
    """Override what you need. Hooks run in your process; in training, a run is one round."""

    #: Workers wait for the hooks of each round. Set this to False in a hook that only reads
    #: numbers: they then go on, and it follows a moment behind, without the weights.
    needs_weights: bool = True
    _modes: tuple[str, ...] = tuple(METHODS)

    def begin(self) -> None:
        """Once for each call, before the weights are restored."""

    def after_create_session(self, session: Any, coord: SessionRunContext) -> None:
        """`session.model` has the restored weights."""

    def before_run(self, run_context: SessionRunContext) -> None:
        """Before each run, and before the one that finds the input exhausted."""

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        """After each run."""

    def end(self, session: Any) -> None:
        """After the last run, unless the call failed."""


def check_hooks(name: str, hooks: Any, mode: str) -> tuple[SessionRunHook, ...]:
    found = listed(name, hooks)
    for hook in found:
        checks.instance(f"Each of {name}", hook, SessionRunHook)
        if mode not in hook._modes:
            raise ValueError(
                f"A {type(hook).__name__} has no effect in {METHODS[mode]}. Leave it out."
            )
    return found


def _trigger(steps_name: str, steps: Any, seconds: Any) -> Trigger:
    if (steps is None) == (seconds is None):
        raise ValueError(f"Give one of {steps_name} and every_n_secs, and None for the other.")
    if steps is None:
        return Trigger(seconds=checks.number("every_n_secs", seconds, above=0))
    return Trigger(batches=checks.whole_number(steps_name, steps, 1))


class LoggingTensorHook(SessionRunHook):
    """Logs values at level INFO: after the first round, and then after each period.

    Args:
        tensors: Names of the spec's tensors, or "loss"; or a dict from labels to such names.
        at_end: Also log the last round's. No period is needed then.
        formatter: Makes the line from a dict of the values by label.
    """

    needs_weights = False

    def __init__(
        self,
        tensors: Sequence[str] | Mapping[str, str],
        every_n_iter: int | None = None,
        every_n_secs: float | None = None,
        at_end: bool = False,
        formatter: Callable[[dict[str, Any]], str] | None = None,
    ) -> None:
        if not isinstance(tensors, Mapping):
            tensors = {name: name for name in listed("tensors", tensors)}
        self._names = {label: checks.text("Each of tensors", n) for label, n in tensors.items()}
        if not self._names:
            raise ValueError("tensors is empty. Name what to log, such as ['loss'].")
        self._at_end = checks.flag("at_end", at_end)
        self._trigger = None
        if not at_end or every_n_iter is not None or every_n_secs is not None:
            self._trigger = _trigger("every_n_iter", every_n_iter, every_n_secs)
        if formatter is not None:
            checks.function("formatter", formatter, "f(values)")
        self._formatter = formatter
        self._latest: dict[str, Any] | None = None

    def after_create_session(self, session: Any, coord: SessionRunContext) -> None:
        self._latest = None

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        results, is_first = run_values.results, self._latest is None
        if is_first and (unknown := set(self._names.values()) - results.keys()):
            raise ValueError(
                f"LoggingTensorHook names {min(unknown)!r}, but there are only {sorted(results)}. "
                "Add it to the EstimatorSpec's tensors."
            )
        self._latest = results
        if self._trigger and (is_first or self._trigger.is_due(run_context.global_step)):
            self._trigger.restart(run_context.global_step)
            self._log(results)

    def end(self, session: Any) -> None:
        if self._at_end and self._latest is not None:
            self._log(self._latest)

    def _log(self, results: dict[str, Any]) -> None:
        values = {label: results.get(name, math.nan) for label, name in self._names.items()}
        if self._formatter:
            logger.info("%s", self._formatter(values))
            return
        shown = (f"{n} = {v:.6g}" if type(v) is float else f"{n} = {v}" for n, v in values.items())
        logger.info("Step %d: %s", results["global_step"], ", ".join(shown))


class StopAtStepHook(SessionRunHook):
    """Ends training after exactly `num_steps` more steps, or at the global step `last_step`."""

    needs_weights = False
    _modes = (ModeKeys.TRAIN,)

    def __init__(self, num_steps: int | None = None, last_step: int | None = None) -> None:
        if (num_steps is None) == (last_step is None):
            raise ValueError("Give exactly one of num_steps and last_step.")
        self._more = checks.count_or_none("num_steps", num_steps)
        self._last = checks.count_or_none("last_step", last_step)


class NanTensorHook(SessionRunHook):
    """Raises DivergedError when a loss is NaN. Training has one, unless you give your own.

    Args:
        fail_on_nan_loss: False stops with a warning instead, also if the weights diverge.
    """

    needs_weights = False
    _modes = (ModeKeys.TRAIN, ModeKeys.EVAL)

    def __init__(self, *, fail_on_nan_loss: bool = True) -> None:
        self._fails = checks.flag("fail_on_nan_loss", fail_on_nan_loss)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if not (math.isnan(run_values.results.get("loss", 0.0)) and run_context._has_loss):
            return
        problem = f"The loss is NaN at step {run_context.global_step}."
        if self._fails:
            # A round's loss does not tell which worker's it was.
            raise DivergedError(f"{problem} Lower the learning rate, or look for a bad batch.", -1)
        if not run_context.stop_requested:
            logger.warning("%s Stopping.", problem)
            run_context.request_stop()


class StepCounterHook(SessionRunHook):
    """Logs the global steps per second of training, at level INFO, after each period."""

    needs_weights = False
    _modes = (ModeKeys.TRAIN,)

    def __init__(self, every_n_steps: int | None = 100, every_n_secs: float | None = None) -> None:
        self._trigger = _trigger("every_n_steps", every_n_steps, every_n_secs)
        self._since = 0, 0.0

    def after_create_session(self, session: Any, coord: SessionRunContext) -> None:
        self._trigger.restart(coord.global_step)
        self._since = coord.global_step, coord._training_seconds

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if self._trigger.fires(step := run_context.global_step):
            first, began = self._since
            self._since = step, run_context._training_seconds
            speed = (step - first) / max(run_context._training_seconds - began, 1e-9)
            logger.info("Step %d: global_step/sec = %.5g", step, speed)


def with_defaults(hooks: list[SessionRunHook], log_steps: int | None) -> list[SessionRunHook]:
    """The hooks that training always has, followed by `hooks`."""

    def lacks(kind: type) -> bool:
        return not any(isinstance(each, kind) for each in hooks)

    defaults: list[SessionRunHook] = [NanTensorHook()] if lacks(NanTensorHook) else []
    if log_steps:
        defaults.append(LoggingTensorHook(["loss"], log_steps))
        defaults += [StepCounterHook(log_steps)] if lacks(StepCounterHook) else []
    return defaults + hooks


def last_step_of(hooks: Sequence[SessionRunHook], global_step: int) -> int | None:
    stops = (each for each in hooks if isinstance(each, StopAtStepHook))
    return min((each._last or global_step + (each._more or 0) for each in stops), default=None)


def fails_on_nan(hooks: Sequence[SessionRunHook]) -> bool:
    return any(isinstance(each, NanTensorHook) and each._fails for each in hooks)


class HookListener(Listener):
    """Calls hooks in their order, starting with `begin`. In a fit, each round is a run."""

    def __init__(self, hooks: Sequence[SessionRunHook], last_step: int | None = None) -> None:
        self.needs_weights = any(hook.needs_weights for hook in hooks)
        self.context = SessionRunContext(None, 0)
        self._hooks, self._last_step = hooks, last_step or math.inf
        self._is_in_run = False
        for hook in hooks:
            hook.begin()

    def start_run(self, wrapper: Any, global_step: int) -> None:
        context, is_first = self.context, self.context.session is None
        context.session, context.global_step = wrapper, global_step
        for hook in self._hooks if is_first else ():
            hook.after_create_session(wrapper, context)
        if global_step < self._last_step and not context.stop_requested:
            self._before_run()

    def end_run(self, results: dict[str, Any]) -> None:
        self._before_run()  # Rounds that were under way still arrive after a stop.
        self._is_in_run = False
        values = SessionRunValues({"global_step": self.context.global_step, **results})
        for hook in self._hooks:
            hook.after_run(self.context, values)

    def end(self) -> None:
        for hook in self._hooks if self.context.session else ():
            hook.end(self.context.session)

    def on_fit_start(self, event: Event) -> None:
        self.context._training_seconds = event.training_seconds
        self.start_run(event.wrapper, event.batches)

    def on_round_end(self, event: Event) -> None:
        context = self.context
        context.global_step, context._training_seconds = event.batches, event.training_seconds
        context._has_loss = event.max_loss is not None
        self.end_run(means_of(event))
        self.start_run(event.wrapper, event.batches)

    def _before_run(self) -> None:
        for hook in () if self._is_in_run else self._hooks:
            if hook.before_run(self.context) is not None:  # type: ignore[func-returns-value]
                raise TypeError(
                    f"{type(hook).__name__}.before_run returned a value, but there are no fetches. "
                    "Name tensors in the EstimatorSpec, and read them in run_values.results."
                )
        self._is_in_run = True
