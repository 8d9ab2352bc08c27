"""A step's batches, loaded on a worker and moved to its device."""

import pickle
import time
from collections.abc import Iterator
from typing import Any

import torch

from paralleltrain.input.batches import count_samples, to_device
from paralleltrain.input.indices import Fetcher, index_list_length, index_list_part
from paralleltrain.input.seeds import derive_seed, seed_generators
from paralleltrain.input.splitting import Splitter, bounds_of
from paralleltrain.protocol.messages import Step

_CPU = torch.device("cpu")


class StepInputs:
    """Yields each batch with its number of samples."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.began = time.perf_counter()
        self._loaded: list[tuple[int, Any, int]] = []
        #: Of the batch that was loaded or yielded last, and so is to blame for an exception.
        self.position = step.position
        self.batches = len(step.contents)
        #: Of the workers that share a batch, only one counts it.
        self.counted_batches = 0 if step.part and step.part[0] else self.batches
        self.samples = 0

    @property
    def is_empty(self) -> bool:
        """Under full_batch, small batches leave some workers nothing."""
        return not self._loaded

    def load(
        self, fetcher: Fetcher | None, device: torch.device, splitter: Splitter | None
    ) -> None:
        step = self._step
        _seed(step.seed, device)
        for position, content in enumerate(step.contents, step.position):
            self.position = position
            if step.part is None or splitter is None:
                batch, indices = _fetch(content, fetcher)
                samples = count_samples(batch, indices)
            else:
                batch, samples = _fetch_part(content, fetcher, splitter, step, position)
                if not samples:
                    continue
            self._loaded.append((position, to_device(batch, device), samples))
            self.samples += samples
        if step.part is not None:  # All have loaded the same batch, but must not drop out alike.
            _seed(derive_seed(step.seed, "step", step.part[0]), device)

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        for position, batch, samples in self._loaded:
            self.position = position
            yield batch, samples


def _seed(seed: int, device: torch.device) -> None:
    seed_generators(seed)
    if device != _CPU:
        torch.get_device_module(device).manual_seed(seed)


def _fetch(content: Any, fetcher: Fetcher | None) -> tuple[Any, int | None]:
    """The batch, and how many of a data set's items it was made of, if that is known."""
    if isinstance(content, bytes):
        return pickle.loads(content), None
    if fetcher is None:
        raise RuntimeError("An index list arrived before its data set.")
    return fetcher(content), index_list_length(content)


def _fetch_part(
    content: Any, fetcher: Fetcher | None, splitter: Splitter, step: Step, position: int
) -> tuple[Any, int]:
    assert step.part is not None
    if fetcher and fetcher.stacks_samples and splitter.marks is None and type(content) is not bytes:
        rows = bounds_of(index_list_length(content), *step.part, splitter.least_part)
        if rows.start == rows.stop:
            return None, 0
        seed_generators(derive_seed(step.seed, "loading", step.part[0], position))
        return fetcher(index_list_part(content, rows)), rows.stop - rows.start
    batch, indices = _fetch(content, fetcher)
    samples = splitter.count(batch, indices)
    rows = bounds_of(samples, *step.part, splitter.least_part)
    return splitter.cut(batch, samples, rows), rows.stop - rows.start
