"""Training in the manner of tf.estimator and NPUEstimator, on a ParallelWrapper."""

from paralleltrain.estimator.config import RunConfig
from paralleltrain.estimator.estimator import Estimator
from paralleltrain.estimator.hooks import (
    LoggingTensorHook,
    NanTensorHook,
    SessionRunHook,
    StepCounterHook,
    StopAtStepHook,
)
from paralleltrain.estimator.modes import ModeKeys
from paralleltrain.estimator.placement import SessionConfig
from paralleltrain.estimator.profiling import ProfilingConfig
from paralleltrain.estimator.restoring import WarmStartSettings
from paralleltrain.estimator.spec import EstimatorSpec
from paralleltrain.estimator.training import EvalSpec, TrainSpec, train_and_evaluate

__all__ = [
    "Estimator",
    "EstimatorSpec",
    "EvalSpec",
    "LoggingTensorHook",
    "ModeKeys",
    "NanTensorHook",
    "ProfilingConfig",
    "RunConfig",
    "SessionConfig",
    "SessionRunHook",
    "StepCounterHook",
    "StopAtStepHook",
    "TrainSpec",
    "WarmStartSettings",
    "train_and_evaluate",
]
