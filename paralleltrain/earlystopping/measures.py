"""Scores of a whole data set, from its outputs and targets."""

from collections.abc import Callable

import torch

from paralleltrain.metrics import roc

_FIX = "Give score_calculator a function of your own."

CLASSIFICATION = ("accuracy", "precision", "recall", "f1", "mcc")
AVERAGES = ("auto", "macro", "weighted")
#: Each takes errors, outputs and targets, with a column for each output, to a score per column.
REGRESSION: dict[str, Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "mse": lambda errors, _, __: errors.square().mean(0),
    "mae": lambda errors, _, __: errors.abs().mean(0),
    "rmse": lambda errors, _, __: errors.square().mean(0).sqrt(),
    "r2": lambda errors, _, targets: 1 - errors.square().sum(0) / _centred(targets).square().sum(0),
    "pearson": lambda _, outputs, targets: torch.cosine_similarity(
        _centred(outputs), _centred(targets), 0, 1e-150
    ),
}


def rows_of(output: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return roc.rows_of(output, target, _FIX)


def columns_of(output: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if output.numel() != target.numel():
        raise roc.unfit(output, target, "they differ in size", _FIX)
    columns = output.shape[-1] if output.dim() > 1 else 1
    return output.reshape(-1, columns), target.reshape(-1, columns)


def classification(
    metric: str, guesses: torch.Tensor, labels: torch.Tensor, classes: int, average: str
) -> float:
    def count(values: torch.Tensor) -> torch.Tensor:
        return values.bincount(minlength=classes).double()

    right, guessed, actual = count(labels[guesses == labels]), count(guesses), count(labels)
    total = actual.sum()
    if metric == "accuracy":
        return float(right.sum() / total)
    if metric == "mcc":
        spreads = (total**2 - guessed @ guessed) * (total**2 - actual @ actual)
        return float(((right.sum() * total - guessed @ actual) / spreads.sqrt()).nan_to_num())
    wholes = {"precision": guessed, "recall": actual, "f1": (guessed + actual) / 2}
    by_class = (right / wholes[metric]).nan_to_num()
    if average == "auto" and classes == 2:
        return float(by_class[1])
    weights = actual if average == "weighted" else (guessed + actual > 0).double()
    return float(by_class @ weights / weights.sum())


def regression(metric: str, outputs: torch.Tensor, targets: torch.Tensor) -> float:
    outputs, targets = outputs.double(), targets.double()
    return float(REGRESSION[metric](outputs - targets, outputs, targets).mean())


def _centred(columns: torch.Tensor) -> torch.Tensor:
    return columns - columns.mean(0)
