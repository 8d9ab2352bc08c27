"""Scores of a whole data set, from its outputs and targets."""

import torch

CLASSIFICATION = ("accuracy", "precision", "recall", "f1", "mcc")
AVERAGES = ("auto", "macro", "weighted")
REGRESSION = ("mse", "mae", "rmse", "r2", "pearson")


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
    """The mean of each column's score."""
    outputs, targets = outputs.double(), targets.double()
    errors, centred = outputs - targets, targets - targets.mean(0)
    if metric == "pearson":
        by_column = torch.cosine_similarity(outputs - outputs.mean(0), centred, 0, 1e-150)
    elif metric == "r2":
        by_column = 1 - errors.square().sum(0) / centred.square().sum(0)
    elif metric == "rmse":
        by_column = errors.square().mean(0).sqrt()
    else:
        by_column = (errors.abs() if metric == "mae" else errors.square()).mean(0)
    return float(by_column.mean())
