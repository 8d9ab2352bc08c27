"""The driver's side of the flat buffers: it lays them out, and reads committed rounds from them."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from paralleltrain.state.layout import (
    Bucket,
    Entry,
    Layout,
    SnapshotId,
    flat_buffer_size,
    merge_manifests,
    placed,
    stage_shape,
)
from paralleltrain.state.model_state import BUFFER, OPTIMIZER, PARAMETER, Key
from paralleltrain.sync.flat_buffers import Kind
from paralleltrain.system.resources import require_memory
from paralleltrain.system.shared_memory import SharedFile


class SnapshotStore:
    def __init__(
        self, file: SharedFile, workers: int, shared_rows: int, is_on_devices: bool = False
    ) -> None:
        """`shared_rows` is the most workers whose replicas share one host's memory, or 0."""
        self._is_on_devices = is_on_devices
        self._file = file
        self._workers = workers
        self._shared_rows = shared_rows
        #: Layouts by their first round. The last but one stays until the last has a commit.
        self._layouts: dict[int, Layout] = {}
        self._mappings: dict[Bucket, np.ndarray] = {}

    def lay_out(self, manifests: Sequence[Any], first_round: int) -> Layout:
        """Place the workers' state. Buckets that have not changed keep their memory."""
        self.retire_before(first_round - 1)
        existing = {(s.kind, s.entries): s for s in self._buckets()}
        previous = [entry for bucket in existing.values() for entry in bucket.entries]
        entries, holders = merge_manifests(manifests, previous)
        groups: dict[tuple[Any, ...], list[Entry]] = {}
        for entry, kind in entries.items():
            groups.setdefault((kind, entry.dtype, entry.key[0]), []).append(entry)
        buckets = tuple(
            existing.get((kind, tuple(members))) or self._allocate(kind, tuple(members))
            for (kind, _, _), members in groups.items()
        )
        layout = self._layouts[first_round] = Layout(buckets, holders)
        return layout

    def read(
        self,
        snapshot: SnapshotId,
        rank: int = 0,
        owners: Container[str] = (PARAMETER, BUFFER, OPTIMIZER),
    ) -> Iterator[tuple[Key, Any]]:
        """One worker's state as of the last committed round. The tensors are views."""
        layout = self._layouts[self._first_round(snapshot.round)]
        for bucket in (each for each in layout.buckets if each.owner in owners):
            if bucket not in self._mappings:
                self._mappings[bucket] = bucket.map_stage(self._file.fd, self._workers)
            private = bucket.kind is Kind.PRIVATE
            flat_buffer = self._mappings[bucket][snapshot.half, rank if private else 0]
            for entry, offset in placed(bucket.entries):
                if not private or rank in layout.holders.get(entry.key, (rank,)):
                    view = entry.view(flat_buffer, offset)
                    yield entry.key, view.item() if entry.is_number else view

    def private_extents(self, snapshot: SnapshotId, rank: int) -> list[tuple[int, int]]:
        """Where in the shared file a worker has staged what is its own, as (offset, size)."""
        buckets = self._layouts[self._first_round(snapshot.round)].buckets
        private = (
            (s.stage, flat_buffer_size(s.entries)) for s in buckets if s.kind is Kind.PRIVATE
        )
        row = snapshot.half * self._workers + rank
        return [(block.offset + row * size, size) for block, size in private]

    def shared_extents(self, snapshot: SnapshotId) -> list[tuple[int, int]]:
        """Likewise for what the workers agree on, which each host has whole."""
        buckets = self._layouts[self._first_round(snapshot.round)].buckets
        shared = (
            (s.stage, flat_buffer_size(s.entries)) for s in buckets if s.kind is not Kind.PRIVATE
        )
        return [(block.offset + snapshot.half * size, size) for block, size in shared]

    def retire_before(self, round_number: int) -> None:
        """Free what only rounds before this committed one used."""
        current = self._first_round(round_number)
        self._keep({first: each for first, each in self._layouts.items() if first >= current})

    def clear(self) -> None:
        self._keep({})

    def unmap(self) -> None:
        self._mappings.clear()

    def _first_round(self, round_number: int) -> int:
        return max((first for first in self._layouts if first <= round_number), default=0)

    def _buckets(self) -> set[Bucket]:
        return {bucket for layout in self._layouts.values() for bucket in layout.buckets}

    def _keep(self, layouts: dict[int, Layout]) -> None:
        if len(layouts) == len(self._layouts):
            return
        before, self._layouts = self._buckets(), layouts
        for bucket in before - self._buckets():
            self._mappings.pop(bucket, None)
            for block in filter(None, (bucket.replicas, bucket.stage)):
                self._file.release(block)

    def _allocate(self, kind: Kind, entries: tuple[Entry, ...]) -> Bucket:
        rows = 0 if kind is Kind.STAGED else self._shared_rows or self._workers
        replica_bytes = rows * flat_buffer_size(entries)
        stage_bytes = math.prod(stage_shape(kind, entries, self._workers))
        # Devices use these rows only if they cannot reach each other, and then ask for memory.
        is_spare = self._is_on_devices and kind is not Kind.OWNED
        require_memory(
            stage_bytes + (0 if is_spare else replica_bytes), f"The {entries[0].key[0]} state"
        )
        shared = rows and self._shared_rows and kind not in (Kind.PRIVATE, Kind.OWNED, Kind.ROWS)
        replicas = self._file.allocate(replica_bytes, is_sparse=is_spare) if shared else None
        return Bucket(kind, entries, replicas, self._file.allocate(stage_bytes))
