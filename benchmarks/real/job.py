"""What a job's module gives to every contender."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The peers' fastest settings for a job, as tried on two cores."""

    #: The DataLoader's processes, and the cores that one process's threads leave to them.
    num_workers: int
    spare_cores: int
    channels_last: bool = False


@dataclass(kw_only=True)
class Job:
    model: nn.Module
    train: DataLoader
    validation: DataLoader
    optimizer: torch.optim.Optimizer
    scheduler: Any
    #: When the scheduler steps: after each "step" or each "epoch".
    interval: str
    #: None: batches are dicts, and the model has its own loss.
    loss: Callable[[Any, Any], torch.Tensor] | None
    epochs: int
    #: The score: "accuracy" or "loss".
    metric: str
    max_norm: float | None = None


def amount(samples: int, epochs: int, scale: float, available: int, batch: int) -> tuple[int, int]:
    """The samples and epochs of `scale` times as much training: more data first, then epochs."""
    batches, most = samples * epochs * scale / batch, available // batch
    if not most:
        raise SystemExit(f"The data give {available} samples, and one batch takes {batch}.")
    epochs = max(epochs, math.ceil(batches / most))
    return max(round(batches / epochs), 1) * batch, epochs
