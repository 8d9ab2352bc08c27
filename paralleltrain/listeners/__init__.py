"""Listeners: code that follows a fit from your process."""

from paralleltrain.listeners.base import Event, Listener
from paralleltrain.listeners.checkpoints import CheckpointListener
from paralleltrain.listeners.evaluative import EvaluativeListener
from paralleltrain.listeners.logs import (
    PerformanceListener,
    ProgressPrinter,
    ScoreIterationListener,
)
from paralleltrain.listeners.rows import CSVListener, JSONLinesListener
from paralleltrain.listeners.tensorboard import TensorBoardListener
from paralleltrain.listeners.trackers.mlflow import MLflowListener
from paralleltrain.listeners.trackers.wandb import WandbListener

__all__ = [
    "CSVListener",
    "CheckpointListener",
    "EvaluativeListener",
    "Event",
    "JSONLinesListener",
    "Listener",
    "MLflowListener",
    "PerformanceListener",
    "ProgressPrinter",
    "ScoreIterationListener",
    "TensorBoardListener",
    "WandbListener",
]
