"""A step's batches, loaded on a worker and moved to its device."""

import pickle
import time
from collections.abc import Iterator
from typing import Any

import torch

from paralleltrain.batches import count_samples, to_device
from paralleltrain.engine.messages import Step
from paralleltrain.engine.seeds import seed_generators
from paralleltrain.engine.tickets import Fetcher, ticket_length

_CPU = torch.device("cpu")


class StepInputs:
    """Yields each batch with its number of samples."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.began = time.perf_counter()
        self._loaded: list[tuple[Any, int]] = []
        #: Of the batch that was loaded or yielded last, and so is to blame for an exception.
        self.position = step.position
        self.batches = len(step.contents)
        self.samples = 0

    def load(self, fetcher: Fetcher | None, device: torch.device) -> None:
        step = self._step
        seed_generators(step.seed)
        is_elsewhere = device != _CPU
        if is_elsewhere:
            torch.get_device_module(device).manual_seed(step.seed)
        for position, content in enumerate(step.contents, step.position):
            self.position = position
            if isinstance(content, bytes):
                batch, indices = pickle.loads(content), None
            elif fetcher is None:
                raise RuntimeError("A ticket arrived before its data set.")
            else:
                batch, indices = fetcher(content), ticket_length(content)
            samples = count_samples(batch, indices)
            self._loaded.append((to_device(batch, device) if is_elsewhere else batch, samples))
            self.samples += samples

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        for position, loaded in enumerate(self._loaded, self._step.position):
            self.position = position
            yield loaded
