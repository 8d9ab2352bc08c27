"""The forms that a batch takes: mapping over, counting, cutting and moving any of them.

torch's pytree is not used, as it takes dataclasses and mappings such as UserDict for leaves.
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from paralleltrain.errors import DataError
from paralleltrain.serialization.records import record_attributes, record_fields
from paralleltrain.serialization.tensors import is_dense
from paralleltrain.system.streams import has_streams, upload

ARRAYS = (torch.Tensor, np.ndarray)


class Loaded(NamedTuple):
    """A batch as the data gave it, in place of its indices or its pickle."""

    batch: Any
    #: How many of a data set's items were collated into it, if that is known.
    indices: int | None = None


class Collated(NamedTuple):
    """The pickle of a batch that the driver has made of so many of a data set's items."""

    pickled: bytes
    indices: int


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """A container's parts by key or position; None for anything else."""
    if isinstance(value, (*ARRAYS, PackedSequence)):
        return None
    if type(value) in (list, tuple):  # The usual batch, ahead of the slower tests.
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    if (fields := record_fields(value)) is not None:
        # A tensor that its constructor has derived, such as a mask, is cut and moved with the rest.
        others = {} if isinstance(value, tuple) else record_attributes(value)
        return fields | {name: each for name, each in others.items() if isinstance(each, ARRAYS)}
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def rebuild(like: Any, parts: dict[Any, Any]) -> Any:
    """A container of the same type as `like`, holding `parts`."""
    if dataclasses.is_dataclass(like) and not isinstance(like, Mapping):
        # Its constructor would apply `__post_init__` a second time.
        rebuilt: Any = copy.copy(like)
        for name, part in parts.items():
            object.__setattr__(rebuilt, name, part)
        return rebuilt
    if record_fields(like) is not None:
        return type(like)(**parts)
    if isinstance(like, MutableMapping):
        rebuilt = copy.copy(like)
        if getattr(like, "__dict__", None) is like:  # A dict whose keys are its attributes.
            rebuilt.__dict__ = rebuilt
        elif not isinstance(like, dict):  # The copy must not write to the original's store.
            stores = getattr(rebuilt, "__dict__", {})
            stores |= {name: copy.copy(v) for name, v in stores.items() if isinstance(v, dict)}
        rebuilt.update(parts)
        return rebuilt
    return parts if isinstance(like, Mapping) else type(like)(parts.values())


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """A container in which no leaf changes is returned as it is."""
    parts = parts_of(value)
    if parts is None:
        return function(value)
    mapped = {key: map_leaves(function, part) for key, part in parts.items()}
    return value if all(mapped[key] is parts[key] for key in mapped) else rebuild(value, mapped)


def leaves_of(value: Any) -> Iterator[Any]:
    if (parts := parts_of(value)) is None:
        yield value
    else:
        for part in parts.values():
            yield from leaves_of(part)


def to_device(batch: Any, device: torch.device) -> Any:
    """The host does not wait for the copies, and the device's current stream does."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            data, sizes, *orders = leaf
            return PackedSequence(move(data), sizes, *map(move, orders))
        if not isinstance(leaf, torch.Tensor):
            return _moved_by_itself(leaf, device) if hasattr(type(leaf), "to") else leaf
        is_plain = type(leaf) is torch.Tensor and is_dense(leaf) and not leaf.requires_grad
        if is_plain and leaf.is_cpu and leaf.numel() and has_streams(device):
            return upload(leaf, device)
        return leaf.to(device)

    return batch if device.type == "cpu" else map_leaves(move, batch)


def _moved_by_itself(leaf: Any, device: torch.device) -> Any:
    """Such as a batch of graphs. Its `to` may work in place, so it is that of a shallow copy."""
    try:
        own, names = copy.copy(leaf), inspect.signature(leaf.to).parameters
        if "non_blocking" in names and hasattr(own, "pin_memory") and has_streams(device):
            pinned = own.pin_memory()
            own = own if pinned is None else pinned
            moved = own.to(device, non_blocking=True)
        else:
            moved = own.to(device)
    except (TypeError, ValueError, AttributeError):  # That `to` is for a unit or a time zone.
        return leaf
    return own if moved is None else moved


def is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def tensor_of(array: np.ndarray) -> torch.Tensor:
    """It shares the array's memory, unless that is read-only, reversed or of foreign byte order."""
    is_usable = (
        array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0
    )
    return torch.from_numpy(array if is_usable else array.astype(array.dtype.newbyteorder("=")))


def count_samples(batch: Any, indices: int | None = None) -> int:
    """The first dimension of the batch's first tensor, as a rule.

    `indices` is how many data set items were collated into it, if that is known. It settles the
    matter whenever the batch bears it out; a collate_fn may also drop or multiply samples.
    """
    is_usual = type(batch) is list and batch and type(batch[0]) is torch.Tensor
    if is_usual and indices and batch[0].ndim and batch[0].shape[0] == indices:
        return indices
    if batch is None and indices is not None:  # The collate_fn has dropped them all.
        return 0
    shapes = _shapes(batch)
    first = next(shapes, None)
    if first is None:
        if type(graphs := getattr(batch, "num_graphs", None)) is int:
            return graphs
        return indices or (len(batch) if isinstance(batch, list) else 1)
    if first[0] == indices:
        return first[0]
    others = [shape[0] for shape in shapes]
    if indices in others:
        return indices
    if any(each != first[0] for each in others) and (graphs := count_graphs(batch)):
        return graphs
    if indices is not None:
        return indices if indices in (*first[1:2], *_list_lengths(batch)) else first[0]
    if has_offsets(batch):
        return others[-1]
    # Time-major input, as recurrent layers take by default, beside one label for each sequence.
    if len(first) > 1 and first[1] in others and first[0] not in others:
        return first[1]
    return first[0]


def count_graphs(batch: Any) -> int | None:
    """How many targets it has, if its inputs' rows are joined from so many graphs or sets.

    That shows in a vector of each row's owner, of each owner's size, or of where each begins.
    """
    arrays = [each for each in leaves_of(batch) if isinstance(each, ARRAYS) and each.ndim]
    named = parts_of(batch) or {}
    labels = (named.get(name) for name in ("labels", "y", "target", "targets"))
    target = next((e for e in labels if isinstance(e, ARRAYS) and e.ndim), None)
    if not arrays:
        return None
    target = arrays[-1] if target is None else target
    count, rows = len(target), {len(each) for each in arrays if len(each) > len(target)}
    for each in arrays if rows else ():
        is_whole = str(each.dtype).rpartition(".")[2] in ("int32", "int64")
        if each is target or each.ndim != 1 or not is_whole or not len(each):
            continue
        if len(each) == count and sum(each.tolist()) in rows:
            return count
        if len(each) > count and each[0] == 0 and bool((each[1:] >= each[:-1]).all()):
            last = int(each[-1])
            if last == count - 1 or (len(each) == count + 1 and last in rows - {len(each)}):
                return count
    return None


def has_offsets(batch: Any) -> bool:
    """Whether it is ((flat ids, offsets, ...), target), as an EmbeddingBag takes."""
    if not (isinstance(batch, list | tuple) and len(batch) == 2):
        return False
    inputs, target = batch
    pair = inputs[:2] if isinstance(inputs, list | tuple) else ()
    if len(pair) < 2 or not all(is_dense(each) and each.ndim for each in (*pair, target)):
        return False
    ids, offsets = pair
    return (
        all(each.ndim == 1 and each.dtype in (torch.int32, torch.int64) for each in pair)
        and len(ids) != len(target)
        and len(offsets) - len(target) in (0, 1)
    )


def split_batch(batch: Any, count: int) -> tuple[Any, Any]:
    """The first `count` samples and the rest. What has no row per sample goes whole to both."""
    samples = count_samples(batch)

    def cut(value: Any, rows: slice, outermost: bool = False) -> Any:
        if isinstance(value, ARRAYS):
            return value[rows] if value.shape[:1] == (samples,) else value
        is_list = isinstance(value, list | tuple) and len(value) == samples
        if is_list and not any(_shapes(value)) and (not outermost or isinstance(value, list)):
            return value[rows] if record_fields(value) is None else value
        parts = parts_of(value)
        if parts is None:
            return value
        return rebuild(value, {key: cut(part, rows) for key, part in parts.items()})

    head, tail = cut(batch, slice(count), True), cut(batch, slice(count, None), True)
    if (count_samples(head), count_samples(tail)) != (count, samples - count) or has_offsets(batch):
        raise DataError(
            f"max_samples falls inside a batch of {samples} samples that cannot be cut along its "
            "first dimension. Make max_samples a multiple of the batch size, or use max_batches."
        )
    return head, tail


def join_outputs(
    outputs: Sequence[Any],
    samples: Sequence[int],
    axes: Mapping[str, int] | None = None,
    path: str = "",
) -> Any:
    """Join the batches' outputs, part by part, along the axis that holds the samples.

    Args:
        axes: By its path, that axis of each part for which sizes alone do not show it.
    """
    first = outputs[0]
    if first is None:
        return None
    if all(isinstance(output, ARRAYS) for output in outputs):
        return _join_arrays(outputs, samples, (axes or {}).get(path))
    # A list of as many layers' outputs as there are samples has an axis of samples in each.
    has_axes = any(each.startswith(f"{path}/") for each in axes or ())
    if not has_axes and all(map(_lists_samples, outputs, samples)):
        return [item for output in outputs for item in output]
    keys = (parts_of(first) or {}).keys()
    parts = [parts_of(output) or {} for output in outputs]
    if not keys or any(each.keys() != keys for each in parts):
        return list(outputs)
    joined = {k: join_outputs([p[k] for p in parts], samples, axes, f"{path}/{k}") for k in keys}
    return rebuild(first, joined)


def _join_arrays(outputs: Sequence[Any], samples: Sequence[int], axis: int | None) -> Any:
    library: Any = torch if isinstance(outputs[0], torch.Tensor) else np
    if all(output.ndim == 0 for output in outputs):
        return library.stack(outputs)
    if axis is None:  # A recurrent layer's state, for one, has its samples on the second axis.
        sizes = zip(*(output.shape for output in outputs), strict=False)
        axis = next((axis for axis, size in enumerate(sizes) if size == tuple(samples)), 0)
    if len({output.shape[:axis] + output.shape[axis + 1 :] for output in outputs}) == 1:
        return library.concatenate(outputs, axis)
    return [row for output in outputs for row in library.moveaxis(output, axis, 0)]


def _lists_samples(output: Any, samples: int) -> bool:
    return isinstance(output, list) and len(output) == samples


def _list_lengths(batch: Any) -> list[int]:
    parts = (parts_of(batch) or {}).values()
    return [len(part) for part in parts if isinstance(part, list | tuple)]


def _shapes(value: Any) -> Iterator[tuple[int, ...]]:
    if isinstance(value, ARRAYS):
        if value.ndim:
            yield value.shape
    elif isinstance(value, PackedSequence):
        yield (int(value.batch_sizes[0]),)
    elif type(value) in (list, tuple):
        for part in value:
            yield from _shapes(part)
    else:
        for part in (parts_of(value) or {}).values():
            yield from _shapes(part)
