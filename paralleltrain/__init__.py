"""Train a PyTorch model on every core and GPU, with no launcher."""

from paralleltrain import listeners, sync
from paralleltrain.engine.resources import device_count
from paralleltrain.engine.steps import StepResult
from paralleltrain.errors import DataError, ParallelTrainError, WorkerError
from paralleltrain.fitting import FitResult
from paralleltrain.listeners import Listener
from paralleltrain.settings import TrainingMode, WorkspaceMode
from paralleltrain.sync import EncodedGradientsAccumulator, SymmetricTrainerContext, TrainerContext
from paralleltrain.wrapper import ParallelWrapper

__version__ = "0.1.0"

__all__ = [
    "DataError",
    "EncodedGradientsAccumulator",
    "FitResult",
    "Listener",
    "ParallelTrainError",
    "ParallelWrapper",
    "StepResult",
    "SymmetricTrainerContext",
    "TrainerContext",
    "TrainingMode",
    "WorkerError",
    "WorkspaceMode",
    "device_count",
    "listeners",
    "sync",
]
