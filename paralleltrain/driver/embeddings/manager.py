"""The driver's side of placed tables. Between two segments, its own tensors hold them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from paralleltrain.config.tables import Table, tables_of
from paralleltrain.embeddings.access import Access, Spec
from paralleltrain.embeddings.ids import row_states
from paralleltrain.embeddings.on_disk import filled_like
from paralleltrain.embeddings.pieces import table_checksum
from paralleltrain.embeddings.proxy import make_proxy
from paralleltrain.job.job import Job
from paralleltrain.launch.pool import Pool
from paralleltrain.state.model_state import Key, ModelState, staged_key


class TableManager:
    """Serves a job that places no tables. Each placement has a subclass."""

    def __init__(self, job: Job, optimizers: Sequence[Optimizer]) -> None:
        self._job, self._optimizers = job, optimizers
        self._specs: list[Spec] = []
        #: Each table's parts, as the workers have them.
        self._parts: list[list[torch.Tensor]] = []
        #: Of those, if there are copies that would miss the driver's changes.
        self._checksums: list[list[int]] | None = None
        #: The last committed round at `reopen`, and each part's ids and rows that it replaced.
        self._reopened_after = 0
        self._closed_rows: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        self.server_pids: list[int] = []

    def start(self, pool: Pool) -> None:
        """Begin whatever takes long, beside the workers' start."""
        self._pool = pool

    def refresh(self, pool: Pool) -> bool:
        """Bring the driver's changes to where workers read, and return whether there were any."""
        tables = tables_of(self._job, self._optimizers)
        specs, parts = [each.spec for each in tables], list(map(self._parts_of, tables))
        if self._holds(parts) and specs == self._specs and not self.has_stale_copies():
            return False
        self._specs, self._parts = specs, parts
        self._publish()
        return True

    def access(self, is_for_training: bool) -> Access | None:
        """After `refresh`. The workers must be idle."""
        return None

    def commit(self, committed: int, is_cut_short: bool) -> None:
        """Leave the driver's tensors at that round. No worker may take another step."""
        if committed <= self._reopened_after:
            self._close_again()
        self._closed_rows = []

    def close(self) -> None:
        self._close_again()
        self._specs, self._parts, self._checksums = [], [], None

    def has_stale_copies(self) -> bool:
        return self._checksums is not None and self._checksums != self._read_checksums()

    def proxies(self) -> dict[int, Any]:
        """For `pickling.dump_shared`: how to make what workers get for each placed tensor."""
        found = {}
        for name, weight in self._job.placed_tables().items():
            for tensor in (weight, *(each for *_, each in row_states(weight, self._optimizers))):
                form = tuple(tensor.shape), tensor.dtype, tensor.requires_grad
                found[id(tensor)] = make_proxy, (name, *form)
        return found

    def reopen(self, state: ModelState, slots: Iterable[Mapping[Key, Any]]) -> None:
        """Undo the step of a round that ended early, whose gradients the workers hold again."""
        tables = tables_of(self._job, self._optimizers)
        self._reopened_after = self._pool.committed.round
        for values in slots:
            for table in tables:
                if table.spec.update and (kept := values.get(staged_key(state, table.weight))):
                    for part, rows in zip(self._parts_of(table), kept["rows"], strict=True):
                        self._closed_rows.append((part, kept["ids"], part[kept["ids"]]))
                        part.index_copy_(0, kept["ids"], rows)

    def _close_again(self) -> None:
        """A reopened round that never commits is lost, and the run goes on from its early end."""
        while self._closed_rows:  # The last first, as workers have rows in common.
            part, ids, rows = self._closed_rows.pop()
            part.index_copy_(0, ids, rows)

    def _parts_of(self, table: Table) -> list[torch.Tensor]:
        return [each.detach() for each in table.parts(filled_like)]

    def _publish(self) -> None:
        """Have workers find the tables as they are now."""

    def _read_checksums(self) -> list[list[int]]:
        return [list(map(table_checksum, parts)) for parts in self._parts]

    def _holds(self, parts: Sequence[Sequence[torch.Tensor]]) -> bool:
        """Whether these are the very tensors that the workers have."""

        def places(tables: Sequence[Sequence[torch.Tensor]]) -> list[Any]:
            return [[(e.data_ptr(), e.shape, e.stride(), e.dtype) for e in t] for t in tables]

        return places(parts) == places(self._parts)
