"""`ParallelInference` and its Builder."""

from __future__ import annotations

import enum
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from paralleltrain import checks
from paralleltrain.config.settings import CHECKS, Settings
from paralleltrain.errors import ParallelTrainError
from paralleltrain.inference.replicas import InPlace
from paralleltrain.inference.requests import Request
from paralleltrain.inference.workers import Workers
from paralleltrain.system.resources import visible_gpus


class InferenceMode(enum.Enum):
    """How requests reach the model."""

    #: Worker threads take them from a queue, one for each forward pass.
    SEQUENTIAL = "sequential"
    #: Worker threads join those that arrived while they were busy into one forward pass.
    BATCHED = "batched"
    #: Each runs in its caller's thread, on a replica that is free.
    INPLACE = "inplace"


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "inference_mode": partial(checks.member, InferenceMode),
    "batch_limit": partial(checks.whole_number, minimum=1),
    "queue_limit": partial(checks.whole_number, minimum=1),
    **{name: CHECKS[name] for name in ("workers", "devices", "timeout")},
}
_NOT_A_MODEL = "To serve saved weights, load them into a model and pass that."
_UNUSED = {
    (InferenceMode.SEQUENTIAL, "batch_limit"): "runs one request at a time",
    (InferenceMode.INPLACE, "batch_limit"): "runs each request alone, in its caller's thread",
    (InferenceMode.INPLACE, "queue_limit"): "has no queue",
}


class Builder:
    """Collects the settings of a ParallelInference. Each method returns the Builder.

    A wrong setting raises ValueError or TypeError, in `build` at the latest.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = checks.model(model, _NOT_A_MODEL)
        self._settings: dict[str, Any] = {}

    def inference_mode(self, mode: InferenceMode | str) -> Builder:
        """How requests reach the model. Default: InferenceMode.BATCHED."""
        return self._set("inference_mode", mode)

    def workers(self, count: int) -> Builder:
        """The forward passes that may run at once. Default: one per GPU, else 1."""
        return self._set("workers", count)

    def devices(self, devices: Iterable[str | int | torch.device]) -> Builder:
        """Worker i runs on `devices[i % len(devices)]`."""
        return self._set("devices", devices)

    def batch_limit(self, requests: int) -> Builder:
        """The most requests in one forward pass, however many samples each has. Default: 32."""
        return self._set("batch_limit", requests)

    def queue_limit(self, requests: int) -> Builder:
        """The most requests in the queue. Further callers wait for a place. Default: 64."""
        return self._set("queue_limit", requests)

    def timeout(self, seconds: float) -> Builder:
        """The longest that `output` or `close` waits. Default: 600."""
        return self._set("timeout", seconds)

    def build(self) -> ParallelInference:
        """Check the settings, copy the model as it is now, and start the workers."""
        given = self._settings
        mode = given.get("inference_mode", InferenceMode.BATCHED)
        for name in given:
            if reason := _UNUSED.get((mode, name)):
                raise ValueError(
                    f"{name} is set, but InferenceMode.{mode.name} {reason}. Leave {name} unset, "
                    "or use InferenceMode.BATCHED."
                )
        timeout = min(given.get("timeout", Settings.timeout), threading.TIMEOUT_MAX)
        server = object.__new__(ParallelInference)
        server._pid = os.getpid()
        if mode is InferenceMode.INPLACE:
            server._runner = InPlace(self._model, self._devices(), timeout)
            return server
        batch_limit = given.get("batch_limit", 32) if mode is InferenceMode.BATCHED else 1
        queue_limit = given.get("queue_limit", 64)
        server._runner = Workers(self._model, self._devices(), timeout, batch_limit, queue_limit)
        # The threads hold no reference to `server`, so they end when it is dropped, or at exit.
        weakref.finalize(server, server._runner.abandon)
        return server

    def _devices(self) -> list[torch.device]:
        workers, devices = self._settings.get("workers"), self._settings.get("devices")
        if not (workers or devices or visible_gpus()):
            # torch spreads one pass over the cores, and more workers would only split batches.
            workers = 1
        placement = Settings(workers=workers, devices=devices).placement()
        return [torch.device(each) for each in placement.devices]

    def _set(self, name: str, value: Any) -> Builder:
        self._settings[name] = _CHECKS[name](name, value)
        return self


class ParallelInference:
    """Serves a copy of a model to any number of threads. `ParallelInference.Builder` makes one."""

    Builder = Builder

    _runner: InPlace | Workers
    _pid: int

    def __init__(self, *arguments: Any, **named: Any) -> None:
        raise TypeError("Make one with ParallelInference.Builder(model).build().")

    def output(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        """What `model(*inputs, **named_inputs)` returns in evaluation mode, without gradients.

        Inputs have their samples on the first dimension, and NumPy arrays become tensors. The
        result is your own, on the device of the first input.

        Raises:
            ParallelTrainError: If this is closed, or after `timeout`; then it is a TimeoutError
                too. What the model raises for this request is raised here as it is.
        """
        if os.getpid() != self._pid:
            raise ParallelTrainError(
                "This ParallelInference was built before a fork, which threads do not survive. "
                "Build one in each process."
            )
        return self._runner.answer(Request(inputs, named_inputs))

    def update_model(self, model: nn.Module) -> None:
        """Serve a copy of `model` as it is now. If it cannot be copied, the old one stays.

        Each request sees wholly the old model or wholly the new, and those that start after this
        returns see the new.
        """
        self._runner.replace(checks.model(model, _NOT_A_MODEL))

    def close(self) -> None:
        """Answer the requests in the queue, refuse all others, and end the threads. Repeatable."""
        if os.getpid() == self._pid:
            self._runner.close()

    def __enter__(self) -> ParallelInference:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
