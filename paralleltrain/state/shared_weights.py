"""One copy of the weights and their moments, with each worker's gradients, in shared memory."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from paralleltrain.state.layout import Entry, flat_buffer_size, placed
from paralleltrain.state.model_state import Key
from paralleltrain.sync.stepping import slices
from paralleltrain.system.shared_memory import ALIGNMENT, Block, round_up

# A worker's progress: the half of the last step that it has begun, and the kernel's mark.
_HALF, _MARK = range(2)


class WeightLayout(NamedTuple):
    block: Block
    #: All of one dtype, in the order of the optimizers' groups.
    entries: tuple[Entry, ...]
    #: For each group of each optimizer, how many of those it holds.
    group_sizes: tuple[int, ...]
    moments: int
    workers: int
    #: With a moving average: for each entry, the key of its own, if it has one.
    averages: tuple[Key | None, ...] = ()

    @property
    def arrays(self) -> list[tuple[tuple[int, ...], np.dtype]]:
        """The shapes and types of what lies in the block."""
        dtype = torch.empty(0, dtype=self.entries[0].dtype).numpy().dtype
        columns = flat_buffer_size(self.entries) // dtype.itemsize
        return [
            ((1 + self.moments + bool(self.averages), columns), dtype),
            ((self.workers, columns), dtype),
            ((self.workers, 4, slices.BLOCK), dtype),
            ((self.workers, ALIGNMENT // 8), np.dtype(np.int64)),
            ((2, len(self.entries), slices.COLUMNS), np.dtype(np.float64)),
        ]

    @property
    def size(self) -> int:
        return sum(_bytes(*each) for each in self.arrays)


class SharedWeights:
    """Each step has a table of what to do for each parameter. Two tables take turns, by half."""

    def __init__(self, layout: WeightLayout, memory: np.ndarray) -> None:
        self.layout = layout
        arrays = []
        for shape, dtype in layout.arrays:
            arrays.append(memory.view(dtype)[: math.prod(shape)].reshape(shape))
            memory = memory[_bytes(shape, dtype) :]
        #: The weights, and below them their moments and any moving average.
        self.values, self._gradients, self._journals, self._progress, self._tables = arrays
        columns, size = self.values.shape[1], self.values.itemsize
        self._bounds = np.array([*(at // size for _, at in placed(layout.entries)), columns])
        # Slices begin on a cache line, so that no two workers write to the same one.
        length = round_up(math.ceil(columns / layout.workers), ALIGNMENT // size)
        self._slices = [min(rank * length, columns) for rank in range(layout.workers + 1)]
        #: By each worker in a step: its gradients that others read, and its weights that they do.
        self.bytes_exchanged = 2 * columns * size * (layout.workers - 1) // layout.workers

    @functools.cached_property
    def kernels(self) -> Any:
        # Imported late: numba is slow to load, and the driver needs it only after a death.
        from paralleltrain.sync.stepping import slice_kernels

        slice_kernels.compile_for(self.values.dtype)
        return slice_kernels

    def views(self, row: int) -> list[torch.Tensor]:
        """Each parameter's weights for row 0, and otherwise one of its moments."""
        memory = self.values[row].view(np.uint8)
        return [entry.view(memory, offset) for entry, offset in placed(self.layout.entries)]

    def averages(self) -> dict[Key, torch.Tensor]:
        pairs = zip(self.layout.averages, self.views(-1), strict=False)
        return {key: view for key, view in pairs if key is not None}

    def gradients_of(self, rank: int) -> list[np.ndarray]:
        pairs = zip(self._bounds, self.layout.entries, strict=False)
        return [self._gradients[rank, at : at + math.prod(each.shape)] for at, each in pairs]

    def counts(self, half: int) -> list[int]:
        """How often each parameter's moments have been stepped."""
        return self._tables[half, :, slices.COUNT].astype(int).tolist()

    def begin(self, counts: Sequence[int]) -> None:
        """While the workers are idle."""
        self._tables[:, :, slices.COUNT] = counts
        self._progress[:, _HALF] = -1

    def plan_step(
        self,
        half: int,
        optimizers: Sequence[Optimizer],
        is_stepped: np.ndarray,
        scale: float,
        ema_share: float = 0.0,
    ) -> bool:
        """Fill in that half's table, and return whether the kernels can take the step."""
        table, start = self._tables[half], 0
        groups = ((each, group) for each in optimizers for group in each.param_groups)
        for (optimizer, group), size in zip(groups, self.layout.group_sizes, strict=True):
            row = slices.settings_row(optimizer, group)
            if row is None or (size and len(slices.MOMENTS[int(row[0])]) > self.layout.moments):
                return False
            table[start : start + size, : slices.COUNT] = *row, scale
            start += size
        table[:, slices.KIND] *= is_stepped
        table[:, slices.EMA_SHARE] = ema_share
        has_moments = table[:, slices.KIND] > slices.PLAIN
        table[:, slices.COUNT] = self._tables[1 - half, :, slices.COUNT] + has_moments
        return True

    def square_of_gradient(self, rank: int) -> float:
        """Of that worker's slice of the gradients' sum."""
        return self.kernels.square_of_sum(self._gradients, *self._slices[rank : rank + 2])

    def step_slice(self, half: int, rank: int) -> None:
        """Take whatever is left of that worker's part in the step."""
        progress, (start, stop) = self._progress[rank], self._slices[rank : rank + 2]
        if progress[_HALF] != half:
            progress[_MARK] = 2 * start
            progress[_HALF] = half
        if progress[_MARK] < 2 * stop:
            self.kernels.step(
                *(self.values, self._gradients, self._tables[half], self._bounds),
                *(stop, progress[_MARK:], self._journals[rank]),
            )


def _bytes(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT)
