"""The parts of a loader, and making those that shard by rank give all of the data."""

import contextlib
import os
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from paralleltrain.errors import DataError
from paralleltrain.input.references import References

_LINKS = ("sampler", "batch_sampler", "dataset")
_WORLD_SIZES = ("num_replicas", "world_size")
_ABSENT = object()


def owners_in(data: Any) -> Iterator[tuple[str, Any]]:
    """The data, and the samplers and data sets in it, each once and with its path."""
    waiting, seen = [("", data)], set()
    while waiting:
        path, owner = waiting.pop(0)
        if id(owner) in seen:
            continue
        seen.add(id(owner))
        yield path, owner
        own = getattr(owner, "__dict__", {})
        parts = [(name, own[name]) for name in _LINKS if own.get(name) is not None]
        parts += [(name, each) for name, each in own.items() if isinstance(each, DataLoader)]
        if type(own.get("datasets")) is list:
            parts += [(f"datasets.{number}", each) for number, each in enumerate(own["datasets"])]
        waiting += [(f"{path}.{name}".lstrip("."), each) for name, each in parts]


class OnlyRank:
    """Within this context, the data takes its process for the only one of its job.

    The driver shares the batches out itself, so a rank's shard would be all that is trained.
    """

    def __init__(self, data: Any) -> None:
        parts = References({"data": data}).objects.values()
        self._changes: list[tuple[MutableMapping[str, Any], dict[str, Any]]] = [
            (vars(owner), values) for _, owner in parts if (values := _unsharded(owner))
        ]
        in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        if in_group or os.environ.get("WORLD_SIZE", "1") != "1":
            self._changes.append((os.environ, {"RANK": "0", "WORLD_SIZE": "1"}))
        self._before: list[dict[str, Any]] = []

    def __enter__(self) -> None:
        self._before = [{n: held.get(n, _ABSENT) for n in new} for held, new in self._changes]
        for held, values in self._changes:
            held.update(values)

    def __exit__(self, *_: object) -> None:
        for (held, _values), before in zip(self._changes, self._before, strict=True):
            held.update({name: each for name, each in before.items() if each is not _ABSENT})
            for name in (name for name, each in before.items() if each is _ABSENT):
                del held[name]


def _unsharded(owner: Any) -> dict[str, int]:
    """The attributes that a DistributedSampler, or anything like one, would have on one rank."""
    own = getattr(owner, "__dict__", {}) if hasattr(type(owner), "__iter__") else {}
    numbers = {name: value for name, value in own.items() if type(value) is int}
    sizes = [name for name in _WORLD_SIZES if numbers.get(name, 1) > 1]
    if not sizes or "rank" not in numbers:
        return {}
    ranks, found = numbers[sizes[0]], {"rank": 0, **dict.fromkeys(sizes, 1)}
    whole = {n: value * ranks for n, value in numbers.items() if n.endswith("samples")}
    if "total_size" not in numbers:
        return found
    whole["total_size"] = numbers["total_size"]
    # Without the samples that were added or dropped to make the shards equal.
    with contextlib.suppress(TypeError, KeyError):
        length = len(own["dataset"])
        whole = {name: length if abs(n - length) < ranks else n for name, n in whole.items()}
    return found | whole


def check_rows_are_batches(data: Any, name: str = "data") -> None:
    """Refuse a Hugging Face data set whose rows are single samples."""
    is_table = any(kind.__module__.partition(".")[0] == "datasets" for kind in type(data).__mro__)
    if not is_table or isinstance(data, Iterator | DataLoader):
        return
    row = next(iter(data), None)
    depths = {key: _depth(each) for key, each in row.items()} if isinstance(row, Mapping) else {}
    if 0 in depths.values() or depths.get("input_ids") == 1:
        raise DataError(
            f"{name} is a Hugging Face data set of single samples, and each would be taken for a "
            "batch. Pass DataLoader(dataset.with_format('torch'), batch_size=32), or if you "
            "have a Trainer, its get_train_dataloader()."
        )


def _depth(value: Any) -> int:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim
    if isinstance(value, Mapping):
        return min(map(_depth, value.values()), default=0)
    return 1 + (_depth(value[0]) if value else 0) if isinstance(value, list) else 0
