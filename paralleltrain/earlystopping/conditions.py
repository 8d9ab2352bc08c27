"""When to stop. Conditions keep no state, so a resumed run needs only its scores."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from paralleltrain import checks


def is_better(score: float, than: float, minimize: bool, margin: float = 0.0) -> bool:
    """NaN is never better, and anything else is better than NaN."""
    if math.isnan(score) or math.isnan(than):
        return not math.isnan(score)
    return (than - score if minimize else score - than) > margin


class EpochTerminationCondition(ABC):
    """Checked after every epoch, also one that is not scored."""

    @abstractmethod
    def terminate(self, epoch: int, scores: Mapping[int, float], minimize: bool) -> bool:
        """Whether to stop after `epoch`, counted from 0. `scores` holds all so far, by epoch."""


class IterationTerminationCondition(ABC):
    """Checked after every round, while the workers go on."""

    @abstractmethod
    def terminate(self, loss: float, seconds: float) -> bool:
        """Whether to stop, given the round's largest loss of any batch, and the run's duration."""


@dataclass(frozen=True)
class MaxEpochs(EpochTerminationCondition):
    """Stops after this many epochs."""

    epochs: int

    def __post_init__(self) -> None:
        checks.whole_number("epochs", self.epochs, 1)

    def terminate(self, epoch: int, scores: Mapping[int, float], minimize: bool) -> bool:
        return epoch + 1 >= self.epochs


@dataclass(frozen=True)
class ScoreImprovement(EpochTerminationCondition):
    """Stops at the first scored epoch that is `patience` epochs or more past the last improvement.

    Only a gain of more than `min_improvement` over the last improvement counts as one.
    """

    patience: int
    min_improvement: float = 0.0

    def __post_init__(self) -> None:
        checks.whole_number("patience", self.patience, 0)
        checks.number("min_improvement", self.min_improvement, at_least=0)

    def terminate(self, epoch: int, scores: Mapping[int, float], minimize: bool) -> bool:
        if epoch not in scores:
            return False
        improved = min(scores)
        for each, score in scores.items():
            if is_better(score, scores[improved], minimize, self.min_improvement):
                improved = each
        return epoch - improved >= max(self.patience, 1)


@dataclass(frozen=True)
class BestScore(EpochTerminationCondition):
    """Stops once a score is strictly better than `target`."""

    target: float

    def __post_init__(self) -> None:
        checks.number("target", self.target)

    def terminate(self, epoch: int, scores: Mapping[int, float], minimize: bool) -> bool:
        return is_better(scores.get(epoch, math.nan), self.target, minimize)


@dataclass(frozen=True)
class MaxTime(IterationTerminationCondition):
    """Stops once the run has lasted this long. A resumed run counts its earlier parts too."""

    seconds: float

    def __post_init__(self) -> None:
        checks.number("seconds", self.seconds, above=0)

    def terminate(self, loss: float, seconds: float) -> bool:
        return seconds >= self.seconds


@dataclass(frozen=True)
class MaxScore(IterationTerminationCondition):
    """Stops when a batch's training loss is above `loss`, or NaN."""

    loss: float

    def __post_init__(self) -> None:
        checks.number("loss", self.loss)

    def terminate(self, loss: float, seconds: float) -> bool:
        return loss > self.loss or math.isnan(loss)


@dataclass(frozen=True)
class InvalidScore(IterationTerminationCondition):
    """Stops when a batch's training loss is NaN or infinite."""

    def terminate(self, loss: float, seconds: float) -> bool:
        return not math.isfinite(loss)
