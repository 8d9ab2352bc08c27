"""`EstimatorSpec`, which a `model_fn` returns, and `TrainSpec` and `EvalSpec`."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import nn

from paralleltrain import checks
from paralleltrain.estimator.arguments import METHODS, ModeKeys, by_name, listed, set_fields
from paralleltrain.estimator.hooks import SessionRunHook, check_hooks
from paralleltrain.estimator.inputs import check_input_fn
from paralleltrain.job.steps import StepResult
from paralleltrain.metrics.functions import check_metric_name

_Measure = Callable[[Any, Any], Any]
_NEEDED = {
    ModeKeys.TRAIN: ("loss", "optimizer"),
    ModeKeys.EVAL: ("loss",),
    ModeKeys.PREDICT: ("predictions",),
}


@dataclass(frozen=True, eq=False)
class EstimatorSpec:
    """A model, and functions of its output. Each mode uses its own, so one spec can serve all.

    Attributes:
        loss: `f(output, labels)`, a mean over the batch. Needed to train and to evaluate.
        optimizer, scheduler: As for the Builder. The scheduler steps once per step.
        predictions: `f(output)`, giving a tensor or a dict of them. Needed to predict.
        eval_metric_ops: By name, anything that `ParallelWrapper.evaluate` takes as a metric.
        tensors: By name, `f(output, labels)`, whose means reach hooks and summaries.
    """

    mode: str
    _: KW_ONLY
    model: nn.Module
    loss: _Measure | None = None
    optimizer: Any = None
    scheduler: Any = None
    predictions: Callable[[Any], Any] | None = None
    eval_metric_ops: Mapping[str, Any] | None = None
    tensors: Mapping[str, _Measure] | None = None
    training_hooks: Sequence[SessionRunHook] = ()

    def __post_init__(self) -> None:
        mode = checks.choice("mode", self.mode, list(METHODS))
        checks.model(self.model)
        for name in _NEEDED[mode]:
            if getattr(self, name) is None:
                raise ValueError(f"To {METHODS[mode]}, the EstimatorSpec needs {name}=. Add it.")
        for name, form in (("loss", "f(output, labels)"), ("predictions", "f(output)")):
            if getattr(self, name) is not None:
                checks.function(name, getattr(self, name), form)
        metrics = by_name("eval_metric_ops", self.eval_metric_ops)
        tensors = by_name("tensors", self.tensors)
        for name in (*metrics, *tensors):
            check_metric_name(name)
            if name == "global_step":
                raise ValueError("Results hold 'global_step' already. Choose another name.")
        for name, measure in tensors.items():
            checks.function(f"tensors[{name!r}]", measure, "f(output, labels)")
        hooks = check_hooks("training_hooks", self.training_hooks, ModeKeys.TRAIN)
        set_fields(self, mode=mode, eval_metric_ops=metrics, tensors=tensors, training_hooks=hooks)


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
        set_fields(self, hooks=check_hooks("hooks", self.hooks, ModeKeys.TRAIN))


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
        if self.name is not None and re.search(r"[/\\\0]", checks.text("name", self.name)):
            raise ValueError(f"name cannot be {self.name!r}, as it names a folder. Use no slash.")
        checks.number("start_delay_secs", self.start_delay_secs, at_least=0)
        checks.number("throttle_secs", self.throttle_secs, at_least=0)
        exporters = listed("exporters", self.exporters)
        for each in exporters:
            checks.function("exporters", each, "f(model, scores)")
        set_fields(self, hooks=check_hooks("hooks", self.hooks, ModeKeys.EVAL), exporters=exporters)


@contextlib.contextmanager
def loss_with_tensors(spec: EstimatorSpec) -> Iterator[Any]:
    """The loss for the Builder: it reports the spec's tensors, too."""
    if not spec.tensors:
        yield spec.loss
    elif isinstance(spec.loss, nn.Module):
        # It stays the same module, so that checkpoints find its weights under the same names.
        with spec.loss.register_forward_hook(functools.partial(_after_forward, spec.tensors)):
            yield spec.loss
    else:
        yield functools.partial(_loss_and_tensors, spec.loss, spec.tensors)


def _after_forward(tensors: Mapping[str, _Measure], _: Any, inputs: Any, loss: Any) -> StepResult:
    return _with_tensors(loss, tensors, *inputs)


def _loss_and_tensors(
    loss: Any, tensors: Mapping[str, _Measure], output: Any, labels: Any
) -> StepResult:
    return _with_tensors(loss(output, labels), tensors, output, labels)


def _with_tensors(
    loss: Any, tensors: Mapping[str, _Measure], output: Any, labels: Any
) -> StepResult:
    with torch.no_grad():
        means = {name: _mean(name, measure(output, labels)) for name, measure in tensors.items()}
    if isinstance(loss, StepResult):
        return replace(loss, metrics={**(loss.metrics or {}), **means})
    return StepResult(loss, metrics=means)


def _mean(name: str, value: Any) -> float:
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"tensors[{name!r}] returned {checks.describe(value)}. Return a tensor or a number."
        ) from None
    return float(tensor.float().mean() if tensor.ndim else tensor)
