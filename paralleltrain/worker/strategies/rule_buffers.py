"""The flat tensors that a sync rule works on, and their way to and from the snapshot store."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from paralleltrain.serialization import wire
from paralleltrain.serialization.tensors import count_not_finite
from paralleltrain.state.layout import Entry, as_tensor, flat_buffer_size, placed
from paralleltrain.state.model_state import AGREED, LOCAL, RULE, Key
from paralleltrain.state.per_worker import decode_notes, encode_notes
from paralleltrain.sync.flat_buffers import FlatBuffer
from paralleltrain.sync.rule import SyncRule


class RuleBuffers:
    """The trained parameters of one dtype, with their agreed values and the rule's state.

    On the snapshot store the state is cut up by parameter, so that it outlasts a change in which
    parameters are trained. `(RULE, name, *parameter's key)` is a part of a buffer, or of the
    replica if `name` is LOCAL; `(RULE, dtype's name)` holds all other values, encoded. An
    open round also has `(AGREED, *parameter's key)`.
    """

    def __init__(
        self,
        parameters: Mapping[Key, torch.Tensor],
        rule: SyncRule,
        saved: Mapping[Key, torch.Tensor],
        device: torch.device,
    ) -> None:
        self._device = device
        self._rule_name = type(rule).__name__
        self.entries = tuple(Entry.of(key, each) for key, each in parameters.items())
        self._dtype = self.entries[0].dtype
        # Sixteen bits would round most of what a rule does away.
        self._wide = torch.promote_types(self._dtype, torch.float32)
        self._places = {
            entry.key: (entry, offset // self._dtype.itemsize)
            for entry, offset in placed(self.entries)
        }
        self._notes_key = (RULE, wire.dtype_name(self._dtype))
        self.agreed = self._zeros()
        self._buffers = {name: self._zeros() for name in rule.buffers}
        self.state: dict[str, Any] = dict(self._buffers)
        if (notes := saved.get(self._notes_key)) is not None:
            self.state |= decode_notes(notes)
        for key, parameter in parameters.items():
            self._part(self.agreed, key).copy_(saved.get((AGREED, *key), parameter.detach()))
            for name, target in {LOCAL: parameter.detach(), **self.buffers_of(key)}.items():
                if (value := saved.get((RULE, name, *key))) is not None:
                    target.copy_(value)

    def buffers_of(self, key: Key) -> dict[str, torch.Tensor]:
        return {name: self._part(flat, key) for name, flat in self._buffers.items()}

    def widened(self, key: Key, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` in the device, dtype and layout of the parameter's buffers; itself if it is."""
        like = self._part(self.agreed, key)
        is_alike = (tensor.dtype, tensor.stride()) == (like.dtype, like.stride())
        if is_alike and tensor.device == like.device:
            return tensor
        return like.new_empty_strided(like.shape, like.stride()).copy_(tensor)

    def replica(self, flat_buffer: FlatBuffer) -> torch.Tensor:
        """The replica, for the rule to change."""
        return self._as_numbers(flat_buffer.values).to(self.agreed.dtype)

    def write_back(self, flat_buffer: FlatBuffer, local: torch.Tensor) -> None:
        for name, flat in self._buffers.items():
            if self.state.get(name) is not flat:
                raise TypeError(
                    f"{self._rule_name} replaced its buffer {name!r}. Change it in place."
                )
        if self._dtype != self._wide:
            self._as_numbers(flat_buffer.values).copy_(local)
            self.agreed.copy_(self.agreed.to(self._dtype.to_real()))

    def stage_agreed(self, flat_buffer: FlatBuffer, rank: int, workers: int) -> None:
        share = self.agreed.tensor_split(workers)[rank]
        if count_not_finite(share):
            raise FloatingPointError(f"{self._rule_name} made weights that are not finite.")
        self._as_numbers(flat_buffer.staged).tensor_split(workers)[rank].copy_(share)

    def private_state(self, local: torch.Tensor) -> Iterator[tuple[Key, torch.Tensor]]:
        for name, flat in {LOCAL: local, **self._buffers}.items():
            for key in self._places:
                yield (RULE, name, *key), self._part(flat, key)
        yield self._notes_key, self._notes()

    def state_beside_replica(self) -> dict[Key, torch.Tensor]:
        state = {key: value for key, value in self.private_state(self.agreed) if key[1] != LOCAL}
        return state | {(AGREED, *key): self._part(self.agreed, key) for key in self._places}

    def private_entries(self) -> list[Entry]:
        return [Entry.of(key, value) for key, value in self.private_state(self.agreed)]

    def _notes(self) -> torch.Tensor:
        return encode_notes({k: value for k, value in self.state.items() if k not in self._buffers})

    def _zeros(self) -> torch.Tensor:
        count = flat_buffer_size(self.entries) // self._dtype.itemsize
        return torch.zeros(count, dtype=self._wide, device=self._device).view(self._wide.to_real())

    def _as_numbers(self, data: np.ndarray | torch.Tensor) -> torch.Tensor:
        return as_tensor(data).view(self._dtype.to_real())

    def _part(self, flat: torch.Tensor, key: Key) -> torch.Tensor:
        entry, offset = self._places[key]
        return flat.view(self._wide)[offset:].as_strided(entry.shape, entry.stride)
