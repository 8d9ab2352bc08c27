"""The caller's side of the arenas: it lays them out, and reads committed rounds from them."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from paralleltrain.engine.board import Mark
from paralleltrain.engine.layout import (
    Entry,
    Layout,
    Segment,
    arena_size,
    merge_manifests,
    placed,
    stage_shape,
)
from paralleltrain.engine.resources import require_memory
from paralleltrain.engine.state import BUFFER, OPTIMIZER, PARAMETER, Key
from paralleltrain.sync.arenas import Kind
from paralleltrain.transport.memory import SharedFile


class Stage:
    def __init__(self, file: SharedFile, workers: int, shared_rows: int) -> None:
        """`shared_rows` is the most workers whose replicas share one host's memory, or 0."""
        self._file = file
        self._workers = workers
        self._shared_rows = shared_rows
        #: Layouts by their first round. The last but one stays until the last has a commit.
        self._layouts: dict[int, Layout] = {}
        self._mappings: dict[Segment, np.ndarray] = {}

    def lay_out(self, manifests: Sequence[Any], first_round: int) -> Layout:
        """Place the workers' state. Segments that have not changed keep their memory."""
        self.retire_before(first_round - 1)
        existing = {(s.kind, s.entries): s for s in self._segments()}
        previous = [entry for segment in existing.values() for entry in segment.entries]
        entries, holders = merge_manifests(manifests, previous)
        groups: dict[tuple[Any, ...], list[Entry]] = {}
        for entry, kind in entries.items():
            groups.setdefault((kind, entry.dtype, entry.key[0]), []).append(entry)
        segments = tuple(
            existing.get((kind, tuple(members))) or self._allocate(kind, tuple(members))
            for (kind, _, _), members in groups.items()
        )
        layout = self._layouts[first_round] = Layout(segments, holders)
        return layout

    def read(
        self, mark: Mark, slot: int = 0, owners: Container[str] = (PARAMETER, BUFFER, OPTIMIZER)
    ) -> Iterator[tuple[Key, Any]]:
        """One slot's state as of the last committed round. The tensors are views."""
        layout = self._layouts[self._first_round(mark.round)]
        for segment in (each for each in layout.segments if each.owner in owners):
            if segment not in self._mappings:
                self._mappings[segment] = segment.map_stage(self._file.fd, self._workers)
            private = segment.kind is Kind.PRIVATE
            arena = self._mappings[segment][mark.half, slot if private else 0]
            for entry, offset in placed(segment.entries):
                if not private or slot in layout.holders.get(entry.key, (slot,)):
                    view = entry.view(arena, offset)
                    yield entry.key, view.item() if entry.is_number else view

    def private_extents(self, mark: Mark, slot: int) -> list[tuple[int, int]]:
        """Where in the shared file a slot has staged what is its own, as (offset, size)."""
        segments = self._layouts[self._first_round(mark.round)].segments
        private = ((s.stage, arena_size(s.entries)) for s in segments if s.kind is Kind.PRIVATE)
        row = mark.half * self._workers + slot
        return [(block.offset + row * size, size) for block, size in private]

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

    def _segments(self) -> set[Segment]:
        return {segment for layout in self._layouts.values() for segment in layout.segments}

    def _keep(self, layouts: dict[int, Layout]) -> None:
        if len(layouts) == len(self._layouts):
            return
        before, self._layouts = self._segments(), layouts
        for segment in before - self._segments():
            self._mappings.pop(segment, None)
            for block in filter(None, (segment.replicas, segment.stage)):
                self._file.release(block)

    def _allocate(self, kind: Kind, entries: tuple[Entry, ...]) -> Segment:
        replica_bytes = (self._shared_rows or self._workers) * arena_size(entries)
        stage_bytes = math.prod(stage_shape(kind, entries, self._workers))
        require_memory(replica_bytes + stage_bytes, f"The {entries[0].key[0]} state")
        shared = self._shared_rows and kind not in (Kind.PRIVATE, Kind.RULED, Kind.ROWS)
        replicas = self._file.allocate(replica_bytes) if shared else None
        return Segment(kind, entries, replicas, self._file.allocate(stage_bytes))
