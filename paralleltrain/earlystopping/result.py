"""What early stopping reports: at its end, and along the way."""

import enum
import os
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from paralleltrain.diagnostics import plotting
from paralleltrain.earlystopping.configuration import EarlyStoppingConfiguration


class TerminationReason(enum.Enum):
    """Why early stopping ended."""

    #: Such as MaxEpochs.
    EPOCH_TERMINATION_CONDITION = "epoch termination condition"
    #: Such as MaxTime.
    ITERATION_TERMINATION_CONDITION = "iteration termination condition"
    #: Weights stopped being finite, and no condition was set for that. Other errors are raised.
    ERROR = "error"
    #: Something else called `stop_fit`, or the data was an iterator that ran out.
    STOPPED = "stopped"


@dataclass(frozen=True, kw_only=True)
class EarlyStoppingResult:
    """Epochs count from 0, and times are of the whole run, also if it was resumed.

    Attributes:
        termination_reason, termination_details: Why it ended, and the condition or cause as text.
        best_model: A copy of the model with the best weights, in evaluation mode.
        best_model_epoch, best_model_score: -1 and NaN if no epoch had a score other than NaN.
            Then `best_model` has the last weights.
        total_epochs: Those that were completed.
        score_name, score_vs_epoch: What was scored, and each scored epoch's score.
        loss_vs_epoch: Each epoch's mean training loss.
        training_seconds, scoring_seconds: The time spent on each.
        fallback: As in `FitResult`. None also if training diverged.
    """

    termination_reason: TerminationReason
    termination_details: str
    best_model: nn.Module = field(repr=False)
    best_model_epoch: int
    best_model_score: float
    total_epochs: int
    score_name: str
    score_vs_epoch: dict[int, float]
    loss_vs_epoch: dict[int, float] = field(repr=False)
    training_seconds: float
    scoring_seconds: float
    fallback: str | None = None

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib Figure of the loss and the score by epoch, also saved to `path`."""
        panels = {"loss": {"training": self.loss_vs_epoch}} if self.loss_vs_epoch else {}
        if self.score_vs_epoch:
            panels.setdefault(self.score_name, {})["validation"] = self.score_vs_epoch
        return plotting.draw(panels, path, self.best_model_epoch)


class EarlyStoppingListener:
    """Follows the scores of early stopping. Override the hooks that you need."""

    def on_start(self, config: EarlyStoppingConfiguration, model: nn.Module) -> None:
        """Before the first batch, and after any checkpoint has been loaded."""

    def on_epoch(
        self, epoch: int, score: float, config: EarlyStoppingConfiguration, model: nn.Module
    ) -> None:
        """After each epoch that is scored, once its model has been saved."""

    def on_completion(self, result: EarlyStoppingResult) -> None:
        """At the end, unless `fit` raises."""
