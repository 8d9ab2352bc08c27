"""A worker's cache of rows, on its own device.

It holds each row's optimizer state too, and takes the same step as the store. So a cached row is
never stale, and never the only copy: evicting it, or losing the worker, costs nothing.
"""

from collections.abc import Mapping

import numpy as np
import torch

from paralleltrain.embeddings.access import RowStep, Spec, Store
from paralleltrain.embeddings.row_kernels import distinct, merged, put_rows, take_rows
from paralleltrain.errors import DataError
from paralleltrain.sync.group import Group
from paralleltrain.transport.collective import Collective

# Finding the oldest reads every slot, so at least this part of them is freed at once.
_EVICTED_TOGETHER = 1 / 32


class _Slots:
    """One table's rows. The least recently used go first. Slot 0 stands for none."""

    def __init__(self, spec: Spec, size: int, device: torch.device) -> None:
        self.size = size = min(size, spec.rows)
        self.parts = [
            torch.zeros(size + 1, spec.width, dtype=spec.dtype, device=device)
            for _ in range(spec.parts)
        ]
        self._slot_of = np.zeros(spec.rows, np.int32)
        self._id_in = np.zeros(size + 1, np.int64)
        self._used_at = np.zeros(size + 1, np.int64)
        self._free = np.arange(1, size + 1)
        self._clock = 0

    def find(self, ids: torch.Tensor) -> np.ndarray:
        return self._slot_of[ids.numpy()].astype(np.int64)

    def use(self, slots: np.ndarray) -> None:
        self._clock += 1
        self._used_at[slots] = self._used_at[0] = self._clock

    def admit(self, ids: np.ndarray) -> np.ndarray:
        """Slots for these ids, other than those of the last `use`."""
        if (lacking := len(ids) - len(self._free)) > 0:
            self._used_at[self._free] = self._clock
            idle = np.flatnonzero(self._used_at < self._clock)
            count = min(max(lacking, int(self.size * _EVICTED_TOGETHER)), len(idle))
            oldest = idle[np.argpartition(self._used_at[idle], count - 1)[:count]]
            self._slot_of[self._id_in[oldest]] = 0
            self._free = np.concatenate([self._free, oldest])
        slots, self._free = self._free[: len(ids)], self._free[len(ids) :]
        self._slot_of[ids], self._id_in[slots], self._used_at[slots] = slots, ids, self._clock
        return slots

    def take(self, slots: np.ndarray, parts: int) -> list[torch.Tensor]:
        return [take_rows(each, torch.from_numpy(slots)) for each in self.parts[:parts]]

    def put(self, slots: np.ndarray, rows: list[torch.Tensor]) -> None:
        for part, values in zip(self.parts, rows, strict=True):
            put_rows(part, torch.from_numpy(slots), values)


class Cache:
    """One for all tables, with `cache_rows` for each.

    Args:
        is_strict: Refuse a lookup that does not fit, until the first round ends. Any later one
            goes past the cache, as a run should not fail for the sake of its speed.
    """

    def __init__(
        self,
        store: Store,
        collective: Collective,
        device: torch.device,
        is_strict: bool,
    ) -> None:
        access = store.access
        assert access.cache_rows is not None
        self._store, self._specs, self._collective = store, access.specs, collective
        self._tables = [_Slots(each, access.cache_rows, device) for each in access.specs]
        self._is_strict = is_strict
        #: Of the distinct ids of each lookup.
        self.hits = self.wanted = 0

    def read(self, table: int, ids: torch.Tensor) -> torch.Tensor:
        cached, spec = self._tables[table], self._specs[table]
        found, places = distinct(ids)
        self.wanted += len(found)
        if len(found) > cached.size and self._is_strict:
            raise DataError(
                f"vocab_cache_size is {cached.size:,}, but one batch looks up {len(found):,} "
                f"different rows of the table {spec.name}. Raise it, or use smaller batches."
            )
        if len(found) > cached.size:
            return self._store.read(table, ids)[0]
        slots = cached.find(found)
        cached.use(slots)
        missing = np.flatnonzero(slots == 0)
        self.hits += len(found) - len(missing)
        if len(missing):
            absent = found.numpy()[missing]
            rows = self._store.read(table, torch.from_numpy(absent), spec.parts)
            slots[missing] = cached.admit(absent)
            cached.put(slots[missing], rows)
        return cached.take(slots[places.numpy()], 1)[0]

    def update(self, steps: Mapping[int, RowStep]) -> None:
        self._is_strict = False
        own = [[each.ids, each.gradient] for each in steps.values()]
        gathered = zip(*Group(self._collective, 0).all_gather(own), strict=True)
        for (table, step), gradients in zip(steps.items(), gathered, strict=True):
            cached, spec = self._tables[table], self._specs[table]
            ids, gradient = merged(gradients)
            slots = cached.find(ids)
            held = np.flatnonzero(slots)
            rows = cached.take(slots[held], spec.parts)
            gradient = take_rows(gradient, torch.from_numpy(held))
            spec.step(rows, gradient.to(rows[0].device), step.settings)
            cached.put(slots[held], rows)
