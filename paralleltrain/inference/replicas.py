"""The copies of the model that are served: one for each worker, all replaced at once."""

import contextlib
import threading
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import nn

from paralleltrain import checks
from paralleltrain.compat.compiled import allow_compiling_on_threads
from paralleltrain.inference.batching import Batcher
from paralleltrain.inference.forms import own_copy
from paralleltrain.inference.requests import ClosedError, Request, timed_out
from paralleltrain.input.batches import to_device
from paralleltrain.serialization.copying import copy_model


class Replica(NamedTuple):
    model: nn.Module
    device: torch.device
    #: Shared by the replicas of one model, and dropped with them.
    batcher: Batcher

    def forward(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        # Not inference_mode, whose tensors cannot be changed in place outside it.
        with torch.no_grad(), torch.accelerator.device_index(self.device.index):
            return self.model(*to_device(inputs, self.device), **to_device(named, self.device))

    def answer(self, requests: Sequence[Request]) -> None:
        with contextlib.ExitStack() as stack:
            for each in requests[0].autocasts:
                stack.enter_context(torch.autocast(*each))
            self.batcher.answer(self.forward, requests)


class Replicas:
    """A subclass adds `answer(request)`, the way in which requests reach them."""

    def __init__(self, model: nn.Module, devices: Sequence[torch.device], timeout: float) -> None:
        self._devices, self._timeout = devices, timeout
        self._lock = threading.Lock()
        self._current: list[Replica] | None = _replicate(model, devices)

    def replace(self, model: nn.Module) -> None:
        self._get(0)  # Refuse before the work of copying.
        replicas = _replicate(model, self._devices)
        with self._lock:
            self._get(0)
            self._current = replicas

    def close(self) -> None:
        """Passes that have begun go on to their end."""
        with self._lock:
            self._current = None

    def _get(self, worker: int) -> Replica:
        """A replica is never changed once served, so whoever holds it sees one set of weights."""
        if (current := self._current) is None:
            raise ClosedError
        return current[worker]


class InPlace(Replicas):
    """Each caller borrows a replica, and runs it in its own thread."""

    def __init__(self, model: nn.Module, devices: Sequence[torch.device], timeout: float) -> None:
        super().__init__(model, devices, timeout)
        self._free: SimpleQueue[int] = SimpleQueue()
        for worker in range(len(devices)):
            self._free.put(worker)

    def answer(self, request: Request) -> Any:
        self._get(0)  # Once closed, refuse without a wait.
        borrowed: list[int] = []
        try:
            try:
                # One call, so that Ctrl-C cannot fall between taking a replica and noting it.
                borrowed.extend(map(self._free.get, [True], [self._timeout]))
            except Empty:
                raise timed_out(self._timeout, "every replica is in use") from None
            output = self._get(borrowed[0]).forward(request.inputs, request.named)
            return own_copy(output, request.device)
        finally:
            if borrowed:
                self._free.put(borrowed[0])


def _replicate(model: nn.Module, devices: Sequence[torch.device]) -> list[Replica]:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{name} belongs to a lazy layer that has no shape yet. "
                "Call the model on one batch first."
            )
    checks.has_values(model)
    allow_compiling_on_threads()
    replicas: list[Replica] = []
    batcher = Batcher()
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
            replicas.append(Replica(copied, device, batcher))
    return replicas


def _copy(model: nn.Module, shared: list[nn.Parameter]) -> nn.Module:
    try:
        return copy_model(model, shared)
    except TypeError as error:
        raise TypeError(
            f"The model is served from a copy, and cannot be copied: {error}. Keep locks, files "
            "and the like outside it and its hooks' objects, or give their holder a __deepcopy__."
        ) from error
