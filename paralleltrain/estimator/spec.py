"""`EstimatorSpec`, which a `model_fn` returns, and `TrainSpec` and `EvalSpec`."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from paralleltrain import checks
from paralleltrain.estimator.arguments import METHODS, ModeKeys, by_name, check_fields, listed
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
        check_fields(
            self,
            mode=partial(checks.choice, options=list(METHODS)),
            model=lambda _, model: checks.model(model),
            loss=partial(checks.function, form="f(output, labels)"),
            predictions=partial(checks.function, form="f(output)"),
            eval_metric_ops=_by_result_name,
            tensors=_by_result_name,
            training_hooks=partial(check_hooks, mode=ModeKeys.TRAIN),
        )
        for name in _NEEDED[self.mode]:
            if getattr(self, name) is None:
                raise ValueError(f"To {METHODS[self.mode]}, EstimatorSpec needs {name}=. Add it.")
        for name, measure in (self.tensors or {}).items():
            checks.function(f"tensors[{name!r}]", measure, "f(output, labels)")


def _by_result_name(field: str, given: Any) -> dict[str, Any]:
    for name in (named := by_name(field, given)):
        check_metric_name(name)
        if name == "global_step":
            raise ValueError("Results hold 'global_step' already. Choose another name.")
    return named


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
        check_fields(self, hooks=partial(check_hooks, mode=ModeKeys.TRAIN))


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
        check_fields(self, hooks=partial(check_hooks, mode=ModeKeys.EVAL), exporters=listed)
        for each in self.exporters or ():
            checks.function("exporters", each, "f(model, scores)")


@contextlib.contextmanager
def loss_with_tensors(loss: Any, tensors: Mapping[str, _Measure] | None) -> Iterator[Any]:
    """The loss for the Builder: it reports the means of the tensors, too."""

    def add_means(_: Any, inputs: tuple[Any, Any], value: Any) -> StepResult:
        with torch.no_grad():
            means = {name: _mean(name, f(*inputs)) for name, f in (tensors or {}).items()}
        result = value if isinstance(value, StepResult) else StepResult(value)
        return replace(result, metrics={**(result.metrics or {}), **means})

    if not tensors:
        yield loss
    elif isinstance(loss, nn.Module):
        # It stays the same module, so that checkpoints find its weights under the same names.
        with loss.register_forward_hook(add_means):
            yield loss
    else:
        yield lambda output, labels: add_means(loss, (output, labels), loss(output, labels))


def _mean(name: str, value: Any) -> float:
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"tensors[{name!r}] returned {checks.describe(value)}. Return a tensor or a number."
        ) from None
    return float(tensor.float().mean() if tensor.ndim else tensor)
