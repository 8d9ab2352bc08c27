"""A worker's copy of the trained state, laid out in flat buffers."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from paralleltrain.serialization.wire import tensor_bytes
from paralleltrain.state.layout import Bucket, Entry, Layout, RowEntry, as_tensor, placed
from paralleltrain.state.model_state import BUFFER, OPTIMIZER, PARAMETER, RULE, Key, ModelState
from paralleltrain.sync.flat_buffers import FlatBuffer, Kind, Span
from paralleltrain.transport.peers import synchronize
from paralleltrain.worker.frozen import FrozenTensors
from paralleltrain.worker.workspace import Memory, Workspace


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
        ruled: Container[Key],
        private_optimizer: bool,
        table_of: Callable[[Entry], Key | None],
    ) -> None:
        self._table_of = table_of
        self._ruled = ruled
        self._private_optimizer = private_optimizer
        self._state = state
        self._workspace = workspace
        self._aliased = {id(tensor): tensor for tensor in aliased}
        self._found = self._previous = state.scan()
        self._frozen = FrozenTensors(self._found)
        self._bound: list[_Bound] = []
        self._bindings: list[_Binding] = []
        self._loose: list[_Binding] = []
        self._discrete: list[_Binding] = []
        #: By half, while their spans cannot change.
        self._steady_flat_buffers: dict[int, list[FlatBuffer]] = {}
        self.is_on_device = False
        self._holders: dict[Key, tuple[int, ...]] = {}
        self._outdated = True
        #: The flat buffers that hold parameters, as flat tensors.
        self.parameter_flat_buffers: list[torch.Tensor] = []
        #: What is exchanged and staged row by row, and not with its flat buffer.
        self.row_entries: list[RowEntry] = []
        self._agreed: dict[Key, bytes] = {}
        for key, value in self._found.items():
            if key in self._frozen:
                continue
            if Entry.of(key, value).kind(private_optimizer=False) is Kind.DISCRETE:
                self._agreed[key] = _bytes_of(value)
            if not self._can_reside(key, value):
                continue
            if not value.is_cpu and value.untyped_storage().nbytes() > value.nbytes:
                self._aliased[id(value)] = value  # As cuDNN wants a recurrent layer's weights.
            elif value.is_cpu and not table_of(Entry.of(key, value)):
                # Out of the object, whose written pages would stay with this worker for good.
                value.data = value.data.clone()

    def audit(self) -> bool:
        """Read the frozen tensors for unannounced writes, and return whether there were any."""
        thawed = self._frozen.thaw_changed(self._state.scan(), thorough=True)
        self._outdated |= thawed
        return thawed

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

    def take_up(self, values: Mapping[Key, Any], changed: Container[Key]) -> None:
        """Before the first step, become what `unfrozen` returned."""
        current = self._state.scan()
        for key in current.keys() - values.keys():
            if key[0] == OPTIMIZER:
                self._state.remove(key)
        for key, value in values.items():
            if key[0] in (PARAMETER, BUFFER, OPTIMIZER):
                self._state.write(key, current.get(key), value)
        self._agreed = {
            key: _bytes_of(values[key])
            for key in self._agreed
            if key in values and key not in changed
        }

    def needs_layout(self) -> bool:
        """Look at the state again, and return whether something has come, gone or changed shape."""
        found = self._found = self._state.scan()
        outdated = self._frozen.thaw_changed(found, thorough=False)
        outdated |= len(found) != len(self._bindings) + len(self._frozen)
        self._loose = []
        for binding in self._bindings:
            value = found.get(binding.entry.key)
            if binding.resident is not None:
                if _is_at(binding.resident, binding) and value is binding.resident:
                    continue
                self._evict(binding, value)
            outdated |= not binding.entry.fits(value)
            self._loose.append(binding)
        self._outdated |= outdated
        return self._outdated

    def manifest(self, rule_entries: Iterable[Entry]) -> list[Any]:
        entries = [*itertools.starmap(Entry.of, self._found.items()), *rule_entries]
        return [
            [each.to_wire(), int(self._kind(each)), each.key in self._frozen] for each in entries
        ]

    def adopt(self, layout: Layout) -> None:
        """Bind the state to a new layout, and make room for what only other workers have."""
        self._workspace.use(layout.buckets)
        self._holders = dict(layout.holders)
        self._bound, self.parameter_flat_buffers = [], []
        for bucket, memory in self._workspace.memory.items():
            if bucket.owner == RULE:
                continue
            if bucket.owner == PARAMETER and bucket.kind not in (Kind.DISCRETE, Kind.ROWS):
                flat = as_tensor(memory.values).view(bucket.entries[0].dtype)
                self.parameter_flat_buffers.append(flat)
            bindings = []
            for entry, offset in placed(bucket.entries):
                binding = _Binding(entry, offset, entry.view(memory.values, offset))
                self._frozen.thaw(entry.key)
                if entry.key in self._holders:
                    self._agreed.pop(entry.key, None)
                if not self._holds(entry.key):
                    if bucket.kind is Kind.PRIVATE:
                        continue
                    self._make_room(binding)
                bindings.append(binding)
            self._bound.append(_Bound(bucket, memory, bindings))
        self._found = self._state.scan()
        self._loose = self._bindings = [b for each in self._bound for b in each.bindings]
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
        for binding in self._loose:
            value = self._found[binding.entry.key]
            if binding.entry.is_number:
                binding.view.fill_(value)
                continue
            if value.data_ptr() != binding.view.data_ptr():
                binding.view.copy_(value.detach())
            if value.device == binding.view.device and self._can_reside(binding.entry.key, value):
                value.data = binding.view
                binding.resident, binding.address = value, binding.view.data_ptr()
        self._loose = [binding for binding in self._loose if binding.resident is None]
        if self._workspace.device is not None:
            synchronize([self._workspace.device])

    def flat_buffers(self, half: int) -> list[FlatBuffer]:
        """All state that is not private, to be staged in that half."""
        if half in self._steady_flat_buffers:
            return self._steady_flat_buffers[half]
        flat_buffers = []
        for each in self._bound:
            kind, (values, rows, stage) = each.bucket.kind, each.memory
            if kind not in (Kind.PRIVATE, Kind.ROWS):
                dtype = each.bucket.entries[0].dtype
                flat_buffers.append(
                    FlatBuffer(kind, dtype, values, rows, stage[half, 0], self._spans(each))
                )
        if not self._holders and not self._discrete:
            self._steady_flat_buffers[half] = flat_buffers
        return flat_buffers

    def ruled_entries(self) -> set[tuple[Entry, ...]]:
        return {each.bucket.entries for each in self._bound if each.bucket.kind is Kind.RULED}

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

    def rule_stage(self, half: int) -> dict[Key, torch.Tensor]:
        """Where this worker stages its rule's state."""
        return {
            entry.key: entry.view(memory.stage[half, self._workspace.rank], offset)
            for bucket, memory in self._workspace.memory.items()
            if bucket.owner == RULE
            for entry, offset in placed(bucket.entries)
        }

    def publish(self) -> None:
        """Give the agreed values to whatever does not live in the flat buffers."""
        for binding in self._loose:
            key = binding.entry.key
            if self._private_optimizer and key[0] == OPTIMIZER:
                continue
            current = self._found[key]
            # A buffer that was assigned anew may be part of a batch, which must not be written to.
            if key[0] == BUFFER and current is not self._previous.get(key):
                current = self._found[key] = current.detach().clone()
                self._state.put(key, current)
            value = binding.view.item() if binding.entry.is_number else binding.view
            self._state.write(key, current, value)
        for binding in self._discrete:
            self._agreed[binding.entry.key] = _bytes_of(binding.view)
        self._previous = self._found
        if self._holders:
            self._holders = {}
            self.row_entries = [each._replace(holders=None) for each in self.row_entries]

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
        if entry.key[0] == RULE:
            return Kind.PRIVATE
        kind = Kind.RULED if entry.key in self._ruled else entry.kind(self._private_optimizer)
        return Kind.ROWS if kind is Kind.CONTINUOUS and self._table_of(entry) else kind

    def _holds(self, key: Key) -> bool:
        return key not in self._holders or self._workspace.rank in self._holders[key]

    def _make_room(self, binding: _Binding) -> None:
        key, zeros = binding.entry.key, torch.zeros_like(binding.view)
        self._state.write(
            key, self._found.get(key), zeros.item() if binding.entry.is_number else zeros
        )

    def _can_reside(self, key: Key, value: Any) -> bool:
        # Buffers stay outside, as modules reassign and resize them; so do views of other tensors.
        return (
            key[0] != BUFFER
            and type(value) in (torch.Tensor, nn.Parameter)
            and value._base is None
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


def _bytes_of(value: Any) -> bytes:
    return tensor_bytes(torch.as_tensor(value)).tobytes()
