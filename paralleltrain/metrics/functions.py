"""The metrics that `evaluate` takes: names, functions and TorchMetrics objects."""

import copy
import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from paralleltrain.checks import describe
from paralleltrain.errors import DataError
from paralleltrain.metrics import roc


def scores_in(output: Any) -> Any:
    """A record's logits, as Transformers models return them; any other output as it is."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


def _accuracy(output: torch.Tensor, target: torch.Tensor, loss: Any) -> torch.Tensor:
    cause = "their shapes do not fit"
    if output.numel() == target.numel():
        output = output.reshape(target.shape)
        if _is(loss, functional.binary_cross_entropy, nn.BCELoss):
            return (output > 0.5) == (target > 0.5)
        if _is(loss, functional.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss):
            return (output > 0) == (target > 0.5)
        if output.dim() > 1 and output.shape[1] > 1:
            return output.argmax(1) == target.argmax(1)
        cause = (
            "only torch's own binary cross-entropy, as the loss, tells logits from probabilities"
        )
    elif output.dim() > 1:
        shape = output.shape
        axes = {a for a in (1, len(shape) - 1) if shape[:a] + shape[a + 1 :] == target.shape}
        if len(axes) == 2:
            cause = "the classes could lie on its second axis or on its last"
            if _is(loss, functional.cross_entropy, nn.CrossEntropyLoss) or _is(
                loss, functional.nll_loss, nn.NLLLoss
            ):
                axes = {1}
            elif loss is None:  # A model with its own loss follows Transformers.
                axes -= {1}
        if len(axes) == 1:
            counted = target != getattr(loss, "ignore_index", roc.IGNORED_LABEL)
            return (output.argmax(axes.pop()) == target)[counted]
    raise DataError(
        f"'accuracy' cannot compare the output, {describe(output)}, with the target, "
        f"{describe(target)}: {cause}. Pass a function f(output, target) as the metric."
    )


def _is(loss: Any, function: Callable[..., Any], module: type) -> bool:
    return loss is function or isinstance(loss, module)


def _errors(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    if output.numel() != target.numel():
        raise DataError(
            f"The output, {describe(output)}, and the target, {describe(target)}, differ in size. "
            "Pass a function f(output, target) as the metric."
        )
    return output.double().flatten() - target.double().flatten()


#: Each gives one value per prediction, so that their mean over all batches is exact.
_MEANS: dict[str, Callable[[torch.Tensor, torch.Tensor, Any], torch.Tensor]] = {
    "accuracy": _accuracy,
    "mae": lambda output, target, _: _errors(output, target).abs(),
    "mse": lambda output, target, _: _errors(output, target).square(),
}
NAMED_METRICS = (*_MEANS, *roc.METRICS)


def measure(name: str, output: Any, target: Any, loss: Any) -> torch.Tensor:
    fix = "Pass a function f(output, target) as the metric."
    return _MEANS[name](*_tensors(name, output, target, fix), loss)


def rows_to_rank(name: str, output: Any, target: Any) -> list[torch.Tensor]:
    """A batch's scores and labels, for a metric that only the whole data set has."""
    fix = f"Pass an object with update, compute and reset, as in TorchMetrics, for {name!r}."
    return list(roc.rows_of(*_tensors(name, output, target, fix), fix))


def _tensors(name: str, output: Any, target: Any, fix: str) -> tuple[torch.Tensor, torch.Tensor]:
    output = scores_in(output)
    if not isinstance(output, torch.Tensor) or not isinstance(target, torch.Tensor):
        raise DataError(
            f"{name!r} compares two tensors, but the output is {describe(output)} and the target "
            f"is {describe(target)}. {fix}"
        )
    return output, target


def is_stateful(metric: Any) -> bool:
    """Whether it has the TorchMetrics interface."""
    return all(callable(getattr(metric, name, None)) for name in ("update", "compute", "reset"))


def name_metrics(metrics: Any, any_name: bool) -> dict[str, Any]:
    """The metrics by the key each has in the result, with fresh copies of stateful ones.

    `any_name` admits names that only an eval_step could supply.
    """
    if isinstance(metrics, str) or callable(metrics):
        metrics = [metrics]
    if not isinstance(metrics, Iterable):
        raise TypeError(f"metrics takes a list or a dict, not {describe(metrics)}.")
    pairs = metrics.items() if isinstance(metrics, Mapping) else ((_key(m), m) for m in metrics)
    named: dict[str, Any] = {}
    for key, metric in pairs:
        if key == "loss" and isinstance(metric, str):
            continue
        _check(metric, any_name)
        check_metric_name(key)
        if key in named:
            raise ValueError(f"Two metrics are named {key!r}. Pass a dict to name them yourself.")
        named[key] = copy.deepcopy(metric) if is_stateful(metric) else metric
        if is_stateful(metric):
            named[key].reset()
    return named


def _key(metric: Any) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)


def _check(metric: Any, any_name: bool) -> None:
    if isinstance(metric, str):
        if metric not in NAMED_METRICS and not any_name:
            close = difflib.get_close_matches(metric.lower(), NAMED_METRICS, 1, 0.5)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(
                f"Unknown metric {metric!r}.{hint} Use one of {sorted(NAMED_METRICS)}, "
                "a function f(output, target) or a TorchMetrics object."
            )
    elif isinstance(metric, type) or not (callable(metric) or is_stateful(metric)):
        raise TypeError(
            "A metric is a name, a function f(output, target) or a TorchMetrics object, "
            f"not {metric!r}."
        )


def check_metric_name(name: Any) -> None:
    if not isinstance(name, str) or name in ("loss", "samples", "batches", "epoch", "seconds"):
        raise ValueError(
            f"A metric cannot be named {name!r}. Use a string other than loss, samples, batches, "
            "epoch and seconds, which results hold already."
        )
