"""Taking a pass's batches for steps that run in the driver."""

import math
from collections.abc import Callable
from typing import Any

import torch

from paralleltrain.driver.synchronous.loading import Order, ParallelLoading
from paralleltrain.input.cursor import Batch, Cursor
from paralleltrain.input.indices import has_fixed_order, packed
from paralleltrain.protocol.messages import Step
from paralleltrain.worker.inputs import StepInputs

# Read at once from a sampler whose order is fixed.
_INDEX_LISTS = 256


def is_itemwise(cursor: Cursor) -> bool:
    """Whether its index lists are loaded sample by sample."""
    return cursor.index_lists and not cursor.fetcher.is_one_gather


class Reader:
    """It has a `loading` if the cursor `is_itemwise`, and tells that the `expected` batches."""

    def __init__(
        self, cursor: Cursor, copies: bool, loading: ParallelLoading | None, expected: float
    ) -> None:
        self.cursor, self.loading = cursor, loading
        if loading is not None:
            loading.expected = expected
        cursor.background, cursor.copies_batches = False, copies
        self._fetcher = cursor.fetcher if cursor.index_lists else None
        self._ahead = _INDEX_LISTS if self._fetcher and has_fixed_order(cursor.data) else 0
        self._packs = self._fetcher is not None and self._fetcher.is_one_gather

    def take(self, count: int, max_samples: float) -> list[Batch]:
        """Empty only at the end of the pass."""
        cursor = self.cursor
        if self._ahead and (taken := cursor.take(count, max_samples)):
            return taken
        wanted = 0
        while True:  # One by one, as `max_samples` may be reached before `count`.
            wanted += 1
            cursor.read_ahead(max(wanted, self._ahead), lambda: None)
            if (taken := cursor.take(count, max_samples)) or cursor.finished:
                return taken

    def first_batch(self) -> Any:
        taken = self.take(1, math.inf)
        self.cursor.give_back(taken)
        return self.cursor.loaded(taken[0]) if taken else None

    def inputs(self, position: int, batches: list[Batch]) -> StepInputs:
        contents: list[Any] = [each.unpickled() for each in batches]
        contents = list(map(packed, contents)) if self._packs else contents
        return StepInputs(
            Step(position, self.cursor.seed_at(position), contents, None, False, None)
        )

    def load(
        self, inputs: StepInputs, device: torch.device, should_stop: Callable[[], bool]
    ) -> None:
        if (loading := self.loading) is None:
            return inputs.load(self._fetcher, device, None)
        first, contents = inputs.position, inputs.contents

        def fetch(position: int, indices: list[Any]) -> Any:
            order = Order(self.cursor.seed_at(position), indices)
            rest = contents[position - first :]
            return loading.load(order, lambda: self._orders(position, rest), should_stop)

        return inputs.load_by(fetch, device)

    def _orders(self, position: int, taken: list[Any]) -> list[Order]:
        waiting = [each.content for each in self.cursor.buffered()] if self._ahead else []
        contents = enumerate([*taken, *waiting], position)
        return [Order(self.cursor.seed_at(at), each) for at, each in contents if type(each) is list]
