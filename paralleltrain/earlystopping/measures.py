"""Scores of a whole data set, from its outputs and targets."""

from collections.abc import Callable

import torch

from paralleltrain.errors import DataError

# The label that cross_entropy skips by default.
_IGNORED_LABEL = -100

CLASSIFICATION = ("accuracy", "precision", "recall", "f1", "mcc")
AVERAGES = ("auto", "macro", "weighted")
ROC = ("auc", "auprc")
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
    """A row of scores, and a label, for each prediction. One score in a row means two classes."""
    shape = output.shape
    if output.numel() == target.numel():
        if output.dim() == 2 and shape[1] > 1:
            if not torch.allclose(
                target.double().sum(1), torch.ones((), dtype=torch.float64), 0, 0.01
            ):
                raise _unfit(output, target, "its rows do not sum to 1, as one label each would")
            return output, target.argmax(1)
        labels = target.reshape(-1)
        counted = labels != _IGNORED_LABEL
        return output.reshape(-1, 1)[counted], (labels[counted] > 0.5).long()
    axes = {a for a in (1, len(shape) - 1) if shape[:a] + shape[a + 1 :] == target.shape}
    if output.dim() < 2 or len(axes) != 1:
        ambiguous = "the classes could lie on its second axis or on its last"
        raise _unfit(output, target, ambiguous if len(axes) == 2 else "their shapes do not fit")
    scores = output.movedim(axes.pop(), -1).flatten(0, -2)
    counted = target.reshape(-1) != _IGNORED_LABEL
    labels = target.reshape(-1)[counted].long()
    if len(labels) and not 0 <= labels.min() <= labels.max() < scores.shape[1]:
        raise _unfit(output, target, f"a label is not from 0 to {scores.shape[1] - 1}")
    return scores[counted], labels


def columns_of(output: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if output.numel() != target.numel():
        raise _unfit(output, target, "they differ in size")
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


def roc(metric: str, scores: torch.Tensor, labels: torch.Tensor) -> float:
    """Of class 1 if there are two; else the mean of each class that occurs against the rest."""
    if len(labels.unique()) < 2:
        raise DataError("A ROC score needs at least two classes in the data, and this has fewer.")
    scores = scores.double()
    if scores.shape[1] == 1:
        return _area(metric, scores[:, 0], labels == 1)
    if scores.shape[1] == 2:
        return _area(metric, scores[:, 1] - scores[:, 0], labels == 1)
    are_probabilities = scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 0.01
    ranks = scores if are_probabilities else scores.log_softmax(1)
    areas = [_area(metric, ranks[:, each], labels == each) for each in labels.unique().tolist()]
    return sum(areas) / len(areas)


def regression(metric: str, outputs: torch.Tensor, targets: torch.Tensor) -> float:
    outputs, targets = outputs.double(), targets.double()
    return float(REGRESSION[metric](outputs - targets, outputs, targets).mean())


def _area(metric: str, scores: torch.Tensor, is_positive: torch.Tensor) -> float:
    # Equal scores pass a threshold together.
    _, level, counts = (-scores).unique(return_inverse=True, return_counts=True)
    positives = level[is_positive].bincount(minlength=len(counts)).double()
    found = positives.cumsum(0)
    if metric == "auprc":
        return float(positives @ (found / counts.cumsum(0)) / found[-1])
    negatives = counts - positives
    return float(negatives @ (found - positives / 2) / (found[-1] * negatives.sum()))


def _centred(columns: torch.Tensor) -> torch.Tensor:
    return columns - columns.mean(0)


def _unfit(output: torch.Tensor, target: torch.Tensor, cause: str) -> DataError:
    return DataError(
        f"The score cannot compare an output of shape {tuple(output.shape)} with a target of shape "
        f"{tuple(target.shape)}: {cause}. Give score_calculator a function of your own."
    )
