"""Exact areas under the ROC and precision-recall curves, from every score and its label."""

import math

import torch

from paralleltrain.errors import DataError

METRICS = ("auc", "auprc")
#: The label that cross_entropy skips by default.
IGNORED_LABEL = -100


def rows_of(
    output: torch.Tensor, target: torch.Tensor, fix: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """A row of scores, and a label, for each prediction. One score in a row means two classes.

    `fix` is the advice that an error ends with.
    """
    shape = output.shape
    if output.numel() == target.numel():
        if output.dim() == 2 and shape[1] > 1:
            if not torch.allclose(
                target.double().sum(1), torch.ones((), dtype=torch.float64), 0, 0.01
            ):
                raise unfit(
                    output, target, "its rows do not sum to 1, as one label each would", fix
                )
            return output, target.argmax(1)
        labels = target.reshape(-1)
        counted = labels != IGNORED_LABEL
        return output.reshape(-1, 1)[counted], (labels[counted] > 0.5).long()
    axes = {a for a in (1, len(shape) - 1) if shape[:a] + shape[a + 1 :] == target.shape}
    if output.dim() < 2 or len(axes) != 1:
        ambiguous = "the classes could lie on its second axis or on its last"
        raise unfit(output, target, ambiguous if len(axes) == 2 else "their shapes do not fit", fix)
    scores = output.movedim(axes.pop(), -1).flatten(0, -2)
    counted = target.reshape(-1) != IGNORED_LABEL
    labels = target.reshape(-1)[counted].long()
    if len(labels) and not 0 <= labels.min() <= labels.max() < scores.shape[1]:
        raise unfit(output, target, f"a label is not from 0 to {scores.shape[1] - 1}", fix)
    return scores[counted], labels


def area(metric: str, scores: torch.Tensor, labels: torch.Tensor) -> float:
    """Of class 1 if there are two; else the mean of each class that occurs against the rest."""
    if scores.isnan().any():
        return math.nan
    if len(labels.unique()) < 2:
        raise DataError("A ROC score needs at least two classes in the data, and this has fewer.")
    scores = scores.double()
    if scores.shape[1] == 1:
        return _binary_area(metric, scores[:, 0], labels == 1)
    if scores.shape[1] == 2:
        return _binary_area(metric, scores[:, 1] - scores[:, 0], labels == 1)
    are_probabilities = scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 0.01
    ranks = scores if are_probabilities else scores.log_softmax(1)
    areas = [
        _binary_area(metric, ranks[:, each], labels == each) for each in labels.unique().tolist()
    ]
    return sum(areas) / len(areas)


def unfit(output: torch.Tensor, target: torch.Tensor, cause: str, fix: str) -> DataError:
    return DataError(
        f"The score cannot compare an output of shape {tuple(output.shape)} with a target of shape "
        f"{tuple(target.shape)}: {cause}. {fix}"
    )


def _binary_area(metric: str, scores: torch.Tensor, is_positive: torch.Tensor) -> float:
    # Equal scores pass a threshold together.
    _, level, counts = (-scores).unique(return_inverse=True, return_counts=True)
    positives = level[is_positive].bincount(minlength=len(counts)).double()
    found = positives.cumsum(0)
    if metric == "auprc":
        return float(positives @ (found / counts.cumsum(0)) / found[-1])
    negatives = counts - positives
    return float(negatives @ (found - positives / 2) / (found[-1] * negatives.sum()))
