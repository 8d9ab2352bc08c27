"""The kinds of place that can change. Each remembers how it was when it was found."""

import collections
import contextlib
import io
import operator
import pickle
import random
import types
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from paralleltrain.compat.tensor_internals import write_count
from paralleltrain.serialization.tensors import is_dense, quick_checksum, tensor_bytes
from paralleltrain.state.values import same_value

MISSING = object()
#: Items in a container.
LONG = 1000
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# Up to this size, reading a value costs little beside a step.
_SMALL_BYTES = 1 << 13
# Beyond this size, a sum stands in for a checksum that also notices a change of order.
_MOST_ORDERED_BYTES = 1 << 24


class Place:
    #: Whether all of its value can be read after every step.
    is_small = False

    def __init__(self, path: str, value: Any) -> None:
        self.path, self.value = path, value

    def has_changed(self, thorough: bool) -> bool:
        """Only a `thorough` look reads values."""
        raise NotImplementedError

    def was_moved(self) -> bool:
        """Whether its change is only that of `Module.to`, to another device or dtype."""
        return False

    @property
    def label(self) -> str:
        return self.path

    def changed_parts(self) -> Collection[str]:
        return ["value"]

    def state_dict(self, parts: Collection[str]) -> dict[str, Any]:
        """Those that can be stored."""
        return {"value": state} if _is_plain(state := self.state()) else {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for state in saved.values():
            self.restore(state)

    def state(self) -> Any:
        raise NotImplementedError

    def restore(self, state: Any) -> None:
        raise NotImplementedError


class Namespace(Place):
    """The attributes of an object, or the globals of some code.

    Args:
        names: Those that count, or None for all but the `skipped`.
    """

    def __init__(
        self,
        path: str,
        owner: Any,
        table: Mapping[str, Any],
        names: Collection[str] | None = None,
        skipped: Callable[[Any], Collection[str]] = lambda _: (),
    ) -> None:
        super().__init__(path, owner)
        self._table, self._names, self._skipped = table, names, skipped
        self._seen = self._values()
        self.before = self.entries()
        #: Names under which another object counts as a change, without a look at its values.
        self.unread: set[str] = set()

    def entries(self) -> dict[str, Any]:
        names, skipped = self._names, self._skipped(self.value)
        found = self._table.items() if names is None else zip(names, self._values(), strict=True)
        return {name: value for name, value in found if name not in skipped}

    def name_of(self, name: str) -> str:
        return f"{self.path}.{name}".lstrip(".")

    def has_changed(self, thorough: bool) -> bool:
        now = self._table.values() if self._names is None else self._values()
        if _are_identical(now, self._seen):
            return False
        is_changed = bool(self.changes())
        self._seen = self._seen if is_changed else self._values()
        return is_changed

    def changes(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self.entries().items()
            if (old := self.before.get(name, MISSING)) is not value
            and (name in self.unread or not _is_equal(old, value))
        }

    def accept(self) -> None:
        self._seen, self.before = self._values(), self.entries()

    @property
    def label(self) -> str:
        is_function = isinstance(self.value, types.FunctionType) and self._names is not None
        return f"globals of {self.value.__qualname__}" if is_function else self.path

    def changed_parts(self) -> Collection[str]:
        return self.changes()

    def state_dict(self, parts: Collection[str]) -> dict[str, Any]:
        return {n: value for n, value in self.entries().items() if n in parts and _is_plain(value)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, value in saved.items():
            if isinstance(self._table, dict):
                self._table[name] = value
            else:
                setattr(self.value, name, value)

    def _values(self) -> list[Any]:
        if self._names is None:
            return list(self._table.values())
        return [self._table.get(name, MISSING) for name in self._names]


class Cell(Namespace):
    """A variable of an enclosing function."""

    def __init__(self, name: str, cell: types.CellType) -> None:
        super().__init__("", cell, {}, [name])

    @property
    def label(self) -> str:
        return next(iter(self.before))

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for value in saved.values():
            self.value.cell_contents = value

    def _values(self) -> list[Any]:
        try:
            return [self.value.cell_contents]
        except ValueError:
            return [MISSING]


class Container(Place):
    """A list, a dict, a set or a deque. Of a long one, a quick look sees only the length."""

    def __init__(self, path: str, value: Any) -> None:
        super().__init__(path, value)
        self._before = list(self._items())

    def has_changed(self, thorough: bool) -> bool:
        if not thorough and len(self.value) > LONG:
            return len(self.value) != len(self._before)
        if _are_identical(self._items(), self._before):
            return False
        now = list(self._items())
        return len(now) != len(self._before) or not all(map(_is_equal, now, self._before))

    def was_moved(self) -> bool:
        pairs = list(zip(self._items(), self._before, strict=False))
        is_whole = len(self.value) == len(self._before)
        return is_whole and all(a is b or _kind(b) not in (None, _kind(a)) for a, b in pairs)

    def state(self) -> Any:
        return dict(self.value) if isinstance(self.value, dict) else list(self.value)

    def restore(self, state: Any) -> None:
        self.value.clear()
        (self.value.update if isinstance(self.value, dict | set) else self.value.extend)(state)

    def _items(self) -> Collection[Any]:
        return self.value.values() if isinstance(self.value, dict) else self.value


class Array(Place):
    """A tensor or a NumPy array. A write through `.data` or to an array shows only in its value."""

    def __init__(self, path: str, value: torch.Tensor | np.ndarray) -> None:
        super().__init__(path, value)
        is_on_host = isinstance(value, np.ndarray) or (is_dense(value) and value.is_cpu)
        self.is_small = is_on_host and value.nbytes <= _SMALL_BYTES
        self._version, self._checksum = self._read_version(), checksum(value)
        self._kind = _kind(value)

    def has_changed(self, thorough: bool) -> bool:
        if self._read_version() == self._version and not thorough:
            return False
        is_changed = checksum(self.value) != self._checksum
        self._version = self._version if is_changed else self._read_version()
        return is_changed

    def was_moved(self) -> bool:
        return _kind(self.value) != self._kind

    def state(self) -> Any:
        return self.value.detach() if isinstance(self.value, torch.Tensor) else self.value

    def restore(self, state: Any) -> None:
        if isinstance(self.value, np.ndarray):
            self.value[...] = state
        elif self.value.shape == state.shape:
            self.value.detach().copy_(state)
        else:
            self.value.data = state.to(self.value.device)

    def _read_version(self) -> Any:
        value = self.value
        if isinstance(value, np.ndarray):
            return None
        return write_count(value), is_dense(value) and value.data_ptr()


class Generator(Place):
    """One of the `GENERATORS`."""

    is_small = True

    def __init__(self, path: str, value: Any) -> None:
        super().__init__(path, value)
        self.first = self.state()

    def has_changed(self, thorough: bool) -> bool:
        return not _is_equal(self.state(), self.first)

    def state(self) -> Any:
        if isinstance(self.value, np.random.Generator):
            return self.value.bit_generator.state
        return (self.value.getstate if hasattr(self.value, "getstate") else self.value.get_state)()

    def restore(self, state: Any) -> None:
        if isinstance(self.value, np.random.Generator):
            self.value.bit_generator.state = state
        elif isinstance(self.value, random.Random):
            self.value.setstate(state)
        else:
            self.value.set_state(state)

    def seed(self, seed: int) -> None:
        if isinstance(self.value, np.random.Generator):
            self.restore(type(self.value.bit_generator)(seed).state)
        elif isinstance(self.value, torch.Generator):
            self.value.manual_seed(seed)
        else:
            self.value.seed(seed)


class OtherOptimizer(Place):
    """For checkpoints: one that the Builder was not given, such as a discriminator's."""

    def has_changed(self, thorough: bool) -> bool:
        return bool(self.value.state)

    def state(self) -> Any:
        return self.value.state_dict()

    def restore(self, state: Any) -> None:
        self.value.load_state_dict(state)


class Opaque(Place):
    """An iterator, or any other object that only its pickle shows."""

    def __init__(self, path: str, value: Any, digest: Callable[[Any], bytes | None]) -> None:
        super().__init__(path, value)
        self._digest, self._length = digest, self._read_length()
        self.first = digest(value)
        if self._length <= 0:
            with contextlib.suppress(Exception):
                _HostPickler(stream := io.BytesIO()).dump(value)
                self.is_small = stream.tell() <= _SMALL_BYTES

    def has_changed(self, thorough: bool) -> bool:
        if self._read_length() != self._length:
            return True
        return thorough and self._digest(self.value) != self.first

    def _read_length(self) -> int:
        try:
            return operator.length_hint(self.value, -1)
        except Exception:
            return -1


class _HostPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> None:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            raise pickle.PicklingError("Reading it would wait for the device.")


def checksum(value: torch.Tensor | np.ndarray) -> object:
    if isinstance(value, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if value.is_quantized or value.layout is not torch.strided:
        return checksum(value.int_repr() if value.is_quantized else _stored_values(value))
    if not is_dense(value) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if value.is_cpu and value.nbytes <= _MOST_ORDERED_BYTES:
        return zlib.crc32(tensor_bytes(value).data)
    return quick_checksum(value)


def _kind(value: Any) -> Any:
    return (value.dtype, value.device) if isinstance(value, torch.Tensor) else None


def _stored_values(sparse: torch.Tensor) -> torch.Tensor:
    return (sparse.coalesce() if sparse.is_sparse else sparse).values()


def _are_identical(now: Collection[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _is_equal(first: Any, second: Any) -> bool:
    try:
        return same_value(first, second)
    except Exception:
        return False


def _is_plain(value: Any) -> bool:
    """Whether a checkpoint can hold it, and a copy would serve as well."""
    if type(value) is dict:
        return all(map(_is_plain, (*value, *value.values())))
    if type(value) in (list, tuple, collections.deque):
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return value is None or type(value) in (bool, int, float, str, torch.Tensor)
