"""A step's batches, loaded on a worker and moved to its device."""

import functools
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from paralleltrain.input.batches import Collated, Loaded, count_samples, to_device
from paralleltrain.input.forked_loading import ForkedLoading, Order
from paralleltrain.input.indices import Fetcher, index_list_length, index_list_part
from paralleltrain.input.seeds import derive_seed, seed_generators
from paralleltrain.input.splitting import Splitter, bounds_of
from paralleltrain.input.transforming import joined, transformed
from paralleltrain.protocol.messages import OWN_PART, Step
from paralleltrain.system.streams import has_streams

_CPU = torch.device("cpu")
_INDEX_LISTS = (list, bytearray)


class Part(NamedTuple):
    """What a worker has of a batch."""

    batch: Any
    samples: int
    whole_samples: int
    #: The batch as it was loaded, if it has since been copied to a device.
    on_host: Any = None

    @classmethod
    def on(cls, device: torch.device, batch: Any, samples: int, whole_samples: int) -> "Part":
        moved = to_device(batch, device)
        return cls(moved, samples, whole_samples, None if moved is batch else batch)


class StepInputs:
    """Yields each batch with its number of samples.

    Args:
        forks: They load its index lists, if the worker has any.
    """

    def __init__(self, step: Step, forks: ForkedLoading | None = None) -> None:
        self._step, self._forks = step, forks
        self.began = time.perf_counter()
        self._loaded: dict[int, Part] = {}
        #: Of the batch that was loaded or yielded last, and so is to blame for an exception.
        self.position = step.position
        self.seed = step.seed
        self.batches = len(step.contents)
        #: Of the workers that share a batch, only one counts it.
        self.counted_batches = 0 if step.part and step.part[0] else self.batches

    @property
    def contents(self) -> list[Any]:
        return self._step.contents

    @property
    def parts(self) -> list[Part]:
        return list(self._loaded.values())

    @property
    def samples(self) -> int:
        return sum([each.samples for each in self._loaded.values()])

    @property
    def is_empty(self) -> bool:
        """Under full_batch, small batches leave some workers nothing."""
        return not self._loaded

    def load(
        self, fetcher: Fetcher | None, device: torch.device, splitter: Splitter | None
    ) -> None:
        step = self._step
        self._load(fetcher, device, splitter if step.part else None, fills_in=False)
        if step.part is not None:  # All have loaded the same batch, but must not drop out alike.
            _seed(derive_seed(step.seed, "step", step.part[0]), device)

    def load_by(self, fetch: Callable[[int, list[Any]], Any], device: torch.device) -> None:
        """`fetch(position, indices)` seeds itself, so the step's draws do not depend on it."""
        for position, content in enumerate(self.contents, self._step.position):
            self.position = position
            batch, indices = _fetch(content, functools.partial(fetch, position))
            samples = count_samples(batch, indices)
            self._loaded[position] = Part.on(device, batch, samples, samples)
        _seed(self.seed, device)

    def load_parts(
        self, fetcher: Fetcher | None, device: torch.device, splitter: Splitter, least: int
    ) -> None:
        """For the synchronous mode: a worker with no rows gets the first part, as 0 samples."""
        step = self._step
        assert step.part is not None
        if step.part[1] == 1:
            return self._load(fetcher, device, None, fills_in=False)
        self._load(fetcher, device, replace(splitter, least_part=least), fills_in=True)
        # Python's and NumPy's numbers decide about whole batches, so all must draw the same.
        seed_generators(step.seed ^ 1)
        return _seed_torch(derive_seed(step.seed, "step", step.part[0]), device)

    def load_whole(
        self,
        fetcher: Fetcher | None,
        device: torch.device,
        splitter: Splitter,
        gather: Callable[[Any], list[Any]],
    ) -> None:
        """On every worker. Where loading takes work, each loads a part and `gather`s the rest."""
        assert self._step.part is not None
        is_itemwise = fetcher is not None and not fetcher.is_one_gather and self._step.part[1] > 1
        if not (is_itemwise and all(_loads_by_rows(c, fetcher, splitter) for c in self.contents)):
            return self._load(fetcher, device, None, fills_in=False)
        self._load(fetcher, _CPU, replace(splitter, least_part=1), fills_in=True)
        for position, (part, samples, whole, _) in self._loaded.items():
            self._loaded[position] = Part.on(
                device, joined(part, samples > 0, gather), whole, whole
            )
        return None

    def transform(self, function: Callable[[Any], Any], device: torch.device) -> None:
        """Of whole batches. Its draws depend on neither the loading nor the number of workers."""
        for position, (batch, samples, _, _) in self._loaded.items():
            self.position = position
            _seed(derive_seed(self.seed, "transform", position), device)
            batch = to_device(transformed(function, batch, samples), device)
            self._loaded[position] = Part(batch, samples, samples)
        _seed(self.seed, device)

    def keep_whole(self) -> None:
        """From now on, parts are cut from the batches that have been loaded."""
        contents: list[Any] = [Loaded(each.batch, each.samples) for each in self.parts]
        self._step, self._loaded = self._step._replace(contents=contents), {}

    def first_rows(
        self, fetcher: Fetcher | None, splitter: Splitter, rows: int, number: int
    ) -> Any:
        """Of the batch of that number, and the same on every worker."""
        seed_generators(self.seed)
        content: Any = self._step.contents[number]
        if fetcher and _loads_by_rows(content, fetcher, splitter):
            return fetcher(index_list_part(content, slice(0, rows)))
        batch, indices = _fetch(content, fetcher)
        return splitter.cut(batch, splitter.count(batch, indices), slice(rows))

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        for position, (batch, samples, _, _) in self._loaded.items():
            self.position = position
            yield batch, samples

    def _load(
        self,
        fetcher: Fetcher | None,
        device: torch.device,
        splitter: Splitter | None,
        fills_in: bool,
    ) -> None:
        _seed(self.seed, device)
        for position, content in enumerate(self._step.contents, self._step.position):
            self.position = position
            if splitter is None and self._forks and isinstance(content, _INDEX_LISTS):
                batch = self._forks.load((_loading_seed(self.seed, 0, position), content))
                samples = whole = count_samples(batch, index_list_length(content))
                seed_generators(self.seed)  # As if a fork had loaded it, whoever has.
            elif splitter is None:
                batch, indices = _fetch(content, fetcher)
                samples = whole = count_samples(batch, indices)
            else:
                batch, samples, whole, _ = self._fetch_part(content, fetcher, splitter, fills_in)
                if not samples and not fills_in:
                    continue
            self._loaded[self.position] = Part.on(device, batch, samples, whole)

    def _fetch_part(
        self, content: Any, fetcher: Fetcher | None, splitter: Splitter, fills_in: bool
    ) -> Part:
        assert self._step.part is not None
        number, parts = self._step.part
        by_rows = _loads_by_rows(content, fetcher, splitter)
        batch, indices = (None, index_list_length(content)) if by_rows else _fetch(content, fetcher)
        whole = indices or 0 if by_rows else splitter.count(batch, indices)
        rows = bounds_of(whole, number, parts, splitter.least_part)
        if not (samples := rows.stop - rows.start) and fills_in:
            number, rows = 0, bounds_of(whole, 0, parts, splitter.least_part)
        if not by_rows:
            batch = splitter.cut(batch, whole, rows)
        elif fetcher and rows.stop > rows.start:
            own = index_list_part(content, rows)
            if self._forks:
                batch = self._forks.load((_loading_seed(self.seed, number, self.position), own))
            else:
                if not fetcher.is_one_gather:
                    seed_generators(_loading_seed(self.seed, number, self.position))
                batch = fetcher(own)
        return Part(batch, samples, whole)


class WorkerForks:
    """For the training data and for a task's: the forks that take the place of its processes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._by_use: dict[str, ForkedLoading] = {}

    def serve(self, use: str, fetcher: Fetcher | None) -> None:
        self.end(use)
        self._by_use.pop(use, None)
        if fetcher is not None and fetcher.processes and self._device != _CPU:
            self._by_use[use] = ForkedLoading(fetcher, fetcher.processes, has_streams(self._device))

    def end(self, use: str) -> None:
        """They have this process as it was when they began. The next step makes new ones."""
        if use in self._by_use:
            self._by_use[use].close()

    def inputs(
        self, use: str, step: Step, part: tuple[int, int], following: Callable[[int], list[Step]]
    ) -> StepInputs:
        """Those of the worker with this rank and group size. The next steps' begin to load."""
        step = _for_part(step, part)
        if (forks := self._by_use.get(use)) is not None:
            steps = [step, *(_for_part(each, part) for each in following(forks.count))]
            forks.expect(order for each in steps for order in _orders_in(each))
        return StepInputs(step, forks)


def _for_part(step: Step, part: tuple[int, int]) -> Step:
    return Step(*step[:-1], part) if step.part == OWN_PART else step


def _orders_in(step: Step) -> Iterator[Order]:
    """What `StepInputs` will have forks load, unless a batch is too small for every worker."""
    number, parts = step.part or (0, 1)
    for position, content in enumerate(step.contents, step.position):
        if isinstance(content, _INDEX_LISTS):
            rows = bounds_of(index_list_length(content), number, parts)
            if rows.stop > rows.start:
                yield _loading_seed(step.seed, number, position), index_list_part(content, rows)


def _loading_seed(seed: int, part: int, position: int) -> int:
    return derive_seed(seed, "loading", part, position)


def _seed(seed: int, device: torch.device) -> None:
    seed_generators(seed)
    if device != _CPU:
        torch.get_device_module(device).manual_seed(seed)


def _seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device != _CPU:
        torch.get_device_module(device).manual_seed(seed)


def _fetch(content: Any, fetcher: Callable[[Any], Any] | None) -> tuple[Any, int | None]:
    """The batch, and how many of a data set's items it was made of, if that is known."""
    if isinstance(content, bytes):
        return pickle.loads(content), None
    if isinstance(content, Loaded):
        return content.batch, content.indices
    if isinstance(content, Collated):
        return pickle.loads(content.pickled), content.indices
    if fetcher is None:
        raise RuntimeError("An index list arrived before its data set.")
    return fetcher(content), index_list_length(content)


def _loads_by_rows(content: Any, fetcher: Fetcher | None, splitter: Splitter) -> bool:
    is_stacked = fetcher is not None and fetcher.stacks_samples
    return is_stacked and splitter.marks is None and type(content) in _INDEX_LISTS
