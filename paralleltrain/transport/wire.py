"""The format of what workers send: msgpack, extended with tensors and Python's containers.

Decoding unpickles nothing and imports nothing. An extension's body is msgpack itself:

    1 dense tensor   [dtype, shape, bytes in row-major order]
    2 sparse tensor  [indices, values, shape]
    3 NumPy array    [dtype, shape, bytes in row-major order]
    4 tuple          [items]
    5 record         [module, class name, is it a tuple, fields]: named tuple or dataclass
    6 set            [items]
"""

import dataclasses
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import msgpack
import numpy as np
import torch

_DENSE, _SPARSE, _ARRAY, _TUPLE, _RECORD, _SET = range(1, 7)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype.")
    return dtype


def is_dense(value: Any) -> bool:
    """Whether it is a tensor of ordinary numbers in ordinary memory."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Strides without gaps that keep the tensor's memory format."""
    # Even the stride of a dimension of size 1 matters: it tells convolutions the format.
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def tensor_bytes(tensor: torch.Tensor) -> np.ndarray:
    """A dense tensor's bytes in row-major order; a view, if it is contiguous and on the CPU."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if not flat.numel():
        return np.empty(0, np.uint8)
    # Not `numpy()`, which would mark the caller's storage as never again resizable.
    memory = {
        "version": 3,
        "typestr": "|u1",
        "shape": (flat.nbytes,),
        "data": (flat.data_ptr(), False),
    }
    return np.asarray(SimpleNamespace(__array_interface__=memory, owner=flat))


def tensor_from_bytes(data: Any, dtype: torch.dtype, shape: Any) -> torch.Tensor:
    """A new tensor, aligned and resizable like any other."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor_bytes(tensor).data[:] = data
    return tensor


def record_fields(value: Any) -> dict[str, Any] | None:
    """The fields of a named tuple or dataclass, from which its class can build it again."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    return None


def encode(value: Any) -> bytes:
    """Raises TypeError for a value that the format cannot hold."""
    return msgpack.packb(value, default=_extend, strict_types=True)


def decode(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(data, ext_hook=_restore, strict_map_key=False)


def _extend(value: Any) -> Any:
    def extension(code: int, *body: Any) -> Any:
        return msgpack.ExtType(code, encode(list(body)))

    if isinstance(value, torch.Tensor):
        if value.layout is torch.strided:
            data = tensor_bytes(value).data
            return extension(_DENSE, dtype_name(value.dtype), list(value.shape), data)
        sparse = value.detach().to_sparse_coo().coalesce()
        return extension(_SPARSE, sparse.indices(), sparse.values(), list(sparse.shape))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return extension(_ARRAY, value.dtype.str, list(value.shape), value.tobytes())
    if isinstance(value, np.generic):
        return value.item()
    if (fields := record_fields(value)) is not None:
        kind = type(value)
        is_tuple = isinstance(value, tuple)
        return extension(_RECORD, kind.__module__, kind.__qualname__, is_tuple, fields)
    if isinstance(value, tuple):
        return extension(_TUPLE, *value)
    if isinstance(value, set | frozenset):
        return extension(_SET, *value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list):
        return list(value)
    raise TypeError(
        f"A worker cannot send back a {type(value).__name__}. Return tensors, arrays, numbers or "
        "strings, alone or in tuples, lists, dicts or dataclasses."
    )


def _restore(code: int, data: bytes) -> Any:
    body = decode(data)
    if code == _DENSE:
        return tensor_from_bytes(body[2], named_dtype(body[0]), body[1])
    if code == _SPARSE:
        return torch.sparse_coo_tensor(*body, check_invariants=True)
    if code == _ARRAY:
        return np.frombuffer(body[2], body[0]).reshape(body[1]).copy()
    if code == _TUPLE:
        return tuple(body)
    if code == _RECORD:
        return _restore_record(*body)
    if code == _SET:
        return set(body)
    raise ValueError(f"Unknown extension {code} in a worker's message.")


def _restore_record(module: str, name: str, is_tuple: bool, fields: dict[str, Any]) -> Any:
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    if isinstance(kind, type) and (hasattr(kind, "_fields") or dataclasses.is_dataclass(kind)):
        return kind(**fields)
    # A class defined inside a function has no name to be found by.
    return tuple(fields.values()) if is_tuple else fields
