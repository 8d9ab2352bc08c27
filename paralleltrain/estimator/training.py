"""`train_and_evaluate` and its two specs."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import nn

from paralleltrain import checks
from paralleltrain.estimator.arguments import check_instance, listed, settle
from paralleltrain.estimator.building import Workers
from paralleltrain.estimator.estimator import Estimator
from paralleltrain.estimator.hooks import SessionRunHook, StopAtStepHook, check_hooks
from paralleltrain.estimator.inputs import check_input_fn
from paralleltrain.estimator.modes import ModeKeys
from paralleltrain.estimator.restoring import Snapshot
from paralleltrain.estimator.spec import EstimatorSpec
from paralleltrain.estimator.summaries import eval_folder
from paralleltrain.listeners.base import Event, Listener

_Outcome = tuple[dict[str, Any], list[Any]]


@dataclass(frozen=True)
class TrainSpec:
    """The arguments of `Estimator.train`."""

    input_fn: Callable[..., Iterable[Any]]
    max_steps: int | None = None
    hooks: Sequence[SessionRunHook] | None = None
    _: KW_ONLY
    epochs: int | None = 1

    def __post_init__(self) -> None:
        check_input_fn(self.input_fn)
        checks.count_or_none("max_steps", self.max_steps)
        checks.count_or_none("epochs", self.epochs)
        settle(self, hooks=check_hooks("hooks", self.hooks, ModeKeys.TRAIN))


@dataclass(frozen=True)
class EvalSpec:
    """The arguments of `Estimator.evaluate`, and when it is called.

    Attributes:
        exporters: Functions `f(model, scores)`, called after each evaluation.
        start_delay_secs: Checkpoints within so long of the start are not evaluated.
        throttle_secs: Nor are those within so long of the last evaluation's start.
    """

    input_fn: Callable[..., Iterable[Any]]
    steps: int | None = 100
    name: str | None = None
    hooks: Sequence[SessionRunHook] | None = None
    exporters: Sequence[Callable[[nn.Module, dict[str, Any]], Any]] | None = None
    start_delay_secs: float = 120
    throttle_secs: float = 600

    def __post_init__(self) -> None:
        check_input_fn(self.input_fn)
        checks.count_or_none("steps", self.steps)
        eval_folder(self.name)
        checks.number("start_delay_secs", self.start_delay_secs, at_least=0)
        checks.number("throttle_secs", self.throttle_secs, at_least=0)
        exporters = listed("exporters", self.exporters)
        for each in exporters:
            checks.function("exporters", each, "f(model, scores)")
        settle(self, hooks=check_hooks("hooks", self.hooks, ModeKeys.EVAL), exporters=exporters)


def train_and_evaluate(
    estimator: Estimator, train_spec: TrainSpec, eval_spec: EvalSpec
) -> tuple[dict[str, Any], list[Any]]:
    """Train, and evaluate after checkpoints as `eval_spec` allows, and always at the end.

    Returns:
        The last evaluation's scores, and what each exporter returned for it.
    """
    check_instance("estimator", estimator, Estimator)
    check_instance("train_spec", train_spec, TrainSpec)
    check_instance("eval_spec", eval_spec, EvalSpec)
    hooks = list(train_spec.hooks or ())
    if train_spec.max_steps is not None:
        hooks.append(StopAtStepHook(last_step=train_spec.max_steps))
    with contextlib.closing(_Evaluator(estimator, eval_spec)) as evaluator:
        input_fn = check_input_fn(train_spec.input_fn)
        estimator._train(input_fn, hooks, train_spec.epochs, evaluator.listeners_for)
    # Other ranks have run no listener, and all must make the same calls.
    if evaluator.outcome is not None and not estimator._workers.is_spread:
        return evaluator.outcome
    return _evaluate(estimator, eval_spec, estimator._directory.snapshot(), estimator._workers)


def _evaluate(
    estimator: Estimator, wishes: EvalSpec, snapshot: Snapshot | None, workers: Workers
) -> _Outcome:
    input_fn, folder = check_input_fn(wishes.input_fn), eval_folder(wishes.name)
    scores, spec = estimator._evaluate(
        input_fn, wishes.steps, wishes.hooks or (), folder, snapshot, workers
    )
    return scores, [export(spec.model, dict(scores)) for export in wishes.exporters or ()]


class _Evaluator(Listener):
    """It has workers of its own, as EVAL's model and loss need not be those being trained."""

    def __init__(self, estimator: Estimator, wishes: EvalSpec) -> None:
        self._estimator, self._wishes = estimator, wishes
        self._workers = Workers(estimator.config, is_local=True)
        self._due = time.monotonic() + wishes.start_delay_secs
        self._loss: Any = None
        self._limit = math.inf
        #: Of the newest checkpoint, if that was evaluated.
        self.outcome: _Outcome | None = None

    def listeners_for(self, spec: EstimatorSpec, limit: int | None) -> list[Any]:
        self._loss, self._limit = spec.loss, limit or math.inf
        return [self]

    def on_checkpoint(self, event: Event) -> None:
        self.outcome, now = None, time.monotonic()
        if now < self._due or event.batches >= self._limit:
            return
        self._due = now + self._wishes.throttle_secs
        # The checkpoint may not be on the disk yet.
        of_loss = self._loss.state_dict() if isinstance(self._loss, nn.Module) else {}
        folder = self._estimator._directory.path
        snapshot = Snapshot(folder, event.batches, event.model.state_dict(), of_loss)
        self.outcome = _evaluate(self._estimator, self._wishes, snapshot, self._workers)

    def close(self) -> None:
        self._workers.close()
