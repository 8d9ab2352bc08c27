"""One parameter server's rows of every table. Ids are the shard's own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from paralleltrain.embeddings import row_kernels
from paralleltrain.embeddings.access import SHORTAGE_ADVICE, Spec, sizes_in_words
from paralleltrain.embeddings.pieces import rows_per_piece
from paralleltrain.embeddings.row_kernels import merged
from paralleltrain.serialization.tensors import named_dtype
from paralleltrain.system.resources import require_memory


class _Rows(NamedTuple):
    table: int
    ids: torch.Tensor
    parts: list[torch.Tensor]


class Shard:
    def __init__(self) -> None:
        self._specs: list[Spec] = []
        self._parts: list[list[torch.Tensor]] = []
        #: For each row, whether it has changed since the driver last read it.
        self._is_dirty: list[np.ndarray] = []
        self._unsent: list[torch.Tensor] = []
        #: The last round, and its rows from before it.
        self._undo: tuple[int, list[_Rows]] = 0, []
        self.begin(None)

    def ping(self) -> None:
        """The answer shows that the server is alive."""

    def begin(self, session: int | None) -> None:
        """Only this session's pushes count from now on, and None is no session's."""
        self.session = session
        #: By rank, who has pushed what for the open round.
        self.pushes: dict[int, tuple[bytes, Any]] = {}

    def create(self, *tables: Sequence[Any]) -> None:
        """Each is a Spec's fields, with the name of its dtype. Earlier tables are forgotten."""
        self._parts, self._undo = [], (0, [])
        specs = [Spec(n, rows, width, named_dtype(t), u) for n, rows, width, t, u in tables]
        size = sum(each.parts * each.part_bytes for each in specs)
        require_memory(size, f"A server's shard of {sizes_in_words(specs)}", SHORTAGE_ADVICE)
        self._specs, self._is_dirty = specs, [np.zeros(each.rows, bool) for each in specs]
        for spec in specs:
            row_kernels.compile_for(spec.dtype)
            # NumPy asks for huge pages, which rows scattered over a large table gain much from.
            memory = (np.empty(max(spec.part_bytes, 8), np.uint8) for _ in range(spec.parts))
            self._parts.append(list(map(spec.part_in, memory)))

    def write(self, table: int, part: int, start: int, rows: torch.Tensor) -> None:
        self._parts[table][part][start : start + len(rows)] = rows

    def pull(self, table: int, ids: torch.Tensor, parts: int) -> list[torch.Tensor]:
        return [row_kernels.take_rows(each, ids) for each in self._parts[table][:parts]]

    def step(self, round_number: int, pushes: Sequence[Sequence[Any]]) -> None:
        """Apply every worker's push, in rank order. If that raises, no row has changed.

        A push has `[table, ids, gradient, settings]` for each table.
        """
        old, new = [], []
        for gradients in zip(*pushes, strict=True):
            table, _, _, settings = gradients[0]
            ids, gradient = merged([each[1:3] for each in gradients])
            old.append(_Rows(table, ids, self.pull(table, ids, self._specs[table].parts)))
            new.append(_Rows(table, ids, [each.clone() for each in old[-1].parts]))
            self._specs[table].step(new[-1].parts, gradient, settings)
        self._undo = round_number, old
        self._put(new)

    def roll_back_to(self, committed: int) -> None:
        """Undo any round after that one."""
        (last, old), self._undo = self._undo, (0, [])
        if last > committed:
            self._put(old)

    def changes(self, table: int) -> list[Any]:
        """The ids and parts of some changed rows; no ids once all have been read."""
        if not self._unsent and self._is_dirty[table].any():
            ids = torch.from_numpy(np.flatnonzero(self._is_dirty[table]))
            self._unsent = list(ids.split(rows_per_piece(self._parts[table][0])))
            self._is_dirty[table][:] = False
        ids = self._unsent.pop() if self._unsent else torch.empty(0, dtype=torch.int64)
        return [ids, self.pull(table, ids, self._specs[table].parts)]

    def _put(self, changes: Sequence[_Rows]) -> None:
        for table, ids, parts in changes:
            self._is_dirty[table][ids.numpy()] = True
            for part, rows in zip(self._parts[table], parts, strict=True):
                row_kernels.put_rows(part, ids, rows)
