"""Train a PyTorch model on every core and GPU, with no launcher."""

from paralleltrain import listeners
from paralleltrain.engine.resources import device_count
from paralleltrain.engine.steps import StepResult
from paralleltrain.errors import DataError, ParallelTrainError, WorkerError
from paralleltrain.fitting import FitResult
from paralleltrain.listeners import Listener
from paralleltrain.settings import WorkspaceMode
from paralleltrain.wrapper import ParallelWrapper

__version__ = "0.1.0"

__all__ = [
    "DataError",
    "FitResult",
    "Listener",
    "ParallelTrainError",
    "ParallelWrapper",
    "StepResult",
    "WorkerError",
    "WorkspaceMode",
    "device_count",
    "listeners",
]
