"""The state of equal replicas on devices. It stays where it is, and only a snapshot looks at it."""

import itertools
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from paralleltrain.errors import NotSplitError
from paralleltrain.optim.elementwise import SCALAR_STATE
from paralleltrain.serialization import wire
from paralleltrain.serialization.tensors import tensor_bytes
from paralleltrain.state.layout import Entry, Layout, placed
from paralleltrain.state.model_state import BUFFER, PARAMETER, Key, ModelState, only
from paralleltrain.sync.flat_buffers import Kind
from paralleltrain.transport.tiered import on_this_host
from paralleltrain.worker.embeddings.tables import Tables
from paralleltrain.worker.flat_state import FlatState
from paralleltrain.worker.on_device.copies import copy_all
from paralleltrain.worker.on_device.shards import OptimizerShards
from paralleltrain.worker.strategies.base import Strategy
from paralleltrain.worker.strategies.replicated import REPLICAS_DIFFER
from paralleltrain.worker.workspace import Workspace

_Views = Mapping[Key, torch.Tensor]


class StagedState(FlatState):
    """It has no flat buffers. Each host's workers share out the copying to its snapshot store."""

    def __init__(self, state: ModelState, workspace: Workspace, strategy: Strategy) -> None:
        super().__init__(state, (), workspace, strategy, Tables())
        self.is_on_device = True
        self._shards, self._collective = strategy.context.shards, workspace.collective
        self._host = on_this_host(workspace.collective)
        self._entries: list[Entry] = []
        #: For each half of the snapshot store.
        self._staged: list[dict[Key, torch.Tensor]] = []

    def overwrite(self, values: Mapping[Key, Any], has_optimizer_state: bool) -> None:
        if has_optimizer_state and self._shards is not None:
            values = self._shards.load(values)
        super().overwrite(values, has_optimizer_state)

    def needs_layout(self) -> bool:
        found = self._found = self._state.scan()
        self._outdated |= self._frozen.unfreeze_changed(found, thorough=False)
        entries = list(itertools.starmap(Entry.of, found.items()))
        entries += self._shards.entries() if self._shards else ()
        self._outdated |= entries != self._entries
        self._entries = entries
        return self._outdated

    def manifest(self, strategy_state: _Views) -> list[Any]:
        kind = int(Kind.STAGED)
        return [[each.to_wire(), kind, each.key in self._frozen] for each in self._entries]

    def adopt(self, layout: Layout) -> None:
        sharded = {each.key for each in self._shards.forms} if self._shards else ()
        if any(key[:3] not in sharded for key in layout.holders):
            raise NotSplitError(REPLICAS_DIFFER)
        self._staged, self._outdated = [{}, {}], False
        for bucket in layout.buckets:
            halves = bucket.map_stage(self._workspace.fd, self._workspace.workers)
            for entry, offset in placed(bucket.entries):
                self._frozen.unfreeze(entry.key)
                for views, half in zip(self._staged, halves, strict=True):
                    views[entry.key] = entry.view(half[0], offset)

    def collect(self) -> None:
        found = {key: each for key, each in self._found.items() if key not in self._frozen}
        self.parameter_flat_buffers, self.buffer_flat_buffers = (
            [each.detach() for each in only(found, kind).values() if _is_continuous(each)]
            for kind in (PARAMETER, BUFFER)
        )

    @torch.no_grad()
    def stage(self, half: int) -> int:
        """Write this worker's share of a snapshot, and return a checksum of its integers."""
        views, host = self._staged[half], self._host
        own = {key: each for key, each in self._found.items() if key in views}
        pairs, integers, loads = [], [], [0] * host.size
        for key, value in own.items():
            value = torch.as_tensor(value, dtype=views[key].dtype)
            writer = loads.index(min(loads))
            loads[writer] += value.nbytes
            if writer == host.rank:
                pairs.append((views[key], value))
            if self._collective.size > 1 and not _is_continuous(value):
                integers.append((torch.empty(value.shape, dtype=value.dtype), value))
        if self._shards is not None:
            pairs += self._own_slices(self._shards, views)
        copy_all(pairs + integers, self._downloads)
        if self._shards is not None and host is not self._collective:
            self._stage_others_slices(self._shards, views)
        self._downloads.finish()
        self.parameter_flat_buffers = self.buffer_flat_buffers = []
        return zlib.crc32(b"".join(tensor_bytes(each).tobytes() for each, _ in integers))

    def _own_slices(self, shards: OptimizerShards, views: _Views) -> list[Any]:
        """Each slice has its weight's step count, and the first one's is taken."""
        pairs = []
        for each in shards.all_slices():
            for name, value in each.state.items():
                whole = views[(*each.piece.form.key, name)]
                if name not in SCALAR_STATE:
                    pairs.append((each.piece.of(whole), value))
                elif each.piece.start == 0:
                    pairs.append((whole, value))
        return pairs

    def _stage_others_slices(self, shards: OptimizerShards, views: _Views) -> None:
        """Any other host may be lost, so each takes the whole state, a bucket at a time."""
        collective, scratch = self._collective, shards.scratch
        group, elsewhere = collective.on_device, self._ranks_to_copy()
        names = {key[3] for key in views if len(key) == 4} - SCALAR_STATE
        for bucket, name in itertools.product(shards.buckets, sorted(names)):
            if not any((*each.form.key, name) in views for each in bucket.pieces):
                continue
            flat = scratch.take(bucket)[0]
            own = (each for each in shards.slices[bucket.number] if name in each.state)
            copy_all([(e.piece.within(flat), e.state[name]) for e in own], self._downloads)
            group.all_gather(flat, flat.view(group.size, -1)[group.rank]).wait()
            for piece in (each for rank in elsewhere for each in bucket.share(rank, group.size)):
                if (whole := views.get((*piece.form.key, name))) is not None:
                    self._downloads.add(piece.of(whole), piece.within(flat))
        self._downloads.finish()
        firsts = (each for each in shards.all_slices() if each.piece.start == 0)
        keys = [(*e.piece.form.key, name) for e in firsts for name in SCALAR_STATE & e.state.keys()]
        gathered = collective.all_gather(wire.encode({key: views[key].item() for key in keys}))
        for rank in elsewhere:
            for key, value in wire.decode(gathered[rank]).items():
                views[key].fill_(value)

    def _ranks_to_copy(self) -> list[int]:
        """This worker's part of the other hosts' ranks."""
        first, host = self._collective.rank - self._host.rank, self._host
        others = [n for n in range(self._collective.size) if not first <= n < first + host.size]
        return others[host.rank :: host.size]

    def _prepare_to_bind(self) -> None:
        """Nothing moves, and no integer is compared with an agreed one."""


def _is_continuous(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
