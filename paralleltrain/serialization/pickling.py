"""Pickling for workers: code by value where needed, and large tensors outside the stream."""

import contextlib
import copyreg
import functools
import importlib
import io
import pickle
import random
import sys
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import nn

from paralleltrain.compat import huggingface
from paralleltrain.compat.compiled import attributes_of, reduce_compiled
from paralleltrain.compat.tensor_internals import gradient_hooks, write_count
from paralleltrain.serialization.patches import poses_as_imported, under_its_own_name
from paralleltrain.serialization.storages import (
    Aliases,
    Storage,
    buffer_of,
    build_copy,
    build_view,
    set_tensor_state,
)
from paralleltrain.serialization.tensors import (
    dense_strides,
    is_dense,
)
from paralleltrain.serialization.user_code import (
    Reach,
    has_edited_modules,
    home_of,
    is_code,
    is_users,
)
from paralleltrain.serialization.variables import Outgoing

#: Smaller buffers travel inside the stream; larger ones are shared.
SHARED_BUFFER_BYTES = 1 << 16

_CACHED: Any = type(functools.cache(len))
_by_value_lock = threading.RLock()
_LIBRARIES = frozenset(["torch", "paralleltrain", "builtins", "collections", "copyreg"])


def dump_shared(
    value: Any,
    substitutes: Mapping[int, tuple[Any, ...]] | None = None,
    with_variables: bool = True,
) -> tuple[bytes, list[memoryview]]:
    """A pickle, and the large buffers that belong to it, uncopied.

    It loads as the value, and a list of those of its tensors that share memory with another. The
    variables that its code can reach come with it; see `variables.Variables`.

    Args:
        substitutes: By a tensor's id, the function and arguments that make what takes its place.
    """
    buffers: list[memoryview] = []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= SHARED_BUFFER_BYTES:
            buffers.append(raw)
        return raw.nbytes < SHARED_BUFFER_BYTES

    pickler = SharingPickler(keep_inside, substitutes or {})
    last = pickler.variables(pickler.aliases) if with_variables else pickler.aliases
    return pickler.dumps((value, last)), buffers


def aliased_in(value: Any) -> list[torch.Tensor]:
    """Those of its tensors that share memory with another."""
    pickler = SharingPickler(lambda _: False, {})
    pickler.dumps((value, pickler.variables()))
    return pickler.aliases.tensors


def dump_copy(value: Any) -> bytes:
    """A self-contained pickle, which holds only the visible part of each tensor."""
    return _Pickler().dumps(value)


def dump_for_parent(value: Any) -> bytes:
    """In a fork, whose parent has the same code under the same names."""
    stream = io.BytesIO()
    ForkPickler(stream, protocol=5).dump(value)
    return stream.getvalue()


class ForkPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.requires_grad:
            raise pickle.PicklingError("A copy of a tensor would get its gradient.")
        is_plain = type(value) is torch.Tensor and is_dense(value) and value.is_cpu
        return _reduce_visible_part(value) if is_plain and not vars(value) else NotImplemented


def copied(value: Any) -> Any:
    """What a worker would get, but in this process. Functions refer to the copies too."""
    stream, buffers = dump_shared(value)
    return load_in_driver(stream, [np.array(each) for each in buffers])[0]


def load_in_driver(stream: bytes, buffers: Iterable[np.ndarray] = ()) -> Any:
    """Load in the process that dumped, whose own classes cloudpickle would overwrite."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module.startswith("cloudpickle") and name == "_class_setstate":
                return lambda kind, _: kind
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(stream), buffers=buffers).load()


def fingerprint(value: Any) -> bytes:
    """Bytes that change when `value` does. Tensors count by identity and version, not content."""
    return fingerprint_and_contents(value)[0]


def fingerprint_and_contents(value: Any) -> tuple[bytes, "Contents"]:
    pickler = _FingerprintPickler()
    return pickler.dumps((value, pickler.variables())), pickler.contents


@dataclass
class Contents:
    """What would travel with a value."""

    #: In a repeatable order.
    scalers: list[torch.amp.GradScaler] = field(default_factory=list)
    #: Those that a worker must import.
    modules: list[str] = field(default_factory=list)
    #: Outer ones first.
    networks: list[nn.Module] = field(default_factory=list)
    #: Those whose values a fingerprint lacks.
    tensors: list[torch.Tensor] = field(default_factory=list)
    large_buffers: list[memoryview] = field(default_factory=list)


def contents_of(value: Any, strict: bool = True) -> Contents:
    """It copies nothing large. If `strict`, it raises for what does not pickle."""
    try:
        (pickler := _FingerprintPickler()).dumps((value, pickler.variables()))
    except Exception:
        if strict:
            raise
        (pickler := _SkippingPickler()).dumps((value, pickler.variables()))
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    pickler.contents.modules = sorted(
        name
        for name in pickler.modules | pickler.reach.modules
        if name in sys.modules
        and not any(name == each or name.startswith(f"{each}.") for each in by_value)
        and _is_importable(name.partition(".")[0], tuple(sys.path))
    )
    return pickler.contents


class _Pickler(cloudpickle.Pickler):
    def __init__(self, buffer_callback: Callable[[Any], bool] | None = None) -> None:
        self._stream = io.BytesIO()
        self._registered: list[types.ModuleType] = []
        self.reach = Reach()
        super().__init__(self._stream, protocol=5, buffer_callback=buffer_callback)

    def variables(self, last: Any = None) -> Any:
        """To be pickled after a value, so that its code has been met. It loads as `last`."""
        return Outgoing(self.reach, _can_be_sent, last)

    def dumps(self, value: Any) -> bytes:
        with _by_value_lock:
            try:
                self.dump(value)
            finally:
                for module in self._registered:
                    cloudpickle.unregister_pickle_by_value(module)
        return self._stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (torch.Tensor, nn.Parameter) and is_dense(value):
            return self._reduce_tensor(value)
        # Each layer has a dozen for its hooks, and their own way of reducing is slow.
        if type(value) is OrderedDict and not value and not vars(value):
            return OrderedDict, ()
        if is_code(value):
            self.reach.add(value)
            if _is_librarys_own(value):
                return NotImplemented
        if id(value) in GLOBAL_GENERATORS:
            return _global_generator, (GLOBAL_GENERATORS[id(value)],)
        if isinstance(value, torch.optim.Optimizer):
            return _reduce_optimizer(value)
        if isinstance(value, nn.Module):
            return huggingface.with_registration(value, _reduce_module(value))
        for reduce in (reduce_compiled, huggingface.reduce_global):
            if (reduced := reduce(value)) is not NotImplemented:
                return reduced
        if type(value) is _CACHED and not self._is_found_by_name(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if _is_module_subclass(value):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, types.CodeType):
            # cloudpickle leaves the file's name out, and tracebacks would show no source.
            return _restore_code, (cloudpickle.dumps(value), value.co_filename)
        if isinstance(value, types.FunctionType) and poses_as_imported(value):
            return _itself, (under_its_own_name(value),)
        if is_code(value):
            is_module = isinstance(value, types.ModuleType)
            self._send_by_value_if_needed(
                value.__name__ if is_module else value.__module__, is_module
            )
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        return _reduce_visible_part(tensor)

    def _is_found_by_name(self, function: Any) -> bool:
        self.reach.add(function.__wrapped__)
        is_edited = is_users(function.__module__) and self._has_edited_modules
        return not (is_edited or function.__module__ == "__main__" or "<" in function.__qualname__)

    @functools.cached_property
    def _has_edited_modules(self) -> bool:
        return has_edited_modules()

    def _send_by_value_if_needed(self, name: Any, is_module: bool) -> None:
        module = sys.modules.get(name) if isinstance(name, str) else None
        if module is None or module.__name__ != name or name == "__main__":
            return
        is_needed = is_users(name) and self._has_edited_modules
        is_needed |= not (is_module or _is_importable(name.partition(".")[0], tuple(sys.path)))
        if is_needed and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._registered.append(module)


def _reduce_visible_part(tensor: torch.Tensor) -> Any:
    shape, stride = tuple(tensor.shape), dense_strides(tensor)
    packed = tensor.detach()
    if stride != tensor.stride():
        packed = packed.new_empty_strided(shape, stride).copy_(packed)
    data = buffer_of(packed.as_strided((packed.numel(),), (1,)))
    requires_grad = tensor.requires_grad and tensor.is_leaf
    return build_copy, (data, tensor.dtype, shape, stride, requires_grad)


def _is_librarys_own(code: Any) -> bool:
    """Whether it is a class or a function that every worker finds under its name."""
    if (
        isinstance(code, types.ModuleType)
        or str(home := home_of(code)).partition(".")[0] not in _LIBRARIES
    ):
        return False
    namespace = getattr(sys.modules.get(home), "__dict__", {})
    return home == code.__module__ and namespace.get(code.__qualname__) is code


def _can_be_sent(value: Any) -> bool:
    try:
        if type(value) not in (bool, int, float, str, type(None)):
            SharingPickler(lambda _: False, {}).dumps(value)
    except Exception:
        return False
    return True


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _itself(value: Any) -> Any:
    return value


def _global_generator(number: int) -> Any:
    """`from random import random` gives a method of one, which must not get a copy."""
    owners: Any = random.random, np.random.rand
    return (torch.default_generator, *(each.__self__ for each in owners))[number]


#: Their numbers, by their ids.
GLOBAL_GENERATORS = {id(_global_generator(number)): number for number in range(3)}


def _is_module_subclass(value: Any) -> bool:
    """Such as torch.backends: of a subclass, which cloudpickle does not take for a module."""
    return (
        type(value) is not types.ModuleType
        and issubclass(type(value), types.ModuleType)
        and sys.modules.get(value.__name__) is value
    )


def _restore_code(pickled: bytes, filename: str) -> types.CodeType:
    def named(code: types.CodeType) -> types.CodeType:
        inner = (named(c) if isinstance(c, types.CodeType) else c for c in code.co_consts)
        return code.replace(co_filename=filename, co_consts=tuple(inner))

    return named(pickle.loads(pickled))


@functools.lru_cache(maxsize=1024)
def _is_importable(package: str, _search_path: tuple[str, ...]) -> bool:
    """False for a module loaded straight from a file, which a worker would not find by name."""
    if package == "__main__":  # cloudpickle sends this one by value itself.
        return True
    for finder in sys.meta_path:
        with contextlib.suppress(AttributeError, ImportError, ValueError):
            spec = finder.find_spec(package, None)
            if spec is not None:
                return True
    return False


def _reduce_module(module: nn.Module) -> Any:
    if nn.utils.parametrize.is_parametrized(module):
        # These refuse pickling only because their class is made at run time.
        return copyreg.__newobj__, (type(module),), vars(module)  # type: ignore[attr-defined]
    return reduce_compiled(module)


def _reduce_optimizer(optimizer: torch.optim.Optimizer) -> Any:
    if type(optimizer).__getstate__ is not torch.optim.Optimizer.__getstate__:
        return NotImplemented
    # The inherited __getstate__ drops hooks and a subclass's own attributes. `step` is the
    # wrapper that a scheduler installs, and schedulers stay with the driver.
    state = {name: value for name, value in vars(optimizer).items() if name != "step"}
    return copyreg.__newobj__, (type(optimizer),), state  # type: ignore[attr-defined]


class SharingPickler(_Pickler):
    def __init__(
        self, buffer_callback: Callable[[Any], bool], substitutes: Mapping[int, tuple[Any, ...]]
    ) -> None:
        super().__init__(buffer_callback)
        self._substitutes = substitutes
        self.aliases = Aliases()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap):
            raise TypeError("a memory-mapped array would have to be copied whole")
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        attributes, hooks = attributes_of(tensor), gradient_hooks(tensor)
        state = (attributes, *hooks) if attributes or any(hooks) else None
        making = self._substitutes.get(id(tensor)) or self._as_view(tensor)
        return *making, state, None, None, set_tensor_state

    def _as_view(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        plain = tensor.resolve_conj().resolve_neg()
        memory = plain.untyped_storage()
        key = (plain.device, memory.data_ptr() or id(tensor), memory.nbytes())
        if key not in self.aliases:
            self.aliases[key] = Storage(plain)
        storage = self.aliases[key]
        storage.views.append(tensor)
        view = (plain.dtype, plain.storage_offset(), tuple(plain.shape), plain.stride())
        is_parameter = isinstance(tensor, nn.Parameter)
        arguments = (storage, *view, tensor.requires_grad and tensor.is_leaf, is_parameter)
        return build_view, arguments


class _FingerprintPickler(_Pickler):
    def __init__(self) -> None:
        self.contents = contents = Contents()

        def keep_inside(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= SHARED_BUFFER_BYTES:
                contents.large_buffers.append(raw)
            return raw.nbytes < SHARED_BUFFER_BYTES

        super().__init__(keep_inside)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | types.FunctionType):
            if "<" not in value.__qualname__:
                self.modules.add(value.__module__)
        elif isinstance(value, nn.Module):
            self.contents.networks.append(value)
        elif isinstance(value, torch.amp.GradScaler):
            self.contents.scalers.append(value)
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        self.contents.tensors.append(tensor)
        identity = (id(tensor), tensor.data_ptr(), write_count(tensor), tensor.requires_grad)
        return OrderedDict, (), (identity, attributes_of(tensor), gradient_hooks(tensor))


class _SkippingPickler(_FingerprintPickler):
    """Leaves out each object that cannot be pickled."""

    def reducer_override(self, value: Any) -> Any:
        try:
            reduced = super().reducer_override(value)
            if reduced is not NotImplemented or isinstance(value, type | types.FunctionType):
                return reduced
            reduce = self.dispatch_table.get(type(value))
            reduced = reduce(value) if reduce else value.__reduce_ex__(5)
            if isinstance(reduced, str):  # A name, under which it must be found.
                pickle.dumps(value)
            return reduced
        except Exception:
            return tuple, ()
