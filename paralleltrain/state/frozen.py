"""Tensors that training is not expected to change, and so are never exchanged unless it does."""

from collections.abc import Mapping
from typing import Any

import torch

from paralleltrain.compat.tensor_internals import write_count
from paralleltrain.job import ema
from paralleltrain.serialization.pickling import SHARED_BUFFER_BYTES
from paralleltrain.serialization.tensors import quick_checksums
from paralleltrain.state.model_state import BUFFER, PARAMETER, Key


def is_average(key: Key) -> bool:
    """Whether it belongs to the Builder's `ema`."""
    return key[0] == PARAMETER and key[2].startswith(ema.PREFIX)


def is_frozen(key: Key, value: Any) -> bool:
    """Parameters without gradients, and large buffers such as masks and position tables."""
    if key[0] == PARAMETER:
        return not value.requires_grad and not is_average(key)
    return key[0] == BUFFER and value.nbytes >= SHARED_BUFFER_BYTES


class FrozenTensors:
    """Watches them on a worker.

    One that does change, like a moving average of the weights, is unfrozen: it leaves this set,
    and is averaged from that round on.
    """

    def __init__(self, found: Mapping[Key, Any]) -> None:
        frozen = {key: each for key, each in found.items() if is_frozen(key, each)}
        sums = quick_checksums(frozen.values())
        self._watched = {
            key: (tensor, _signature(tensor), checksum)
            for (key, tensor), checksum in zip(frozen.items(), sums, strict=True)
        }

    def __contains__(self, key: Key) -> bool:
        return key in self._watched

    def __len__(self) -> int:
        return len(self._watched)

    def unfreeze(self, key: Key) -> None:
        self._watched.pop(key, None)

    def unfreeze_changed(self, found: Mapping[Key, Any], thorough: bool) -> bool:
        """Whether any had. Only a `thorough` look reads values, and sees writes to `.data`."""
        now = {}
        if thorough:
            sums = quick_checksums(tensor for tensor, _, _ in self._watched.values())
            now = dict(zip(self._watched, sums, strict=True))
        changed = [
            key
            for key, (tensor, signature, before) in self._watched.items()
            if _signature(tensor) != signature
            or (thorough and now[key] != before)
            or found.get(key) is not tensor
        ]
        for key in changed:
            self.unfreeze(key)
        return bool(changed)


def _signature(tensor: torch.Tensor) -> tuple[int, int, bool]:
    return tensor.data_ptr(), write_count(tensor), tensor.requires_grad
