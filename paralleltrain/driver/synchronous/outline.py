"""Telling quickly whether a job still has the layers and parameters that it had."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from paralleltrain.compat.modules import own_buffers, own_children, own_parameters
from paralleltrain.job.job import Job


class JobOutline:
    def __init__(self, job: Job, optimizers: Sequence[Optimizer]) -> None:
        self.roots = nn.ModuleList(job.modules())
        self.modules = list(self.roots.modules())
        self.parameters = list(self.roots.parameters())
        self._optimizers, self._holds_buffers = optimizers, job.scaler is not None
        self._objects, self._values = self._read()

    def holds(self) -> bool:
        objects, values = self._read()
        is_same = len(objects) == len(self._objects) and values == self._values
        return is_same and all(map(operator.is_, objects, self._objects))

    def _read(self) -> tuple[list[Any], list[Any]]:
        """What must be identical, and what must be equal."""
        objects: list[Any] = []
        values: list[Any] = [(p.requires_grad, p.dtype, p.device) for p in self.parameters]
        for module in self.modules:
            objects += own_children(module).values()
            objects += own_parameters(module).values()
            if buffers := own_buffers(module):  # A layer may replace them in every step.
                values.append(list(buffers))
                objects += buffers.values() if self._holds_buffers else ()
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                objects += group["params"]
        return objects, values
