"""The format of messages between processes: msgpack, extended with tensors and Python's containers.

Decoding trusts no byte. It unpickles nothing, imports nothing, and calls no method of a class that
a message names. An extension's body is msgpack itself:

    1 dense tensor   [dtype, shape, bytes in row-major order]
    2 sparse tensor  [indices, values, shape]
    3 NumPy array    [dtype, shape, bytes in row-major order]
    4 tuple          [items]
    5 record         [module, class name, is it a tuple, fields]: named tuple or dataclass
    6 set            [items]

A dataclass's fields include those with `init=False`, and attributes set by `__post_init__`.
`long_messages` has the form of those that are too long for msgpack.
"""

import contextlib
import functools
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
import torch

from paralleltrain.serialization.long_messages import MARK, SPAN, TailReader, TailWriter
from paralleltrain.serialization.records import (
    class_member,
    record_attributes,
    record_fields,
    restore_record,
)
from paralleltrain.serialization.tensors import (
    dtype_name,
    is_dense,
    named_dtype,
    tensor_bytes,
    tensor_from_bytes,
)

_DENSE, _SPARSE, _ARRAY, _TUPLE, _RECORD, _SET = range(1, 7)

#: A message beyond this has the long form.
MOST_SHORT_BYTES = (1 << 32) - 1
#: Extensions within extensions. Each level copies its bytes, and takes 40 kB of the C stack.
MAX_DEPTH = 32
#: Keys of one dict or set that are not strings. Their hashes are unsalted, so a sender can make
#: the time to insert them quadratic.
MAX_KEYS = 1 << 16
# So few items are harmless, whether they are only announced or all have one hash.
_FEW = 256
_MAX_DIMENSIONS = 64
# The bytes that an empty array would have without its dimensions of size 0.
_MAX_EMPTY_BYTES = 1 << 40

# NumPy's own parser takes far more, and divides by zero on some of it.
_ARRAY_DTYPE = re.compile(r"[<>|]([biufcSUV][1-9]\d{0,9}|[mM]8(\[([1-9]\d{0,9})?[a-zA-Z]+\])?)")
_TRUTH = bytes([0] + [1] * 255)
_KEY_TYPES = (str, int, bytes, float, bool, type(None), torch.Tensor)


class WireError(ValueError):
    """The bytes are not a message of this format, or exceed its limits."""


class _TooLongError(Exception):
    """For msgpack."""


def encode(value: Any) -> bytes:
    """Raises TypeError for a value that the format cannot hold."""
    try:
        return _pack(value, (), None)
    except _TooLongError:
        pass
    tail = TailWriter()
    return tail.message(_pack(value, (), tail))


def decode(data: bytes | memoryview) -> Any:
    """Raises WireError, and nothing else, for bytes that are not a message."""
    try:
        if data[:1] == MARK:
            tail = TailReader(data)
            return _unpack(tail.head, 0, True, tail)
        try:
            return _unpack(data, 0, False)
        except WireError:
            raise
        except ValueError:
            pass  # Perhaps only a long list, or a key that is no string.
        return _unpack(data, 0, True)
    except WireError:
        raise
    except Exception as error:
        raise WireError(f"Malformed message: {type(error).__name__}: {error!s:.200}") from error


def _pack(value: Any, outer: tuple[int, ...], tail: TailWriter | None) -> bytes:
    """`outer` has the id of each extension that the value lies in."""
    try:
        packed = msgpack.packb(
            value if tail is None else tail.extract(value),
            default=lambda part: _extend(part, outer, tail),
            strict_types=True,
        )
    except ValueError as error:
        if tail is None and "too large" in str(error):
            raise _TooLongError from None
        raise
    if tail is None and len(packed) > MOST_SHORT_BYTES:
        raise _TooLongError
    return packed


def _extend(value: Any, outer: tuple[int, ...], tail: TailWriter | None) -> Any:
    inner = (*outer, id(value))

    def extension(code: int, *body: Any) -> Any:
        if len(inner) > MAX_DEPTH or id(value) in outer:
            raise TypeError(f"A worker cannot send back values nested over {MAX_DEPTH} deep.")
        return msgpack.ExtType(code, _pack(list(body), inner, tail))

    if isinstance(value, torch.Tensor):
        if value.is_quantized:
            raise TypeError("A worker cannot send back a quantized tensor. Dequantize it.")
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
        kind, is_tuple = type(value), isinstance(value, tuple)
        if not is_tuple and id(value) not in outer:
            fields |= _derived_fields(value, fields, inner)
        return extension(_RECORD, kind.__module__, kind.__qualname__, is_tuple, fields)
    if isinstance(value, tuple):
        return extension(_TUPLE, *value)
    if isinstance(value, set | frozenset):
        return extension(_SET, *value)
    if isinstance(value, Mapping | list):
        plain = dict(value) if isinstance(value, Mapping) else list(value)
        return plain if tail is None else tail.extract(plain)
    raise TypeError(
        f"A worker cannot send back a {type(value).__name__}. Return tensors, arrays, numbers or "
        "strings, alone or in tuples, lists, dicts or dataclasses."
    )


def _derived_fields(record: Any, given: dict[str, Any], outer: tuple[int, ...]) -> dict[str, Any]:
    """What a dataclass's constructor added, if the format can hold it. No receiver runs that."""
    derived = {}
    for name, part in record_attributes(record).items():
        if name not in given:
            with contextlib.suppress(OverflowError, TypeError, ValueError):
                with contextlib.suppress(_TooLongError):
                    _pack(part, outer, None)
                derived[name] = part
    return derived


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise WireError(f"Malformed message: {problem}.")


def _unpack(
    data: bytes | memoryview, depth: int, checked: bool, tail: TailReader | None = None
) -> Any:
    """Unless `checked`, it takes only what needs no checks: short lists, and strings as keys."""
    hook = _HOOKS[checked][depth]
    if tail is not None:
        hook = functools.partial(hook, tail=tail)
    # msgpack would make an object of its own of a timestamp, without asking the hook.
    if not checked:
        return msgpack.unpackb(data, ext_hook=hook, timestamp=2, max_array_len=_FEW)
    # It allocates a list on reading its length, so first see that all the items are there.
    scanner = msgpack.Unpacker(max_buffer_size=len(data))
    scanner.feed(data)
    scanner.skip()
    del scanner
    return msgpack.unpackb(
        data, ext_hook=hook, timestamp=2, strict_map_key=False, object_pairs_hook=_restore_dict
    )


def _restore(
    depth: int, checked: bool, code: int, data: bytes, tail: TailReader | None = None
) -> Any:
    if code == SPAN and tail is not None:
        return tail.read(data)
    _require(depth <= MAX_DEPTH, "it is nested too deeply")
    # A tensor's body has no need of the checks, which would copy it.
    body = _unpack(data, depth, checked and code not in (_DENSE, _ARRAY), tail)
    _require(type(body) is list and code in _RESTORERS, "an unknown extension")
    return _RESTORERS[code](*body)


def _restore_dict(pairs: Any) -> dict[Any, Any]:
    pairs = list(pairs)
    _check_keys([key for key, _ in pairs if type(key) is not str])
    return dict(pairs)


def _restore_set(*items: Any) -> set[Any]:
    _check_keys([item for item in items if type(item) is not str])
    return set(items)


def _check_keys(keys: list[Any]) -> None:
    _require(len(keys) <= MAX_KEYS, f"a dict or set has over {MAX_KEYS} keys that are not strings")
    others = (key for key in keys if type(key) is not int)
    _require(all(map(_is_key, others)), "a key is not a number, a string or a tuple of them")
    if len(keys) > _FEW:
        hashes = np.sort(np.fromiter(map(hash, keys), np.int64))
        _require((hashes[_FEW:] != hashes[:-_FEW]).all(), "too many keys have the same hash")


def _is_key(value: Any) -> bool:
    """Whether it can be hashed and compared without running a record's code."""
    kind = type(value)
    if any(kind is each for each in _KEY_TYPES):
        return True
    is_plain = all(class_member(kind, name) is vars(tuple)[name] for name in ("__hash__", "__eq__"))
    return is_plain and all(map(_is_key, tuple.__iter__(value)))


def _check_shape(shape: Any) -> None:
    _require(type(shape) is list and len(shape) <= _MAX_DIMENSIONS, "a shape is no short list")
    for size in shape:
        _require(type(size) is int and size >= 0, "a shape has something other than sizes")


def _check_bytes(data: Any, shape: Any, itemsize: int) -> None:
    _check_shape(shape)
    is_filled = type(data) is bytes and len(data) == math.prod(shape) * itemsize
    _require(is_filled, "a shape does not match its bytes")
    if not data:
        extent = math.prod(filter(None, shape)) * itemsize
        _require(extent <= _MAX_EMPTY_BYTES, "an empty array has huge dimensions")


def _restore_dense(name: Any, shape: Any, data: Any) -> torch.Tensor:
    _require(type(name) is str and not name.startswith("q"), "an unknown or quantized dtype")
    dtype = named_dtype(name)
    _check_bytes(data, shape, dtype.itemsize)
    if dtype is torch.bool:  # Kernels count on a bool being 0 or 1.
        data = data.translate(_TRUTH)
    return tensor_from_bytes(data, dtype, shape)


def _restore_sparse(indices: Any, values: Any, shape: Any) -> torch.Tensor:
    _check_shape(shape)
    for part in (indices, values):
        _require(type(part) is torch.Tensor and is_dense(part), "a sparse tensor of other things")
    _require(indices.dtype is torch.int64 and indices.dim() == 2, "sparse indices of a wrong form")
    axes, entries = indices.shape
    fits = axes <= len(shape) and values.shape == (entries, *shape[axes:])
    _require(fits and math.prod(filter(None, shape)) < 1 << 63, "a sparse tensor's shapes differ")
    # Without a sparse dimension, entries would cost the sender no bytes.
    _require(axes or entries <= 1, "sparse entries without indices")
    # torch's own check wakes its threads, which takes milliseconds on a busy machine.
    rows = tensor_bytes(indices).view(np.uint64).reshape(axes, entries)
    _require((rows < np.array(shape[:axes], np.uint64)[:, None]).all(), "an index is out of range")
    return torch.sparse_coo_tensor(indices, values, shape, device="cpu", check_invariants=False)


def _restore_array(name: Any, shape: Any, data: Any) -> np.ndarray:
    _require(type(name) is str and _ARRAY_DTYPE.fullmatch(name), "an unknown dtype")
    dtype = np.dtype(name)
    _check_bytes(data, shape, dtype.itemsize)
    if dtype.kind == "b":
        data = data.translate(_TRUTH)
    elif dtype.kind == "U":
        highest = np.frombuffer(data, f"{dtype.byteorder}u4").max(initial=0)
        _require(highest <= sys.maxunicode, "an array's text is not Unicode")
    return np.frombuffer(data, dtype).reshape(shape).copy()


_RESTORERS: dict[int, Any] = {
    _DENSE: _restore_dense,
    _SPARSE: _restore_sparse,
    _ARRAY: _restore_array,
    _TUPLE: lambda *items: items,
    _RECORD: restore_record,
    _SET: _restore_set,
}
_HOOKS = [
    [functools.partial(_restore, depth + 1, checked) for depth in range(MAX_DEPTH + 1)]
    for checked in (False, True)
]
