"""The flat tensors that a sync rule works on."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from paralleltrain.serialization.tensors import count_not_finite, dtype_name
from paralleltrain.state.layout import Entry, as_tensor, flat_buffer_size, placed
from paralleltrain.state.model_state import AGREED, REPLICA, STRATEGY, Key
from paralleltrain.state.strategy_state import decode_notes, encode_notes
from paralleltrain.sync.flat_buffers import FlatBuffer
from paralleltrain.sync.rule import SyncRule


class RuleBuffers:
    """The trained parameters of one dtype, with their agreed values and the rule's state.

    `state_dict` cuts them up by parameter, so that the state outlasts a change in which parameters
    are trained. `tables` has the ids of embeddings' weights.
    """

    def __init__(
        self,
        parameters: Mapping[Key, torch.Tensor],
        rule: SyncRule,
        saved: Mapping[Key, torch.Tensor],
        device: torch.device,
        tables: Collection[int],
    ) -> None:
        self._device = device
        self._rule_name = type(rule).__name__
        self._parameters = parameters
        self._entries = tuple(Entry.of(key, each) for key, each in parameters.items())
        self._dtype = self._entries[0].dtype
        # Sixteen bits would round most of what a rule does away.
        self._wide = torch.promote_types(self._dtype, torch.float32)
        self._places = {
            entry.key: (entry, offset // self._dtype.itemsize)
            for entry, offset in placed(self._entries)
        }
        parts = 2 if self._dtype.is_complex else 1
        #: Where each parameter lies in the flat tensors.
        self.slices = tuple(
            slice(parts * offset, parts * (offset + parameters[key].numel()))
            for key, (_, offset) in self._places.items()
        )
        self.rows = tuple(
            1 if id(parameters[each.key]) in tables else _rows_of(each) for each in self._entries
        )
        self._notes_key = (STRATEGY, dtype_name(self._dtype))
        self.agreed = self._zeros()
        self._buffers = {name: self._zeros() for name in rule.buffers}
        self.state: dict[str, Any] = dict(self._buffers)
        if (notes := saved.get(self._notes_key)) is not None:
            self.state |= decode_notes(notes)
        for key, parameter in parameters.items():
            self._part(self.agreed, key).copy_(saved.get((AGREED, *key), parameter.detach()))
            for name, target in {REPLICA: parameter.detach(), **self.buffers_of(key)}.items():
                if (value := saved.get((STRATEGY, name, *key))) is not None:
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

    def checked_agreed(self, rank: int, workers: int) -> torch.Tensor:
        """The agreed values as the parameters' kind of number. Each worker checks its share."""
        if count_not_finite(self.agreed.tensor_split(workers)[rank]):
            raise FloatingPointError(f"{self._rule_name} made weights that are not finite.")
        return self.agreed.view(self._wide)

    def state_dict(self) -> dict[Key, torch.Tensor]:
        state = {
            (STRATEGY, REPLICA, *key): each.detach().to(self._wide)
            for key, each in self._parameters.items()
        }
        for name, flat in self._buffers.items():
            state |= {(STRATEGY, name, *key): self._part(flat, key) for key in self._places}
        small = {name: value for name, value in self.state.items() if name not in self._buffers}
        state[self._notes_key] = encode_notes(small)
        return state | {(AGREED, *key): self._part(self.agreed, key) for key in self._places}

    def _zeros(self) -> torch.Tensor:
        count = flat_buffer_size(self._entries) // self._dtype.itemsize
        return torch.zeros(count, dtype=self._wide, device=self._device).view(self._wide.to_real())

    def _as_numbers(self, data: np.ndarray | torch.Tensor) -> torch.Tensor:
        return as_tensor(data).view(self._dtype.to_real())

    def _part(self, flat: torch.Tensor, key: Key) -> torch.Tensor:
        entry, offset = self._places[key]
        return flat.view(self._wide)[offset:].as_strided(entry.shape, entry.stride)


def _rows_of(entry: Entry) -> int:
    """The length of the dimension that is outermost in memory."""
    dimensions = zip(entry.stride, entry.shape, strict=True)
    return max(((stride, size) for stride, size in dimensions if size > 1), default=(1, 1))[1]
