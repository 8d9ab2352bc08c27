"""Training in the manner of tf.estimator and NPUEstimator, on a ParallelWrapper."""

from paralleltrain.estimator.arguments import ModeKeys
from paralleltrain.estimator.config import RunConfig, SessionConfig
from paralleltrain.estimator.estimator import Estimator, train_and_evaluate
from paralleltrain.estimator.hooks import (
    LoggingTensorHook,
    NanTensorHook,
    SessionRunHook,
    StepCounterHook,
    StopAtStepHook,
)
from paralleltrain.estimator.profiling import ProfilingConfig
from paralleltrain.estimator.spec import EstimatorSpec, EvalSpec, TrainSpec
from paralleltrain.estimator.warm_start import WarmStartSettings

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
