"""What is scored after an epoch. The built-in calculators evaluate on the wrapper's workers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from paralleltrain import checks
from paralleltrain.earlystopping import measures
from paralleltrain.errors import DataError
from paralleltrain.metrics import roc
from paralleltrain.wrapper import ParallelWrapper

_Pair = tuple[torch.Tensor, torch.Tensor]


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
        scores = wrapper.evaluate(self._data)
        return scores["loss"] * (1 if self._average else scores["samples"])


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
        self.name = checks.choice("metric", metric, measures.CLASSIFICATION)
        self._average = checks.choice("average", average, measures.AVERAGES)
        self._threshold = None if threshold is None else checks.number("threshold", threshold)
        if self._average != "auto" and self.name in ("accuracy", "mcc"):
            raise ValueError(f"average has no effect on {self.name}. Leave it out.")

    def calculate_score(self, wrapper: ParallelWrapper) -> float:
        if self.name == "accuracy" and self._threshold is None:
            return wrapper.evaluate(self._data, ["accuracy"])["accuracy"]
        scores, labels = _gather(wrapper, self._data, _best_and_rest)
        best, guesses, classes = scores[:, 0], scores[:, 1].long(), int(scores[0, 2])
        if best.isnan().any():
            return math.nan
        if classes == 1:
            usual = 0.5 if 0 <= best.min() <= best.max() <= 1 else 0.0
            guesses = (best > (usual if self._threshold is None else self._threshold)).long()
        elif self._threshold is not None:
            raise ValueError(
                f"threshold is for a model with one output, not {classes}. Leave it out."
            )
        return measures.classification(self.name, guesses, labels, max(classes, 2), self._average)


class RegressionScore(ScoreCalculator):
    """The mean over the output's columns of "mse", "mae" or "rmse", or of "r2" or "pearson".

    For the first three lower is better, and for the last two higher.
    """

    def __init__(self, data: Iterable[Any], metric: str = "mse") -> None:
        self._data = _checked(data)
        self.name = checks.choice("metric", metric, list(measures.REGRESSION))
        self.minimize = self.name not in ("r2", "pearson")

    def calculate_score(self, wrapper: ParallelWrapper) -> float:
        return measures.regression(self.name, *_gather(wrapper, self._data, measures.columns_of))


class ROCScore(ScoreCalculator):
    """The exact area under the ROC curve ("auc"), or the average precision ("auprc")."""

    minimize = False

    def __init__(self, data: Iterable[Any], metric: str = "auc") -> None:
        self._data = _checked(data)
        self.name = checks.choice("metric", metric, roc.METRICS)

    def calculate_score(self, wrapper: ParallelWrapper) -> float:
        # Asking `evaluate` by name would get an eval_step's own "auc", which is a mean of batches.
        return roc.area(self.name, *_gather(wrapper, self._data, measures.rows_of))


class FunctionScore(ScoreCalculator):
    """Calls `function(model)` in this process, in evaluation mode and without gradients."""

    def __init__(self, function: Callable[[nn.Module], Any], minimize: bool) -> None:
        self._function = function
        self.minimize = minimize

    def calculate_score(self, wrapper: ParallelWrapper) -> float:
        modes = {module: module.training for module in wrapper.model.modules()}
        try:
            with torch.no_grad():
                return self._function(wrapper.model.eval())
        finally:
            for module, training in modes.items():
                module.training = training


class _Gatherer:
    """A metric with the TorchMetrics interface, which `evaluate` gives every batch's output."""

    def __init__(self, reduce: Callable[[torch.Tensor, torch.Tensor], _Pair]) -> None:
        self._reduce = reduce
        self._pairs: list[_Pair] = []

    def reset(self) -> None:
        self._pairs = []

    def update(self, output: Any, target: Any) -> None:
        if not isinstance(output, torch.Tensor) or not isinstance(target, torch.Tensor):
            raise DataError(
                f"The score compares two tensors, but the output is a {type(output).__name__} and "
                f"the target a {type(target).__name__}. Give score_calculator a function."
            )
        self._pairs.append(self._reduce(output, target))

    def compute(self) -> list[_Pair]:
        return self._pairs


def _gather(
    wrapper: ParallelWrapper, data: Any, reduce: Callable[[torch.Tensor, torch.Tensor], _Pair]
) -> _Pair:
    outputs, targets = zip(
        *wrapper.evaluate(data, {"pairs": _Gatherer(reduce)})["pairs"], strict=True
    )
    if not any(map(len, targets)):
        raise DataError("The data to be scored has no label that counts.")
    if len({each.shape[1] for each in outputs}) > 1:  # Sequences of several lengths.
        outputs, targets = (
            tuple(each.reshape(-1, 1) for each in part) for part in (outputs, targets)
        )
    return torch.cat(outputs), torch.cat(targets)


def _best_and_rest(output: torch.Tensor, target: torch.Tensor) -> _Pair:
    """Each row's highest score, its class and the number of classes, as whole rows may be huge."""
    scores, labels = measures.rows_of(output, target)
    best, guesses = scores.max(1)
    columns = (best, guesses, torch.full_like(guesses, scores.shape[1]))
    return torch.stack([each.double() for each in columns], 1), labels


def _checked(data: Any) -> Any:
    return checks.repeatable("The data to be scored", data)
