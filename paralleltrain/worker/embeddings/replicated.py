"""Tables of which every worker has a replica. Only changed rows are averaged and saved."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from paralleltrain.compat.tensor_internals import sparse_parts
from paralleltrain.embeddings import row_kernels
from paralleltrain.embeddings.ids import followed_tables, is_table
from paralleltrain.embeddings.pieces import row_checksums
from paralleltrain.job.job import Job
from paralleltrain.state.layout import Entry, RowEntry
from paralleltrain.state.model_state import AGREED, OPTIMIZER, STRATEGY, TOUCHED, Key, ModelState
from paralleltrain.sync.flat_buffers import Contribution, shares_of
from paralleltrain.sync.group import Group
from paralleltrain.sync.rows import Rows, average_rows
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.tiered import on_this_host
from paralleltrain.worker.embeddings.tables import Tables

_NO_IDS = torch.empty(0, dtype=torch.int64)


class _Table:
    """Which rows this worker has changed. None stands for all of them."""

    def __init__(self, weight: torch.Tensor, states: Sequence[Mapping[Any, Any]]) -> None:
        self.weight = weight
        self._states = states
        self.restart()
        weight.register_hook(self.note_gradient)

    def restart(self) -> None:
        self._changed: list[torch.Tensor] | None = []
        self._checksums: torch.Tensor | None = row_checksums(self.weight)
        #: For each half of the snapshot store, the rows that it lacks.
        self.unsaved: list[list[torch.Tensor] | None] = [None, None]

    def note_gradient(self, gradient: torch.Tensor) -> None:
        self.note(sparse_parts(gradient)[0][0] if gradient.is_sparse else None)

    def reopen(self, changed: torch.Tensor | None) -> None:
        self._checksums = row_checksums(self.weight)
        self.note(changed)

    def note(self, ids: torch.Tensor | None) -> None:
        if ids is None:
            self._changed = None
        elif self._changed is not None:
            # Copied, as they may lie in the batch's own memory.
            self._changed.append(ids.to("cpu", torch.int64, copy=True).reshape(-1))

    def changed(self) -> torch.Tensor | None:
        # SGD's momentum goes on moving every row that has had a gradient.
        for states in self._states:
            momentum = states.get(self.weight, {}).get("momentum_buffer")
            if momentum is not None:
                self.note_gradient(momentum)
        if self._changed is None or self._checksums is None:
            return None
        self._changed = [row_kernels.distinct(torch.cat([_NO_IDS, *self._changed]))[0]]
        return self._changed[0]

    def audit(self) -> bool:
        """Whether the user's code has written to other rows. If so, all count from now on."""
        if (ids := self.changed()) is None or self._checksums is None:
            return False
        differs = row_checksums(self.weight) != self._checksums
        differs[ids] = False
        if differs.any():
            self._checksums = None
        return self._checksums is None

    def note_agreed(self, ids: torch.Tensor, weights: torch.Tensor) -> None:
        self._changed = []
        if self._checksums is not None:
            self._checksums[ids] = row_checksums(weights).to(self._checksums.device)
        is_whole = len(ids) == len(self.weight)
        self.unsaved = [None if is_whole or e is None else [*e, ids] for e in self.unsaved]


class ReplicatedTables(Tables):
    def __init__(self, job: Job, collective: Collective) -> None:
        self._job = job
        self._collective = collective
        self._only_touched = job.row_averaging == "touched"
        self._tables: dict[Key, _Table] = {}
        #: By the beginning of an optimizer state's key.
        self._owners: dict[Key, Key] = {}
        self._own: list[torch.Tensor | None] = []

    def follow(self, state: ModelState, saved: Mapping[Key, Any]) -> None:
        # A table that the strategy has state for, from a checkpoint, stays with it.
        owned = {key[-3:] for key in saved if key[0] in (STRATEGY, AGREED)}
        followed = set(map(id, followed_tables(self._job.named_roots(), state.optimizers)))
        for key, weight in state.weights().items():
            if id(weight) in followed and key not in owned:
                self._follow(key, weight, state)

    def _follow(self, key: Key, weight: torch.Tensor, state: ModelState) -> None:
        row_kernels.compile_for(weight.dtype)
        table = self._tables[key] = _Table(weight, [each.state for each in state.optimizers])
        for number, position, parameter in state.held_parameters():
            if parameter is weight:
                self._owners[OPTIMIZER, number, position] = key
        for module in filter(is_table, state.modules):
            if module.weight is weight and module.max_norm is not None:  # A lookup rescales rows.
                module.register_forward_pre_hook(lambda _, ids: table.note(next(iter(ids), None)))

    def __contains__(self, key: Key) -> bool:
        return key in self._tables

    def hook_owners(self) -> list[Any]:
        return list(self._tables.values())

    def restart(self) -> None:
        for table in self._tables.values():
            table.restart()

    def table_of(self, entry: Entry) -> Key | None:
        key = entry.key if entry.key in self._tables else self._owners.get(entry.key[:3])
        return key if key and entry.shape == self._tables[key].weight.shape else None

    def audit(self) -> bool:
        return sum(each.audit() for each in self._tables.values()) > 0

    def note_gradient(self, key: Key, gradient: torch.Tensor) -> None:
        if key in self._tables:
            self._tables[key].note_gradient(gradient)

    def open_round(self) -> dict[Key, Any]:
        return {(TOUCHED, *key[1:]): each.changed() for key, each in self._tables.items()}

    def reopen(self, values: Mapping[Key, Any]) -> None:
        for key, table in self._tables.items():
            table.reopen(values.get((TOUCHED, *key[1:])))

    def changed_rows(self) -> list[torch.Tensor]:
        self._own = [each.changed() for each in self._tables.values()]
        pairs = zip(self._tables.values(), self._own, strict=True)
        return [_taken(table.weight.detach(), ids) for table, ids in pairs]

    def forget_snapshots(self) -> None:
        for table in self._tables.values():
            table.unsaved = [None, None]

    def average(self, entries: Sequence[RowEntry], contributions: Sequence[Contribution]) -> None:
        if not self._tables:
            return
        group = Group(self._collective, 0)
        shared = [each for each in entries if not each.is_private]
        changes = dict(
            zip(self._tables, zip(*group.all_gather(self._own), strict=True), strict=True)
        )
        unions, touched = {}, {}
        for key, ids in changes.items():
            # State that some workers have only now been given room for, they lack whole.
            is_whole = any(each.holders for each in shared if each.table == key)
            unions[key], touched[key] = self._union(key, ids, is_whole)
        if group.workers > 1:
            parts = [
                Rows(
                    _taken(each.values, unions[each.table]).cpu(),
                    shares_of(contributions, each.holders or range(group.workers)),
                    touched[each.table],
                )
                for each in shared
            ]
            for entry, mean in zip(shared, average_rows(parts, group), strict=True):
                row_kernels.put_rows(entry.values, unions[entry.table], mean)
        for entry in shared:
            if entry.is_weight:
                union = unions[entry.table]
                self._tables[entry.table].note_agreed(union, _taken(entry.values, union))

    def _union(
        self, key: Key, changes: Sequence[torch.Tensor | None], is_whole: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The rows to average, and for `Rows.touched` who has changed each."""
        given = [each for each in changes if each is not None]
        if is_whole or len(given) < len(changes):
            union, places = torch.arange(len(self._tables[key].weight)), given
        else:
            union, found = row_kernels.distinct(torch.cat(given))
            places = list(found.split(list(map(len, given))))
        if not self._only_touched:
            return union, None
        touched = torch.zeros(len(changes), len(union), dtype=torch.bool)
        for row, ids in zip(touched, changes, strict=True):
            row[slice(None) if ids is None else places.pop(0)] = True
        return union, touched

    def write_snapshot(self, entries: Sequence[RowEntry], half: int) -> None:
        local = on_this_host(self._collective)
        for key, table in self._tables.items():
            lacking, table.unsaved[half] = table.unsaved[half], []
            ids = lacking and row_kernels.distinct(torch.cat(lacking))[0]
            for entry in (each for each in entries if each.table == key):
                rank, size = (0, 1) if entry.is_private else (local.rank, local.size)
                if lacking is None:
                    share = entry.staged[half].tensor_split(size)[rank]
                    share.copy_(entry.values.tensor_split(size)[rank])
                elif isinstance(ids, torch.Tensor):
                    own = ids.tensor_split(size)[rank]
                    row_kernels.put_rows(entry.staged[half], own, _taken(entry.values, own))


def _taken(table: torch.Tensor, ids: torch.Tensor | None) -> torch.Tensor:
    return table if ids is None else row_kernels.take_rows(table, ids)
