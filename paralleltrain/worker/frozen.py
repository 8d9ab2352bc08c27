"""Tensors that training is not expected to change, and so are never exchanged unless it does."""

from collections.abc import Mapping
from typing import Any

import torch

from paralleltrain.serialization.pickling import SHARED_BUFFER_BYTES
from paralleltrain.serialization.tensors import quick_checksum
from paralleltrain.state.model_state import BUFFER, PARAMETER, Key


class FrozenTensors:
    """Watches parameters without gradients, and large buffers such as masks and position tables.

    One that does change, like a moving average of the weights, thaws: it leaves this set, and
    is averaged from that round on.
    """

    def __init__(self, found: Mapping[Key, Any]) -> None:
        self._watched = {
            key: (tensor, _marks(tensor), quick_checksum(tensor))
            for key, tensor in found.items()
            if (key[0] == PARAMETER and not tensor.requires_grad)
            or (key[0] == BUFFER and tensor.nbytes >= SHARED_BUFFER_BYTES)
        }

    def __contains__(self, key: Key) -> bool:
        return key in self._watched

    def __len__(self) -> int:
        return len(self._watched)

    def thaw(self, key: Key) -> None:
        self._watched.pop(key, None)

    def thaw_changed(self, found: Mapping[Key, Any], thorough: bool) -> bool:
        """Whether any thawed. Only a `thorough` look reads values, and sees writes to `.data`."""
        changed = [
            key
            for key, (tensor, marks, before) in self._watched.items()
            if _marks(tensor) != marks
            or (thorough and quick_checksum(tensor) != before)
            or found.get(key) is not tensor
        ]
        for key in changed:
            self.thaw(key)
        return bool(changed)


def _marks(tensor: torch.Tensor) -> tuple[int, int, bool]:
    return tensor.data_ptr(), tensor._version, tensor.requires_grad
