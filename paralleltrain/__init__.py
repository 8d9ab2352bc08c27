"""Train a PyTorch model on every core and GPU, with no launcher."""

import sys as _sys

if _sys.platform == "win32":
    raise ImportError("paralleltrain needs Linux or macOS. On Windows, run it under WSL.")

from paralleltrain import (
    data,
    earlystopping,
    embeddings,
    estimator,
    integrations,
    listeners,
    optim,
    profiler,
    session,
    sync,
)
from paralleltrain.checkpoint.models import load_weights, save_weights
from paralleltrain.config.settings import TrainingMode, WorkspaceMode
from paralleltrain.diagnostics.summary import summary
from paralleltrain.errors import (
    CheckpointError,
    DataError,
    DivergedError,
    NotEnoughMemoryError,
    NotPicklableError,
    ParallelTrainError,
    ServerError,
    SideEffectError,
    WorkerError,
)
from paralleltrain.inference import InferenceMode, ParallelInference
from paralleltrain.job.steps import StepResult
from paralleltrain.listeners import Listener
from paralleltrain.results import FitResult
from paralleltrain.sync import EncodedGradientsAccumulator, SymmetricTrainerContext, TrainerContext
from paralleltrain.system.resources import device_count
from paralleltrain.transfer import TransferLearningHelper
from paralleltrain.tuning import tune
from paralleltrain.version import __version__ as __version__
from paralleltrain.wrapper import ParallelWrapper

__all__ = [
    "CheckpointError",
    "DataError",
    "DivergedError",
    "EncodedGradientsAccumulator",
    "FitResult",
    "InferenceMode",
    "Listener",
    "NotEnoughMemoryError",
    "NotPicklableError",
    "ParallelInference",
    "ParallelTrainError",
    "ParallelWrapper",
    "ServerError",
    "SideEffectError",
    "StepResult",
    "SymmetricTrainerContext",
    "TrainerContext",
    "TrainingMode",
    "TransferLearningHelper",
    "WorkerError",
    "WorkspaceMode",
    "data",
    "device_count",
    "earlystopping",
    "embeddings",
    "estimator",
    "integrations",
    "listeners",
    "load_weights",
    "optim",
    "profiler",
    "save_weights",
    "session",
    "summary",
    "sync",
    "tune",
]
