"""A worker's copy of the trained state, laid out in flat buffers."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from paralleltrain.compat.tensor_internals import base_of
from paralleltrain.serialization.tensors import tensor_bytes
from paralleltrain.state.frozen import FrozenTensors, is_average
from paralleltrain.state.layout import Bucket, Entry, Layout, RowEntry, as_tensor, placed
from paralleltrain.state.model_state import (
    AGREED,
    BUFFER,
    OPTIMIZER,
    PARAMETER,
    STRATEGY,
    Key,
    ModelState,
    can_overwrite,
    only,
)
from paralleltrain.sync.flat_buffers import FlatBuffer, Kind, Span
from paralleltrain.transport.tiered import on_this_host
from paralleltrain.worker.embeddings.tables import Tables
from paralleltrain.worker.on_device.copies import Downloads, copy_all
from paralleltrain.worker.strategies.base import Strategy
from paralleltrain.worker.workspace import Memory, Workspace

_PLAIN = (torch.Tensor, nn.Parameter)


@dataclass(slots=True)
class _Binding:
    """An entry's place in its flat buffer.

    A trained tensor on the same device is made `resident`: it lives there, and is never copied. Any
    other value is copied in before an exchange and out after it.
    """

    entry: Entry
    offset: int
    view: torch.Tensor
    resident: torch.Tensor | None = None
    address: int = 0


class _Bound(NamedTuple):
    """A bucket, its memory, and the bindings of the entries that this worker has in it."""

    bucket: Bucket
    memory: Memory
    bindings: list[_Binding]


class FlatState:
    """Keeps the model and optimizers in step with the flat buffers that are exchanged.

    Each round calls `needs_layout`, `adopt` if any worker said yes, then `collect`, `flat_buffers`
    and, after the exchange, `publish`.
    """

    def __init__(
        self,
        state: ModelState,
        aliased: Iterable[torch.Tensor],
        workspace: Workspace,
        strategy: Strategy,
        tables: Tables,
    ) -> None:
        self._table_of = tables.table_of
        owned = strategy.context.dense_weights if strategy.owns_weights else {}
        self._owned = {key: Entry.of(key, weight) for key, weight in owned.items()}
        self._private_optimizer = strategy.private_optimizer
        self._state = state
        self._workspace = workspace
        self._aliased = {id(tensor): tensor for tensor in aliased}
        self._found = self._previous = state.scan()
        self._frozen = FrozenTensors(self._found)
        self._frozen_at_first = len(self._frozen)
        self._bound: list[_Bound] = []
        self._bindings: list[_Binding] = []
        self._copied: list[_Binding] = []
        self._discrete: list[_Binding] = []
        #: By half, while their spans cannot change.
        self._steady_flat_buffers: dict[int, tuple[list[FlatBuffer], list[FlatBuffer]]] = {}
        self.is_on_device = False
        self._holders: dict[Key, tuple[int, ...]] = {}
        self._outdated = True
        #: The flat buffers that hold parameters, and modules' buffers, as flat tensors.
        self.parameter_flat_buffers: list[torch.Tensor] = []
        self.buffer_flat_buffers: list[torch.Tensor] = []
        #: What is exchanged and staged row by row, and not with its flat buffer.
        self.row_entries: list[RowEntry] = []
        self._agreed: dict[Key, bytes] = {}
        #: For each moving average, its place in each half of the snapshot store.
        self._averages: dict[Key, list[torch.Tensor]] = {}
        self._downloads = Downloads(strategy.context.status.beat)
        self._has_device = strategy.context.model_device.type != "cpu"
        self._prepare_to_bind()

    def _prepare_to_bind(self) -> None:
        for key, value in self._found.items():
            if key in self._frozen:
                continue
            if _is_discrete(key, value):
                self._agreed[key] = _bytes_of(value)
            if not self._can_reside(key, value):
                continue
            if not value.is_cpu and value.untyped_storage().nbytes() > value.nbytes:
                self._aliased[id(value)] = value  # As cuDNN wants a recurrent layer's weights.
            elif value.is_cpu and not self._table_of(Entry.of(key, value)):
                # Out of the object store, whose written pages would stay with this worker for good.
                value.data = value.data.clone()

    def audit(self) -> bool:
        """Read the frozen tensors for unannounced writes, and return whether there were any."""
        changed = self._frozen.unfreeze_changed(self._state.scan(), thorough=True)
        self._outdated |= changed
        return changed

    def unfrozen(self) -> tuple[dict[Key, Any], list[Key]]:
        """The state that training may have changed, and the discrete tensors that it has."""
        self.audit()
        values = {
            key: value for key, value in self._state.scan().items() if key not in self._frozen
        }
        changed = [
            key
            for key, agreed in self._agreed.items()
            if key in values and _bytes_of(values[key]) != agreed
        ]
        return values, changed

    def are_frozen_unchanged(self) -> bool:
        self.audit()
        return len(self._frozen) == self._frozen_at_first

    def overwrite(self, values: Mapping[Key, Any], has_optimizer_state: bool) -> None:
        """Between rounds, take these as agreed values, in place. Other keys are passed over."""
        current = self._state.scan()
        if has_optimizer_state:
            for key in only(current, OPTIMIZER).keys() - values.keys():
                self._state.remove(key)
                self._agreed.pop(key, None)
        for key, value in only(values, PARAMETER, BUFFER, OPTIMIZER).items():
            self._state.write(key, current.get(key), value)
            if key not in self._frozen and _is_discrete(key, value):
                self._agreed[key] = _bytes_of(value)

    def mark_changed(self, keys: Iterable[Key]) -> None:
        """Count these discrete tensors as changed in this round."""
        for key in keys:
            self._agreed.pop(key, None)

    def needs_layout(self) -> bool:
        """Look at the state again, and return whether something has come, gone or changed shape."""
        found = self._found = self._state.scan()
        outdated = self._frozen.unfreeze_changed(found, thorough=False)
        outdated |= len(found) != len(self._bindings) + len(self._frozen) + len(self._averages)
        self._copied = []
        for binding in self._bindings:
            value = found.get(binding.entry.key)
            if binding.resident is not None:
                if _is_at(binding.resident, binding) and value is binding.resident:
                    continue
                self._evict(binding, value)
            outdated |= not binding.entry.fits(value)
            self._copied.append(binding)
        self._outdated |= outdated
        return self._outdated

    def manifest(self, strategy_state: Mapping[Key, torch.Tensor]) -> list[Any]:
        entries = itertools.starmap(Entry.of, {**self._found, **strategy_state}.items())
        return [
            [each.to_wire(), int(self._kind(each)), each.key in self._frozen] for each in entries
        ]

    def adopt(self, layout: Layout) -> None:
        """Bind the state to a new layout, and make room for what only other workers have."""
        parked = self._park(layout) if self._has_device and self._workspace.device else {}
        self._workspace.use(layout.buckets)
        owned = (each for b in layout.buckets if b.kind is Kind.OWNED for each in b.entries)
        if {each.key: each for each in owned} != self._owned:
            raise ValueError(
                "A step removed a trained parameter, or changed its shape, dtype or layout, which "
                "only plain averaging can follow. Make the change in a listener or between fits."
            )
        self._holders = dict(layout.holders)
        self._bound, self.parameter_flat_buffers, self.buffer_flat_buffers = [], [], []
        self._averages = {}
        for bucket, memory in self._workspace.memory.items():
            for entry, offset in placed(bucket.entries) if bucket.kind is Kind.STAGED else ():
                self._averages[entry.key] = [entry.view(half[0], offset) for half in memory.stage]
            if bucket.owner == STRATEGY or bucket.kind is Kind.STAGED:
                continue
            lists = {PARAMETER: self.parameter_flat_buffers, BUFFER: self.buffer_flat_buffers}
            if bucket.owner in lists and bucket.kind not in (Kind.DISCRETE, Kind.ROWS):
                lists[bucket.owner].append(as_tensor(memory.values).view(bucket.entries[0].dtype))
            bindings = []
            for entry, offset in placed(bucket.entries):
                binding = _Binding(entry, offset, entry.view(memory.values, offset))
                self._frozen.unfreeze(entry.key)
                if entry.key in parked:
                    value, kept = parked.pop(entry.key)
                    is_there = value.device == binding.view.device
                    value.data = binding.view.copy_(kept) if is_there else kept.to(value.device)
                if entry.key in self._holders:
                    self._agreed.pop(entry.key, None)
                if not self._holds(entry.key):
                    if bucket.kind is Kind.PRIVATE:
                        continue
                    self._make_room(binding)
                bindings.append(binding)
            self._bound.append(_Bound(bucket, memory, bindings))
        self._found = self._state.scan()
        self._copied = self._bindings = [b for each in self._bound for b in each.bindings]
        self._discrete = [
            b for each in self._bound if each.bucket.kind is Kind.DISCRETE for b in each.bindings
        ]
        self.row_entries = [entry for each in self._bound for entry in self._row_entries(each)]
        self.is_on_device = any(
            isinstance(each.memory.values, torch.Tensor) for each in self._bound
        )
        self._steady_flat_buffers, self._outdated = {}, False

    def collect(self) -> None:
        """Bring into the flat buffers whatever does not live there."""
        in_bulk = []
        for binding in self._copied:
            value = self._found[binding.entry.key]
            if binding.entry.is_number:
                binding.view.fill_(value)
                continue
            if value.data_ptr() != binding.view.data_ptr():
                if self._has_device and type(value) in _PLAIN:
                    in_bulk.append((binding.view, value.detach()))
                else:
                    binding.view.copy_(value.detach())
            if value.device == binding.view.device and self._can_reside(binding.entry.key, value):
                value.data = binding.view
                binding.resident, binding.address = value, binding.view.data_ptr()
        self._copied = [binding for binding in self._copied if binding.resident is None]
        if in_bulk:
            copy_all(in_bulk, self._downloads)
            self._downloads.finish()

    def flat_buffers(self, half: int) -> tuple[list[FlatBuffer], list[FlatBuffer]]:
        """The strategy's own weights, and all other shared state, to be staged in that half."""
        if half in self._steady_flat_buffers:
            return self._steady_flat_buffers[half]
        owned: list[FlatBuffer] = []
        others: list[FlatBuffer] = []
        for each in self._bound:
            kind, (values, rows, stage) = each.bucket.kind, each.memory
            if kind not in (Kind.PRIVATE, Kind.ROWS):
                dtype = each.bucket.entries[0].dtype
                made = FlatBuffer(kind, dtype, values, rows, stage[half, 0], self._spans(each))
                (owned if kind is Kind.OWNED else others).append(made)
        if not self._holders and not self._discrete:
            self._steady_flat_buffers[half] = owned, others
        return owned, others

    def stage_private(self, half: int) -> None:
        for bucket, memory, bindings in self._bound:
            if bucket.kind is not Kind.PRIVATE:
                continue
            stage = memory.stage[half, self._workspace.rank]
            if not self.row_entries:
                as_tensor(stage).copy_(as_tensor(memory.values))
                continue
            for each in (each for each in bindings if self._table_of(each.entry) is None):
                each.entry.view(stage, each.offset).copy_(each.view)

    def stage_averages(self, half: int) -> None:
        """Each of a host's workers writes some of them."""
        host = on_this_host(self._workspace.collective)
        pairs, loads = [], [0] * host.size
        for key, places in self._averages.items():
            writer = loads.index(min(loads))
            loads[writer] += places[half].nbytes
            pairs += [(places[half], self._found[key])] if writer == host.rank else []
        copy_all(pairs, self._downloads)
        self._downloads.finish()

    def cut_up(self, owned: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """Flat tensors like the strategy's own, as a tensor for the id of each weight."""
        buckets = (each.bindings for each in self._bound if each.bucket.kind is Kind.OWNED)
        return {
            id(self._found[key]): flat[each.offset // dtype.itemsize :].as_strided(shape, stride)
            for flat, bindings in zip(owned, buckets, strict=True)
            for each in bindings
            for key, dtype, shape, stride, _ in [each.entry]
        }

    def stage_strategy(self, state: Mapping[Key, torch.Tensor], half: int) -> None:
        left = dict(state)
        for bucket, memory in self._workspace.memory.items():
            stage = memory.stage[half]
            for entry, offset in placed(bucket.entries) if bucket.owner == STRATEGY else ():
                view = entry.view(stage[self._workspace.rank], offset)
                self._downloads.add(view, left.pop(entry.key))
        self._downloads.finish()
        for key in (key for key in left if key[0] != AGREED):
            raise ValueError(
                f"The strategy's state_dict has the key {key!r}, which no snapshot would keep. "
                "Make all state in setup, under keys of the form (STRATEGY, name)."
            )

    def publish(self) -> None:
        """Give the agreed values to whatever does not live in the flat buffers."""
        in_bulk = []
        for binding in self._copied:
            key = binding.entry.key
            if self._private_optimizer and key[0] == OPTIMIZER:
                continue
            current = self._found[key]
            # A buffer that was assigned anew may be part of a batch, which must not be written to.
            if key[0] == BUFFER and current is not self._previous.get(key):
                current = self._found[key] = current.detach().clone()
                self._state.put(key, current)
            value: Any = binding.view.item() if binding.entry.is_number else binding.view
            if self._has_device and type(current) in _PLAIN and can_overwrite(current, value):
                in_bulk.append((current.detach(), value))
            else:
                self._state.write(key, current, value)
        if in_bulk:
            copy_all(in_bulk, self._downloads)
            self._downloads.finish()
        for binding in self._discrete:
            self._agreed[binding.entry.key] = _bytes_of(binding.view)
        self._previous = self._found
        if self._holders:
            self._holders = {}
            self.row_entries = [each._replace(holders=None) for each in self.row_entries]

    def _park(self, layout: Layout) -> dict[Key, tuple[torch.Tensor, torch.Tensor]]:
        """Move to the host what will live in a new flat buffer, or the device would hold both."""
        known, parked = set(self._workspace.memory), {}
        new = (
            each for each in layout.buckets if each not in known and each.kind is not Kind.STAGED
        )
        for entry in (each for bucket in new for each in bucket.entries):
            value: Any = self._found.get(entry.key)
            if self._can_reside(entry.key, value) and entry.fits(value) and not value.is_cpu:
                kept = torch.empty_strided(entry.shape, entry.stride, dtype=entry.dtype)
                self._downloads.add(kept, value)
                value.data, parked[entry.key] = value.new_empty(0), (value, kept)
        self._downloads.finish()
        self._bound, self._bindings, self._copied, self.row_entries = [], [], [], []
        self.parameter_flat_buffers, self._steady_flat_buffers = [], {}
        self._workspace.use([each for each in layout.buckets if each in known])
        return parked

    def _row_entries(self, bound: _Bound) -> Iterator[RowEntry]:
        is_private = bound.bucket.kind is Kind.PRIVATE
        halves = bound.memory.stage[:, self._workspace.rank if is_private else 0]
        for each in bound.bindings:
            if (table := self._table_of(each.entry)) is not None:
                staged = tuple(each.entry.view(half, each.offset) for half in halves)
                holders, is_weight = self._holders.get(each.entry.key), each.entry.key == table
                yield RowEntry(table, each.view, staged, holders, is_private, is_weight)

    def _spans(self, bound: _Bound) -> list[Span]:
        rank, everyone = self._workspace.rank, tuple(range(self._workspace.workers))
        if bound.bucket.kind is Kind.DISCRETE:
            return [
                Span(each.offset, each.offset + each.entry.size, (rank,))
                for each in bound.bindings
                if self._holds(each.entry.key)
                and _bytes_of(each.view) != self._agreed.get(each.entry.key)
            ]
        if not self._holders:
            return [Span(0, len(bound.memory.values), everyone)]
        spans = []
        for holders, run in itertools.groupby(
            bound.bindings, lambda each: self._holders.get(each.entry.key, everyone)
        ):
            members = list(run)
            stop = members[-1].offset + members[-1].entry.size
            spans.append(Span(members[0].offset, stop, holders))
        return spans

    def _kind(self, entry: Entry) -> Kind:
        if entry.key[0] == STRATEGY:
            return Kind.PRIVATE
        if is_average(entry.key):
            return Kind.STAGED
        kind = Kind.OWNED if entry.key in self._owned else entry.kind(self._private_optimizer)
        return Kind.ROWS if kind is Kind.CONTINUOUS and self._table_of(entry) else kind

    def _holds(self, key: Key) -> bool:
        return key not in self._holders or self._workspace.rank in self._holders[key]

    def _make_room(self, binding: _Binding) -> None:
        key, view = binding.entry.key, binding.view
        is_moment = key[0] == OPTIMIZER and view.ndim and not view.is_cpu
        if is_moment and view.device == self._state.device_of(key):
            return self._state.put(key, view.zero_().data)
        zeros = torch.zeros_like(view)
        self._state.write(
            key, self._found.get(key), zeros.item() if binding.entry.is_number else zeros
        )

    def _can_reside(self, key: Key, value: Any) -> bool:
        # Buffers stay outside, as modules reassign and resize them; so do views of other tensors.
        return (
            key[0] != BUFFER
            and type(value) in _PLAIN
            and base_of(value) is None
            and id(value) not in self._aliased
        )

    def _evict(self, binding: _Binding, successor: Any) -> None:
        """The user re-pointed a resident. Neither tensor may see the flat buffer being refilled."""
        for tensor in (binding.resident, successor):
            if isinstance(tensor, torch.Tensor):
                tensor.data = tensor.data.clone()
        binding.resident = None


def _is_at(tensor: torch.Tensor, binding: _Binding) -> bool:
    return tensor.data_ptr() == binding.address and tensor.shape == binding.entry.shape


def _is_discrete(key: Key, value: Any) -> bool:
    return Entry.of(key, value).kind(private_optimizer=False) is Kind.DISCRETE


def _bytes_of(value: Any) -> bytes:
    return tensor_bytes(torch.as_tensor(value)).tobytes()
