"""A position in the data, which another process can find again by reading up to it."""

import contextlib
import random
import zlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from paralleltrain.compat.dataloader import drop_workers, has_started_workers
from paralleltrain.compat.openmp import on_one_thread
from paralleltrain.input import probing
from paralleltrain.input.batches import leaves_of, parts_of, rebuild
from paralleltrain.input.indices import Fetcher
from paralleltrain.input.loaders import owners_in
from paralleltrain.input.references import References
from paralleltrain.input.seeds import PrivateRandom
from paralleltrain.serialization.records import record_fields
from paralleltrain.serialization.tensors import is_dense, tensor_bytes

#: A class may name more of its own in `_pass_counters`.
_COUNTERS = ("epoch", "_epoch")
_STORED_NAMES = ("seed", "position", "batches", "samples", "length", "first_batch", "tickets")
#: Begins the path of a number that loading has been seen to move.
_LOADING = "loading "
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
    #: For index lists, `content_checksums`. Earlier checkpoints lack this and the next.
    content: list[int | None] | None = None
    #: The batches that a stream has given, and that have not been trained.
    buffer: Sequence[Any] = ()

    def stored(self) -> dict[str, Any]:
        """As checkpoints hold it."""
        return dict(zip((*_STORED_NAMES, "content", "buffer"), self, strict=True))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "DataPosition":
        own: list[Any] = [stored[name] for name in _STORED_NAMES]
        return cls._make([*own, stored.get("content"), stored.get("buffer", ())])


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


def content_checksums(loader: Any, indices: list[Any]) -> list[int | None]:
    """The data set's length, and a checksum of each part of this batch, unless that varies."""
    fetcher, found = Fetcher(loader.dataset, loader.collate_fn), []
    for seed in (0, 1) if fetcher.may_be_probed else ():
        with PrivateRandom(seed), on_one_thread(), contextlib.suppress(Exception):
            found.append(list(map(batch_checksum, leaves_of(fetcher(indices)))))
    length = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
    pairs = zip(*found, strict=False) if len(found) == 2 else ()
    return [length, *(one if one == other else None for one, other in pairs)]


def are_alike(one: Sequence[int | None], other: Sequence[int | None]) -> bool:
    return all(a == b or None in (a, b) for a, b in zip(one, other, strict=False))


def storable_batch(batch: Any) -> Any:
    """In lists, tuples and dicts alone."""
    if (parts := parts_of(batch)) is None:
        return batch
    plain = {key: storable_batch(part) for key, part in parts.items()}
    if isinstance(batch, list | tuple) and record_fields(batch) is None:
        return (list if isinstance(batch, list) else tuple)(plain.values())
    return plain


def is_storable(batch: Any) -> bool:
    kinds = (np.ndarray, np.generic)
    return all(
        type(leaf) in (type(None), bool, int, float, str, bytes)
        or is_dense(leaf)
        or (isinstance(leaf, kinds) and leaf.dtype.kind in "biufc")
        for leaf in leaves_of(batch)
    )


def shaped_like(like: Any, stored: Any) -> Any:
    """What `storable_batch` gave, in the containers that another batch has."""
    parts, own = parts_of(like), parts_of(stored)
    if parts is None or own is None or parts.keys() != own.keys():
        return stored
    return rebuild(like, {key: shaped_like(parts[key], own[key]) for key in own})


def order_state(data: Any) -> dict[str, Any]:
    """The data's own generators and counters, which with the seed decide the next pass."""
    state = {path: _state_of(value) for path, _, _, value in _deciding(data)}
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
    probing.note_moving(data, (k.removeprefix(_LOADING) for k in state if k.startswith(_LOADING)))
    for path, owner, name, value in _deciding(data):
        if type(saved := state.get(path)) is not type(_state_of(value)):
            continue
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = state[path]
        elif isinstance(value, random.Random):
            value.setstate(state[path])
        elif isinstance(value, int | float):
            vars(owner)[name] = saved
        else:
            value.set_state(saved)


def _state_of(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    return value.getstate() if isinstance(value, random.Random) else value


def _deciding(data: Any) -> Iterator[tuple[str, Any, str, Any]]:
    """Each generator and counter with its path, and a counter also with its owner and name."""
    references, found = References({"data": data}), set()
    generators = probing.own_generators(references)
    for path, owner in owners_in(data):
        counters = _COUNTERS + getattr(type(owner), "_pass_counters", ())
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            is_generator = any(value is each for _, each in generators)
            if is_generator or (type(value) is int and name in counters):
                found.add(id(value))
                yield f"{path}.{name}".lstrip("."), owner, name, value
    yield from ((path, None, "", each) for path, each in generators if id(each) not in found)
    moving = probing.moving_paths(data)
    for path, owner in probing.references_of(data).objects.values() if moving else ():
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if type(value) in (int, float) and f"{path}.{name}" in moving:
                yield f"{_LOADING}{path}.{name}", owner, name, value
