"""Training until a score stops improving, and keeping the best model."""

from paralleltrain.earlystopping.calculators import (
    ClassificationScore,
    DataSetLoss,
    RegressionScore,
    ROCScore,
    ScoreCalculator,
)
from paralleltrain.earlystopping.conditions import (
    BestScore,
    EpochTerminationCondition,
    InvalidScore,
    IterationTerminationCondition,
    MaxEpochs,
    MaxScore,
    MaxTime,
    ScoreImprovement,
)
from paralleltrain.earlystopping.configuration import EarlyStoppingConfiguration
from paralleltrain.earlystopping.result import (
    EarlyStoppingListener,
    EarlyStoppingResult,
    TerminationReason,
)
from paralleltrain.earlystopping.savers import InMemoryModelSaver, LocalFileModelSaver, ModelSaver
from paralleltrain.earlystopping.trainer import EarlyStoppingParallelTrainer

__all__ = [
    "BestScore",
    "ClassificationScore",
    "DataSetLoss",
    "EarlyStoppingConfiguration",
    "EarlyStoppingListener",
    "EarlyStoppingParallelTrainer",
    "EarlyStoppingResult",
    "EpochTerminationCondition",
    "InMemoryModelSaver",
    "InvalidScore",
    "IterationTerminationCondition",
    "LocalFileModelSaver",
    "MaxEpochs",
    "MaxScore",
    "MaxTime",
    "ModelSaver",
    "ROCScore",
    "RegressionScore",
    "ScoreCalculator",
    "ScoreImprovement",
    "TerminationReason",
]
