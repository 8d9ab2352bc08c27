"""The copies of the model that are served: one for each worker, all replaced at once."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from paralleltrain import checks
from paralleltrain.inference.forms import own_copy
from paralleltrain.inference.requests import ClosedError, Request
from paralleltrain.inference.trials import Trials
from paralleltrain.input.batches import to_device
from paralleltrain.serialization.copying import copy_model


def check_module(model: Any) -> nn.Module:
    return checks.model(model, "To serve saved weights, load them into a model and pass that.")


class Replica(NamedTuple):
    model: nn.Module
    device: torch.device
    #: Shared by the replicas of one model, and dropped with them.
    trials: Trials

    def forward(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        # Not inference_mode, whose tensors cannot be changed in place outside it.
        with torch.no_grad(), torch.accelerator.device_index(self.device.index):
            return self.model(*to_device(inputs, self.device), **to_device(named, self.device))

    def answer(self, request: Request) -> Any:
        return own_copy(self.forward(request.inputs, request.named), request.device)


class Replicas:
    def __init__(self, model: nn.Module, devices: Sequence[torch.device]) -> None:
        self.devices = devices
        self._lock = threading.Lock()
        self._current: list[Replica] | None = _replicate(model, devices)

    def get(self, worker: int) -> Replica:
        """A replica is never changed once served, so whoever holds it sees one set of weights."""
        if (current := self._current) is None:
            raise ClosedError
        return current[worker]

    def replace(self, model: nn.Module) -> None:
        self.get(0)  # Refuse before the work of copying.
        replicas = _replicate(model, self.devices)
        with self._lock:
            self.get(0)
            self._current = replicas

    def release(self) -> None:
        with self._lock:
            self._current = None


def _replicate(model: nn.Module, devices: Sequence[torch.device]) -> list[Replica]:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{name} belongs to a lazy layer that has no shape yet. "
                "Call the model on one batch first."
            )
    checks.has_values(model)
    replicas: list[Replica] = []
    trials = Trials()
    with torch.inference_mode(False), torch.no_grad():
        for device in devices:
            # Each has its own modules and buffers, as a forward pass may write to them.
            if neighbour := next((each for each in replicas if each.device == device), None):
                copied = _copy(neighbour.model, list(neighbour.model.parameters()))
            else:
                copied = _copy(replicas[0].model if replicas else model, [])
                copied.to(device)
                # An exported model has its mode built in, and refuses this.
                with contextlib.suppress(NotImplementedError):
                    copied.eval()
            replicas.append(Replica(copied, device, trials))
    return replicas


def _copy(model: nn.Module, shared: list[nn.Parameter]) -> nn.Module:
    try:
        return copy_model(model, shared)
    except TypeError as error:
        raise TypeError(
            f"The model is served from a copy, and cannot be copied: {error}. Keep locks, files "
            "and the like outside it and its hooks' objects, or give their holder a __deepcopy__."
        ) from error
