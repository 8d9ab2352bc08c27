"""What is scored after an epoch. The built-in calculators evaluate on the wrapper's workers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from paralleltrain import checks
from paralleltrain.errors import DataError
from paralleltrain.job.job import evaluating
from paralleltrain.metrics import roc, scores
from paralleltrain.metrics.targets import Pair, check_tensors, columns_of, rows_of
from paralleltrain.wrapper import ParallelWrapper

_FIX = "Give score_calculator a function of your own."
#: From a batch's output and target, and the advice for an error, to what is kept of them.
_Reduce = Callable[[torch.Tensor, torch.Tensor, str], Pair]


class ScoreCalculator(ABC):
    """Subclass this for a score of your own that uses the wrapper's `evaluate` or `predict`."""

    #: Whether lower is better.
    minimize: bool = True
    #: What plots and checkpoints call the score.
    name: str = "score"

    @abstractmethod
    def calculate_score(self, wrapper: ParallelWrapper) -> float:
        """The score of `wrapper.model`, as it is now."""


class DataSetLoss(ScoreCalculator):
    """The loss over all samples: their mean, or with `average=False` that times their number."""

    def __init__(self, data: Iterable[Any], average: bool = True) -> None:
        self._data = _checked(data)
        self._average = checks.flag("average", average)
        self.name = "loss" if average else "summed loss"

    def calculate_score(self, wrapper: ParallelWrapper) -> float:
        found = wrapper.evaluate(self._data)
        return found["loss"] * (1 if self._average else found["samples"])


class ClassificationScore(ScoreCalculator):
    """A measure of the predicted classes, over all samples. Higher is better.

    Args:
        metric: "accuracy", "precision", "recall", "f1" or "mcc".
        average: Of precision, recall and F1 over the classes: "macro", "weighted", or "auto",
            which takes class 1 if there are two, and is otherwise "macro".
        threshold: For a model with one output, the value above which it means class 1. Default:
            0.5 if all outputs lie from 0 to 1, else 0.
    """

    minimize = False

    def __init__(
        self,
        data: Iterable[Any],
        metric: str = "accuracy",
        *,
        average: str = "auto",
        threshold: float | None = None,
    ) -> None:
        self._data = _checked(data)
        if metric in roc.METRICS:
            raise ValueError(f"For {metric!r}, use ROCScore(data, {metric!r}).")
        self.name = checks.choice("metric", metric, scores.CLASSIFICATION)
        self._average = checks.choice("average", average, scores.AVERAGES)
        self._threshold = None if threshold is None else checks.number("threshold", threshold)
        if self._average != "auto" and self.name in ("accuracy", "mcc"):
            raise ValueError(f"average has no effect on {self.name}. Leave it out.")

    def calculate_score(self, wrapper: ParallelWrapper) -> float:
        if self.name == "accuracy" and self._threshold is None:
            return wrapper.evaluate(self._data, ["accuracy"])["accuracy"]
        top, labels = _gather(wrapper, self._data, _top_classes)
        best, guesses, classes = top[:, 0], top[:, 1].long(), int(top[0, 2])
        if best.isnan().any():
            return math.nan
        if classes == 1:
            usual = 0.5 if 0 <= best.min() <= best.max() <= 1 else 0.0
            guesses = (best > (usual if self._threshold is None else self._threshold)).long()
        elif self._threshold is not None:
            raise ValueError(
                f"threshold is for a model with one output, not {classes}. Leave it out."
            )
        return scores.classification(self.name, guesses, labels, max(classes, 2), self._average)


class RegressionScore(ScoreCalculator):
    """The mean over the output's columns of "mse", "mae" or "rmse", or of "r2" or "pearson".

    For the first three lower is better, and for the last two higher.
    """

    def __init__(self, data: Iterable[Any], metric: str = "mse") -> None:
        self._data = _checked(data)
        self.name = checks.choice("metric", metric, scores.REGRESSION)
        self.minimize = self.name not in ("r2", "pearson")

    def calculate_score(self, wrapper: ParallelWrapper) -> float:
        return scores.regression(self.name, *_gather(wrapper, self._data, columns_of))


class ROCScore(ScoreCalculator):
    """The exact area under the ROC curve ("auc"), or the average precision ("auprc")."""

    minimize = False

    def __init__(self, data: Iterable[Any], metric: str = "auc") -> None:
        self._data = _checked(data)
        self.name = checks.choice("metric", metric, roc.METRICS)

    def calculate_score(self, wrapper: ParallelWrapper) -> float:
        # Asking `evaluate` by name would get an eval_step's own "auc", which is a mean of batches.
        return roc.area(self.name, *_gather(wrapper, self._data, rows_of))


class FunctionScore(ScoreCalculator):
    """Calls `function(model)` in this process, in evaluation mode and without gradients."""

    def __init__(self, function: Callable[[nn.Module], Any], minimize: bool) -> None:
        self._function = function
        self.minimize = minimize

    def calculate_score(self, wrapper: ParallelWrapper) -> float:
        with evaluating(wrapper.model), torch.no_grad():
            return self._function(wrapper.model)


class _Gatherer:
    """A metric with the TorchMetrics interface, which `evaluate` gives every batch's output."""

    def __init__(self, reduce: _Reduce) -> None:
        self._reduce = reduce
        self.reset()

    def reset(self) -> None:
        self._pairs: list[Pair] = []

    def update(self, output: Any, target: Any) -> None:
        self._pairs.append(self._reduce(*check_tensors(output, target, _FIX), _FIX))

    def compute(self) -> list[Pair]:
        return self._pairs


def _gather(wrapper: ParallelWrapper, data: Any, reduce: _Reduce) -> Pair:
    pairs = wrapper.evaluate(data, {"pairs": _Gatherer(reduce)})["pairs"]
    outputs, targets = zip(*pairs, strict=True)
    if not any(map(len, targets)):
        raise DataError("The data to be scored has no label that counts.")
    if len({each.shape[1] for each in outputs}) > 1:  # Sequences of several lengths.
        outputs = tuple(each.reshape(-1, 1) for each in outputs)
        targets = tuple(each.reshape(-1, 1) for each in targets)
    return torch.cat(outputs), torch.cat(targets)


def _top_classes(output: torch.Tensor, target: torch.Tensor, fix: str) -> Pair:
    """Each row's highest score, its class and the number of classes, as whole rows may be huge."""
    rows, labels = rows_of(output, target, fix)
    best, guesses = rows.max(1)
    columns = (best, guesses, torch.full_like(guesses, rows.shape[1]))
    return torch.stack([each.double() for each in columns], 1), labels


def _checked(data: Any) -> Any:
    return checks.repeatable("The data to be scored", data)
