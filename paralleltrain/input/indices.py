"""Map-style DataLoaders: the driver runs the sampler, and workers load the indices it gives."""

import array
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from paralleltrain.compat.dataloader import count_as_started, has_started_workers, iterates_as_usual
from paralleltrain.input.batches import to_device


class Fetcher:
    """Turns a list of indices into the batch that the DataLoader would have made of it."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], processes: int = 0) -> None:
        #: How many the DataLoader would have loaded with. A worker on a device starts as many.
        self.processes = processes
        self._dataset = dataset
        self._collate = collate
        #: Whether some of an index list's indices give those rows of its batch.
        self.stacks_samples = collate is default_collate
        self._subsets: list[Any] = []
        while type(dataset) is Subset:
            self._subsets.append(dataset.indices)
            dataset = dataset.dataset
        self.is_one_gather = (
            type(dataset) is TensorDataset
            and collate is default_collate
            and all(type(t) is torch.Tensor and t.layout is torch.strided for t in dataset.tensors)
        )
        #: Whether none of the user's code runs when it loads.
        self.is_plain = self.stacks_samples and type(dataset) in (TensorDataset, list, tuple)
        #: False if its samples may exist only where the workers are.
        self.may_be_probed = not getattr(dataset, "_is_made_by_workers", False)
        #: Whether a batch may have more or fewer samples than indices.
        self.may_resize = not self.stacks_samples or hasattr(dataset, "__getitems__")
        self._tensors = dataset.tensors if self.is_one_gather else ()
        self._is_direct = (
            self.is_one_gather
            and not self._subsets
            and all(each.is_cpu and each.is_contiguous() for each in self._tensors)
        )

    def __call__(self, index_list: list[Any] | bytearray) -> Any:
        if self._is_direct and type(index_list) is bytearray:
            rows = torch.frombuffer(index_list, dtype=torch.int64)
            return [each.index_select(0, rows) for each in self._tensors]
        indices = (
            index_list
            if isinstance(index_list, list)
            else memoryview(index_list).cast("q").tolist()
        )
        if self.is_one_gather and (found := self._rows(indices)) is not None:
            return [
                t.index_select(0, to_device(found, t.device)).contiguous() for t in self._tensors
            ]
        if get_many := getattr(self._dataset, "__getitems__", None):
            return self._collate(get_many(indices))
        return self._collate([self._dataset[index] for index in indices])

    def _rows(self, indices: list[Any]) -> torch.Tensor | None:
        for subset in self._subsets:
            indices = [subset[index] for index in indices]
        rows = np.array(indices)
        is_plain = rows.dtype == np.int64 and rows.ndim == 1 and rows.min() >= 0
        return torch.from_numpy(rows) if is_plain else None


def packed(indices: list[Any]) -> list[Any] | bytearray:
    """Row numbers as 64-bit integers, which are quicker to send and to gather by."""
    try:
        return bytearray(array.array("Q", indices)) or indices
    except (OverflowError, TypeError):
        return indices


def index_list_length(index_list: list[Any] | bytearray) -> int:
    return len(index_list) // 8 if type(index_list) is bytearray else len(index_list)


def index_list_part(index_list: list[Any] | bytearray, rows: slice) -> list[Any] | bytearray:
    return (
        index_list[8 * rows.start : 8 * rows.stop]
        if type(index_list) is bytearray
        else index_list[rows]
    )


def is_map_style(data: Any) -> bool:
    """Whether it is a DataLoader that makes its batches of a sampler's indices."""
    return (
        isinstance(data, DataLoader)
        and iterates_as_usual(data)
        and not isinstance(data.dataset, IterableDataset)
        and data.batch_sampler is not None
    )


def fetcher_for(data: Any) -> Fetcher | None:
    """None if only iterating over `data` gives its batches."""
    if not is_map_style(data):
        return None
    fetcher = Fetcher(data.dataset, data.collate_fn)
    # A loader with processes of its own keeps them, unless there is nothing for them to do.
    if data.num_workers and (data.worker_init_fn is not None or not fetcher.is_one_gather):
        return None
    return fetcher


def has_fixed_order(loader: Any) -> bool:
    """Whether nothing that happens during a pass can change the indices that are still to come."""
    batches = loader.batch_sampler
    fixed = (RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler)
    return type(batches) is BatchSampler and type(batches.sampler) in fixed


def sampler_batches(loader: Any, fetcher: Fetcher) -> Iterator[Any]:
    """The loader's batches as indices, in the order that iterating over it would give."""
    indices = iter(loader.batch_sampler)
    if fetcher.processes and loader.persistent_workers:
        if has_started_workers(loader):
            return indices
        count_as_started(loader)
    # DataLoader draws a seed for its processes here, which moves a generator that shuffles.
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    return indices
