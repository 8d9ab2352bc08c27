"""The journal by which a round's changes to a table in shared memory can be undone.

A journal has room for every row, and takes memory only where it is written. Each of a host's
workers has a stripe of it, and a head: its round's number (0 for none), first row and count.
"""

from collections.abc import Sequence

import numpy as np
import torch

from paralleltrain.embeddings.access import Spec
from paralleltrain.system.resources import MOST_WORKERS

_HEAD_WORDS = 8  # A cache line.


class Journal:
    def __init__(self, memory: np.ndarray, spec: Spec) -> None:
        self._rows, room = spec.rows, spec.rows + MOST_WORKERS
        start = 8 * (MOST_WORKERS * _HEAD_WORDS + room)
        words = memory[:start].view(np.int64)
        self._heads = words[:-room].reshape(MOST_WORKERS, _HEAD_WORDS)
        self._ids = torch.from_numpy(words[-room:])
        old = spec._replace(rows=room)
        self._old = [old.part_in(memory[start + n * old.part_bytes :]) for n in range(spec.parts)]

    @staticmethod
    def size(spec: Spec) -> int:
        row_bytes = 8 + spec.parts * spec.width * spec.dtype.itemsize
        return 8 * MOST_WORKERS * _HEAD_WORDS + (spec.rows + MOST_WORKERS) * row_bytes

    def record(
        self, number: int, rank: int, workers: int, ids: torch.Tensor, rows: Sequence[torch.Tensor]
    ) -> None:
        """Before these rows are changed. Their ids must be `rank` modulo `workers`."""
        head, start = self._heads[rank], rank * -(-self._rows // workers)
        head[0] = 0
        for kept, values in zip((self._ids, *self._old), (ids, *rows), strict=True):
            kept[start : start + len(ids)] = values
        head[1:3] = start, len(ids)
        head[0] = number

    def undo_after(self, committed: int, parts: Sequence[torch.Tensor]) -> None:
        """No worker may be writing."""
        for start, count in self._heads[self._heads[:, 0] > committed, 1:3].tolist():
            for part, old in zip(parts, self._old, strict=True):
                part.index_copy_(0, self._ids[start : start + count], old[start : start + count])
        self.clear()

    def clear(self) -> None:
        self._heads[:, 0] = 0
