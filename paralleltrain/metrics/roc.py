"""Exact areas under the ROC and precision-recall curves, from every score and its label."""

import math

import torch

from paralleltrain.errors import DataError

METRICS = ("auc", "auprc")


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


def _binary_area(metric: str, scores: torch.Tensor, is_positive: torch.Tensor) -> float:
    # Equal scores pass a threshold together.
    _, level, counts = (-scores).unique(return_inverse=True, return_counts=True)
    positives = level[is_positive].bincount(minlength=len(counts)).double()
    found = positives.cumsum(0)
    if metric == "auprc":
        return float(positives @ (found / counts.cumsum(0)) / found[-1])
    negatives = counts - positives
    return float(negatives @ (found - positives / 2) / (found[-1] * negatives.sum()))
