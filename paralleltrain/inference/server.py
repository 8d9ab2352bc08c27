"""`ParallelInference`."""

from __future__ import annotations

import os
import weakref
from typing import Any

from torch import nn

from paralleltrain.errors import ParallelTrainError
from paralleltrain.inference.builder import Builder
from paralleltrain.inference.inplace import InPlace
from paralleltrain.inference.replicas import Replicas, check_module
from paralleltrain.inference.requests import Request
from paralleltrain.inference.workers import Workers


class ParallelInference:
    """Serves a copy of a model to any number of threads. `ParallelInference.Builder` makes one."""

    Builder = Builder

    _replicas: Replicas
    _runner: InPlace | Workers
    _pid: int

    def __init__(self, *arguments: Any, **named: Any) -> None:
        raise TypeError("Make one with ParallelInference.Builder(model).build().")

    @classmethod
    def _create(cls, replicas: Replicas, runner: InPlace | Workers) -> ParallelInference:
        made = object.__new__(cls)
        made._replicas, made._runner, made._pid = replicas, runner, os.getpid()
        # The threads hold no reference to `made`, so they end when it is dropped, or at exit.
        weakref.finalize(made, runner.abandon)
        return made

    def output(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        """What `model(*inputs, **named_inputs)` returns in evaluation mode, without gradients.

        Inputs have their samples on the first dimension, and NumPy arrays become tensors. The
        result is the caller's own, on the device of the first input.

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
        self._replicas.replace(check_module(model))

    def close(self) -> None:
        """Answer the requests in the queue, refuse all others, and end the threads. Repeatable."""
        if os.getpid() == self._pid:
            self._runner.close()

    def __enter__(self) -> ParallelInference:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
