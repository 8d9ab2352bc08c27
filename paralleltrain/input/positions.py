"""A position in the data, which another process can find again by reading up to it."""

import random
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from paralleltrain.compat.dataloader import drop_workers, has_started_workers
from paralleltrain.input.batches import leaves_of
from paralleltrain.input.seeds import PrivateRandom
from paralleltrain.serialization.tensors import is_dense, tensor_bytes

_OWNERS = ("", "sampler", "batch_sampler", "batch_sampler.sampler", "dataset")
#: A class may name more of its own in `_pass_counters`.
_COUNTERS = ("epoch", "_epoch")
_STORED_NAMES = ("seed", "position", "batches", "samples", "length", "first_batch", "tickets")
_RUNNING = "loader processes are running"


class DataPosition(NamedTuple):
    seed: int
    #: The batches trained in this pass.
    position: int
    #: The data's batches that are trained whole, and the samples that are cut off the next.
    batches: int
    samples: int
    #: What tells a replay from other data: the length, and a checksum of the first batch.
    length: int | None
    first_batch: int | None
    index_lists: bool

    def stored(self) -> dict[str, Any]:
        """As checkpoints hold it."""
        return dict(zip(_STORED_NAMES, self, strict=True))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "DataPosition":
        return cls(*(stored[name] for name in _STORED_NAMES))


def batch_checksum(batch: Any) -> int:
    """Of the tensors, arrays, numbers and strings in it. A pickle's bytes would vary."""
    checksum = 0
    for leaf in leaves_of(batch):
        if is_dense(leaf):
            checksum = zlib.crc32(tensor_bytes(leaf).data, checksum)
        elif isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
            checksum = zlib.crc32(leaf.tobytes(), checksum)
        elif isinstance(leaf, int | float | str | bytes):
            checksum = zlib.crc32(ascii(leaf).encode(), checksum)
    return checksum


def order_state(data: Any) -> dict[str, Any]:
    """The data's own generators and counters, which with the seed decide the next pass."""
    state: dict[str, Any] = {}
    for path, owner, name, value in _attributes(data):
        if isinstance(value, torch.Generator):
            state[path] = value.get_state()
        elif isinstance(value, np.random.Generator):
            state[path] = value.bit_generator.state
        elif isinstance(value, np.random.RandomState):
            state[path] = value.get_state(legacy=False)
        elif type(value) is random.Random:
            state[path] = value.getstate()
        elif type(value) is int and name in _COUNTERS + getattr(type(owner), "_pass_counters", ()):
            state[path] = value
    if isinstance(data, DataLoader) and data.persistent_workers:
        state[_RUNNING] = has_started_workers(data)
    return state


def set_order_state(data: Any, state: Mapping[str, Any]) -> None:
    # Starting persistent workers takes a draw that their later passes do not.
    if isinstance(data, DataLoader) and data.persistent_workers:
        if not state.get(_RUNNING):
            drop_workers(data)
        elif not has_started_workers(data):
            with PrivateRandom(0):
                iter(data)
    own = order_state(data)
    for path, owner, name, value in _attributes(data):
        if path not in own or type(saved := state.get(path)) is not type(own[path]):
            continue
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = state[path]
        elif isinstance(value, random.Random):
            value.setstate(state[path])
        elif type(value) is int:
            vars(owner)[name] = saved
        else:
            value.set_state(saved)


def _attributes(data: Any) -> Iterator[tuple[str, Any, str, Any]]:
    for path in _OWNERS if isinstance(data, DataLoader) else _OWNERS[:1]:
        owner = data
        for step in filter(None, path.split(".")):
            owner = getattr(owner, step, None)
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            yield f"{path}.{name}".lstrip("."), owner, name, value
