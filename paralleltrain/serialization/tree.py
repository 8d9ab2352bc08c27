"""Nested Python values as strict JSON, with their tensors set apart.

What JSON lacks becomes an object whose "$" names its kind; docs/reference/formats.md lists them.
Rebuilding imports nothing, and calls nothing that the data names.
"""

import collections
import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from paralleltrain.compat.tensor_internals import sparse_parts
from paralleltrain.serialization.tensors import (
    dense_strides,
    dtype_name,
    is_dense,
    named_dtype,
    tensor_bytes,
    tensor_from_bytes,
)

_SAFETENSORS_TYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "counter": collections.Counter,
    "ordered": collections.OrderedDict,
}
_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float)}


class NotStorableError(TypeError):
    """A value is of a kind that only a pickle could hold."""


def is_plain_tensor(value: Any) -> bool:
    """Whether safetensors holds it as it is."""
    return is_dense(value) and value.dtype in _SAFETENSORS_TYPES


def packed_copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def flatten(value: Any, tensors: dict[str, torch.Tensor], path: str = "") -> Any:
    """The JSON for `value`. Copies of its tensors are added to `tensors`."""

    def part(key: Any, item: Any) -> Any:
        return flatten(item, tensors, f"{path}/{key}" if path else str(key))

    def items(values: Any) -> list[Any]:
        return [part(number, item) for number, item in enumerate(values)]

    def stored(tensor: torch.Tensor) -> str:
        name = path
        while name in tensors:
            name += "'"
        tensors[name] = packed_copy(tensor)
        return name

    def stored_bytes(data: Any) -> str:
        return stored(tensor_from_bytes(data, torch.uint8, (len(data),)))

    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        form = {"dtype": value.dtype.str, "shape": list(value.shape)}
        return {"$": kind, "name": stored_bytes(value.tobytes()), **form}
    if type(value) is float and not math.isfinite(value):
        return {"$": "float", "value": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, bytes):
        return {"$": "bytes", "name": stored_bytes(value)}
    if is_plain_tensor(value):
        # Kernels may round differently on another memory format.
        layout = {} if value.is_contiguous() else {"stride": list(dense_strides(value))}
        return {"$": "tensor", "name": stored(value), **layout}
    if is_dense(value):
        form = {"dtype": dtype_name(value.dtype), "shape": list(value.shape)}
        return {"$": "raw tensor", "name": stored_bytes(tensor_bytes(value).data), **form}
    if isinstance(value, torch.Tensor) and value.is_sparse:
        parts = items([*sparse_parts(value), list(value.shape)])
        return {"$": "sparse tensor", "items": parts}
    if isinstance(value, list):
        return items(value)
    if isinstance(value, collections.deque):
        return {"$": "deque", "items": items(value), "maxlen": value.maxlen}
    if type(value) in _SEQUENCES.values() or isinstance(value, torch.Size):
        return {"$": type(value).__name__.replace("Size", "tuple"), "items": items(value)}
    if isinstance(value, collections.defaultdict):
        factory = value.default_factory
        if factory is not None and factory in _FACTORIES.values():
            plain = flatten(dict(value), tensors, path)
            return {"$": "defaultdict", "items": plain, "factory": factory.__name__}
    elif isinstance(value, Mapping):
        kind = next((name for name, each in _MAPPINGS.items() if type(value) is each), "dict")
        if kind == "dict" and all(type(key) is str and key != "$" for key in value):
            return {key: part(key, item) for key, item in value.items()}
        return {"$": kind, "items": [[part("key", k), part(k, item)] for k, item in value.items()]}
    raise NotStorableError(
        f"{path} is of type {type(value).__name__}, which cannot be stored without a pickle. Use "
        "tensors, arrays, numbers and strings, alone or in lists, tuples and dicts."
    )


def rebuild(node: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """The value that `flatten` was given."""
    if isinstance(node, list):
        return [rebuild(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    if (kind := node.get("$")) is None:
        return {key: rebuild(item, tensors) for key, item in node.items()}
    if kind == "float":
        return float(node["value"])
    if "name" in node:
        return _rebuild_stored(kind, node, tensors[node["name"]])
    items = rebuild(node["items"], tensors)
    if kind == "sparse tensor":
        return torch.sparse_coo_tensor(*items, check_invariants=True)
    if kind == "defaultdict":
        return collections.defaultdict(_FACTORIES[node["factory"]], items)
    if kind == "deque":
        return collections.deque(items, node["maxlen"])
    return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _SEQUENCES[kind](items)


def without_objects(value: Any) -> Any:
    """`value` without the dict entries that cannot be stored, such as a scheduler's functions."""
    if type(value) is list:
        return [without_objects(item) for item in value]
    if type(value) not in (dict, collections.OrderedDict):
        return value
    kept = {}
    for key, item in value.items():
        pruned = without_objects(item)
        with contextlib.suppress(NotStorableError):
            if not is_dense(pruned):
                flatten(pruned, {})
            kept[key] = pruned
    return kept


def _rebuild_stored(kind: str, node: Mapping[str, Any], tensor: torch.Tensor) -> Any:
    if kind == "tensor":
        if "stride" not in node:
            return packed_copy(tensor)
        empty = torch.empty_strided(tensor.shape, node["stride"], dtype=tensor.dtype, device="cpu")
        return empty.copy_(tensor)
    data = tensor_bytes(tensor).tobytes()
    if kind == "bytes":
        return data
    if kind == "raw tensor":
        return tensor_from_bytes(data, named_dtype(node["dtype"]), node["shape"])
    array = np.frombuffer(data, node["dtype"]).reshape(node["shape"]).copy()
    return array if kind == "array" else array[()]
