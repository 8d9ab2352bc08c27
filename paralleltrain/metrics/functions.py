"""The metrics that `evaluate` takes: names, functions and TorchMetrics objects."""

import copy
import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from paralleltrain.checks import describe
from paralleltrain.metrics import roc, targets

NAMED_METRICS = ("accuracy", "mae", "mse", *roc.METRICS)
_FIX = "Pass a function f(output, target) as the metric."
_CLASSES_SECOND = (functional.cross_entropy, nn.CrossEntropyLoss, functional.nll_loss, nn.NLLLoss)


def scores_in(output: Any) -> Any:
    """A record's logits, or the first tensor beside a tuple's loss; any other output as it is."""
    if type(output) in (tuple, list):
        tensors = [each for each in output if isinstance(each, torch.Tensor)]
        has_loss = any(not each.dim() for each in tensors)
        return next((each for each in tensors if has_loss and each.dim()), output)
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


def _accuracy(output: torch.Tensor, target: torch.Tensor, loss: Any) -> Any:
    """Which predictions are right, and which count if not all do."""
    if output.numel() != target.numel():
        tie = -1 if loss is None else None  # A model with its own loss follows Transformers.
        if _is(loss, *_CLASSES_SECOND):
            tie = 1
        guesses = output.argmax(targets.class_axis(output, target, _FIX, tie))
        return guesses == target, target != getattr(loss, "ignore_index", targets.IGNORED_LABEL)
    output = output.reshape(target.shape)
    if _is(loss, functional.binary_cross_entropy, nn.BCELoss):
        return (output > 0.5) == (target > 0.5), None
    if _is(loss, functional.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss):
        return (output > 0) == (target > 0.5), None
    if output.dim() > 1 and output.shape[1] > 1:
        return output.argmax(1) == target.argmax(1), None
    cause = "only torch's own binary cross-entropy, as the loss, tells logits from probabilities"
    raise targets.unfit(output, target, cause, _FIX)


def _is(loss: Any, *kinds: Any) -> bool:
    """Whether it is one of these functions, or an instance of one of these classes."""
    return any(isinstance(loss, each) if isinstance(each, type) else loss is each for each in kinds)


def measure(name: str, output: Any, target: Any, loss: Any) -> tuple[torch.Tensor, Any]:
    """The sum over the predictions, and their number, so that the mean of all batches is exact."""
    output, target = targets.check_tensors(scores_in(output), target, _FIX)
    if name == "accuracy":
        hits, counted = _accuracy(output, target, loss)
        if counted is None:
            return hits.sum(), hits.numel()
        return (hits & counted).sum(), counted.sum()
    output, target = targets.columns_of(output, target, _FIX)
    errors = output.double().flatten() - target.double().flatten()
    return (errors.abs() if name == "mae" else errors.square()).sum(), errors.numel()


def rows_to_rank(name: str, output: Any, target: Any) -> list[torch.Tensor]:
    """A batch's scores and labels, for a metric that only the whole data set has."""
    fix = f"Pass an object with update, compute and reset, as in TorchMetrics, for {name!r}."
    return list(targets.rows_of(*targets.check_tensors(scores_in(output), target, fix), fix))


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


def name_batch_metrics(metrics: Any) -> dict[str, Any]:
    """Like `name_metrics`, for those that each training batch has by itself."""
    named = name_metrics(metrics, any_name=False)
    for key, metric in named.items():
        if is_stateful(metric) or (isinstance(metric, str) and metric in roc.METRICS):
            raise ValueError(
                f"The metric {key!r} needs every batch's outputs in one place, and training keeps "
                "none. Pass a function f(output, target) of one batch, or give it to evaluate."
            )
    return named


def _key(metric: Any) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)


def _check(metric: Any, any_name: bool) -> None:
    if isinstance(metric, str):
        if metric not in NAMED_METRICS and not any_name:
            close = [name for name in NAMED_METRICS if name.startswith(metric.lower())]
            close += difflib.get_close_matches(metric.lower(), NAMED_METRICS, 1, 0.5)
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
