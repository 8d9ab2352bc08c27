"""A worker's use of tables in its host's shared memory."""

import itertools
from collections.abc import Mapping

import numpy as np
import torch

from paralleltrain.embeddings.access import Access, RowStep
from paralleltrain.embeddings.journal import Journal
from paralleltrain.embeddings.row_kernels import merged, put_rows, shard_of, take_rows
from paralleltrain.sync.group import Group
from paralleltrain.system.mappings import ask_for_huge_pages, map_large
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.tiered import TieredCollective, on_this_host


class HostStore:
    """Each of a host's n workers steps every n-th row, and every host takes the same step.

    Args:
        is_mirror: The memory is a remote host's copy, which is sent again rather than undone.
    """

    def __init__(self, access: Access, fd: int, collective: Collective, is_mirror: bool) -> None:
        self.access, self._collective = access, collective
        self.bytes_sent = 0
        memories = [[map_large(fd, *block) for block in blocks] for blocks in access.blocks]
        local = on_this_host(collective)
        for memory in itertools.chain(*memories) if access.is_for_training else ():
            ask_for_huge_pages(np.array_split(memory, local.size)[local.rank])
        self._parts = [
            list(map(spec.part_in, own)) for spec, own in zip(access.specs, memories, strict=True)
        ]
        self._journals = [
            Journal(map_large(fd, *block), spec) if block and not is_mirror else None
            for spec, block in zip(access.specs, access.journals, strict=True)
        ]
        is_tiered = isinstance(collective, TieredCollective)
        hosts = collective.hosts if is_tiered else [range(collective.size)]  # type: ignore[attr-defined]
        #: For each worker, its rank on its host and that host's size.
        self._shards = [(rank, len(host)) for host in hosts for rank in range(len(host))]

    def read(self, table: int, ids: torch.Tensor, parts: int = 1) -> list[torch.Tensor]:
        return [take_rows(each, ids) for each in self._parts[table][:parts]]

    def update(self, round_number: int, steps: Mapping[int, RowStep]) -> None:
        group, local = Group(self._collective, 0), on_this_host(self._collective)
        outgoing: list[object] = [
            [shard_of(each.ids, each.gradient, *shard) for each in steps.values()]
            for shard in self._shards
        ]
        own, outgoing[group.rank] = outgoing[group.rank], None
        received = group.all_to_all(outgoing)
        received[group.rank] = own
        for (table, step), gradients in zip(
            steps.items(), zip(*received, strict=True), strict=True
        ):
            ids, gradient = merged(gradients)
            spec = self.access.specs[table]
            rows = self.read(table, ids, spec.parts)
            if journal := self._journals[table]:
                journal.record(round_number, local.rank, local.size, ids, rows)
            spec.step(rows, gradient, step.settings)
            for part, changed in zip(self._parts[table], rows, strict=True):
                put_rows(part, ids, changed)

    def close(self) -> None:
        self._parts, self._journals = [], []
