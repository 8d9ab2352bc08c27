"""Training in the manner of CNTK's `training_session`, on a ParallelWrapper."""

from paralleltrain.listeners import ProgressPrinter
from paralleltrain.session.learners import Learner, Trainer, momentum_sgd
from paralleltrain.session.reporting import (
    TensorBoardProgressWriter,
    log_number_of_parameters,
    start_profiler,
    stop_profiler,
)
from paralleltrain.session.running import CheckpointConfig, SessionResult, training_session
from paralleltrain.session.schedules import (
    DataUnit,
    learning_parameter_schedule,
    minibatch_size_schedule,
    momentum_as_time_constant_schedule,
    momentum_schedule,
)
from paralleltrain.session.scoring import CrossValidationConfig, TestConfig
from paralleltrain.session.sources import MinibatchSource

__all__ = [
    "CheckpointConfig",
    "CrossValidationConfig",
    "DataUnit",
    "Learner",
    "MinibatchSource",
    "ProgressPrinter",
    "SessionResult",
    "TensorBoardProgressWriter",
    "TestConfig",
    "Trainer",
    "learning_parameter_schedule",
    "log_number_of_parameters",
    "minibatch_size_schedule",
    "momentum_as_time_constant_schedule",
    "momentum_schedule",
    "momentum_sgd",
    "start_profiler",
    "stop_profiler",
    "training_session",
]
