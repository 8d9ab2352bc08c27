"""What an object or a function can reach, found without running, pickling or copying it."""

import collections
import contextlib
import dis
import functools
import gc
import inspect
import itertools
import logging
import threading
import types
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from paralleltrain.compat.tensor_internals import write_count
from paralleltrain.serialization.tensors import is_dense, tensor_bytes
from paralleltrain.serialization.user_code import function_in, home_of, is_users

_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes, range])
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)
_CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)
_OPAQUE = (types.ModuleType, logging.Logger, threading.Thread, torch.dtype, torch.device)
# Their objects are large, and a collator of Transformers holds a model only for its configuration.
_OPAQUE_PACKAGES = ("transformers", "tokenizers", "tqdm", "_pytest")
#: Of a longer container, a few items stand for all.
_MOST_ITEMS, _SAMPLED_ITEMS = 64, 4
_MOST_OBJECTS = 20_000
_MOST_COMPARED_ITEMS, _MOST_COMPARED_BYTES = 100_000, 1 << 20
# Nominal seconds to pickle and load a tensor, a plain value, any other object, and a byte.
_TENSOR, _ATOM, _OBJECT, _BYTE = 4e-5, 1e-7, 2e-6, 2e-10


class Variable(NamedTuple):
    """One of a module's or a class's."""

    namespace: Mapping[str, Any]
    name: str

    @property
    def value(self) -> Any:
        return self.namespace.get(self.name)


class References:
    """It follows attributes, items, closures, frames, and the globals that the user's code names.

    Args:
        enters_networks: Whether to look inside modules that have weights.
        skips_ours: Leave out what only this library's own listeners hold, and so never change.
    """

    def __init__(
        self, roots: Mapping[str, Any], enters_networks: bool = False, skips_ours: bool = False
    ) -> None:
        #: What can change, with its path, by its identity. Views of one memory have the same.
        self.objects: dict[Hashable, tuple[str, Any]] = {}
        self.variables: dict[Hashable, Variable] = {}
        #: The keys of the variables that the code may assign to.
        self.assigned: set[Hashable] = set()
        #: The names of all the attributes and variables that it assigns to.
        self.assigned_names: set[str] = set()
        #: Roughly what it would take to send the roots to a worker.
        self.sending_seconds = 0.0
        self._enters_networks = enters_networks
        seen: dict[tuple[int, bool], Any] = {}
        waiting = collections.deque((path, root, 1.0, False) for path, root in roots.items())
        while waiting and len(seen) < _MOST_OBJECTS:
            path, value, copies, is_ours = waiting.popleft()
            if skips_ours:
                home = _home_of(value)
                is_ours = home.startswith("paralleltrain.") or (is_ours and not is_users(home))
            if type(value) in _ATOMS or (id(value), is_ours) in seen:
                continue
            seen[id(value), is_ours] = value
            if not is_ours:
                self._note(path, value, copies)
            if issubclass(type(value), (dict, *_SEQUENCES)) and _length(value) > _MOST_ITEMS:
                copies *= _length(value) / _SAMPLED_ITEMS
            for name, part in self._parts(value):
                self.sending_seconds += copies * _ATOM
                if type(part) not in _ATOMS:
                    waiting.append((f"{path}.{name}", part, copies, is_ours))

    def of_type(self, *kinds: type) -> list[tuple[str, Any]]:
        return [each for each in self.objects.values() if issubclass(type(each[1]), kinds)]

    def _note(self, path: str, value: Any, copies: float) -> None:
        kind = type(value)
        if issubclass(kind, torch.Tensor | np.ndarray):
            size = value.nbytes if issubclass(kind, np.ndarray) or _has_memory(value) else 0
            each = _OBJECT if issubclass(kind, np.ndarray) else _TENSOR
            self.sending_seconds += copies * (each + size * _BYTE)
        else:
            self.sending_seconds += copies * _OBJECT
        if not issubclass(kind, (*_CODE, *_OPAQUE, tuple, frozenset)):
            self.objects.setdefault(identity(value), (path, value))

    def _parts(self, value: Any) -> Iterator[tuple[Any, Any]]:
        kind = type(value)
        if issubclass(kind, (torch.Tensor, np.ndarray, np.generic, *_OPAQUE)):
            return
        if issubclass(kind, _CODE):
            yield from self._parts_of_code(value)
            return
        if _is_closed(kind) or (not self._enters_networks and has_weights(value)):
            return
        if issubclass(kind, (dict, *_SEQUENCES)):
            count = _MOST_ITEMS if _length(value) <= _MOST_ITEMS else _SAMPLED_ITEMS
            with contextlib.suppress(RuntimeError):  # Another thread is filling it.
                items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
                yield from list(itertools.islice(items, count))
        elif kind is types.GeneratorType:
            if (frame := value.gi_frame) is not None:
                yield from list(frame.f_locals.items())
                yield from self._globals(frame.f_code, frame.f_globals)
        elif issubclass(kind, Iterator) or kind is types.CellType or hasattr(kind, "__slots__"):
            own = _attributes(value)
            held = (each for each in gc.get_referents(value) if each is not own)
            yield from () if own else enumerate(itertools.islice(held, _MOST_ITEMS))
        yield from list(_attributes(value).items())
        yield "class", kind

    def _parts_of_code(self, code: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(code, type):
            for each in (each for each in code.__mro__ if is_users(each.__module__)):
                for name, member in list(vars(each).items()):
                    member = function_in(member)
                    if isinstance(member, types.FunctionType):
                        yield from [] if name == "__init__" else [(name, member)]
                    elif not name.startswith(("__", "_abc_")):
                        self.variables[id(each), name] = Variable(vars(each), name)
                        yield name, member
        elif isinstance(code, types.FunctionType):
            yield from zip(code.__code__.co_freevars, code.__closure__ or (), strict=True)
            yield "defaults", (code.__defaults__, code.__kwdefaults__)
            yield from self._globals(code.__code__, code.__globals__)
        elif isinstance(code, functools.partial):
            yield from [("func", code.func), *enumerate(code.args), *code.keywords.items()]
        elif isinstance(code, types.MethodType) and (used := _used_by(code)) is not None:
            # A trainer's `self.collate` does not reach `self.model`.
            self.objects.setdefault(id(code.__self__), ("self", code.__self__))
            yield from used.items()
        else:
            yield from [("self", code.__self__), ("func", getattr(code, "__func__", None))]

    def _globals(self, code: types.CodeType, space: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        if not is_users(space.get("__name__")):
            return
        read, attributes, assigned = _names_in(code)
        self.assigned_names |= assigned
        found = [Variable(space, name) for name in read]
        modules = (each.value for each in found if isinstance(each.value, types.ModuleType))
        for module in [each for each in modules if is_users(each.__name__)]:
            found += [Variable(vars(module), name) for name in attributes if name in vars(module)]
        for each in found:
            key = id(each.namespace), each.name
            self.variables[key] = each
            self.assigned |= {key} if each.name in assigned else set()
            yield each.name, each.value


class Snapshot:
    """What some objects and variables hold, one level deep, to tell later what has changed."""

    def __init__(self, objects: Iterable[tuple[str, Any]], variables: Iterable[Variable]) -> None:
        self._held = [(path, each, _contents(each)) for path, each in objects]
        self._variables = [(each, each.value) for each in variables]

    @property
    def is_complete(self) -> bool:
        """False if something is too large to compare."""
        return not any(type(held) is int for *_, held in self._held)

    def changes(self) -> Iterator[tuple[str, bool]]:
        """The path of each, and whether it has only filled an empty place, as a cache does."""
        for variable, before in self._variables:
            if not _is_same(before, variable.value):
                yield variable.name, before is None
        for path, each, before in self._held:
            now = _contents(each)
            if type(before) is not dict or type(now) is not dict:
                yield from [(path, isinstance(each, dict))] if before != now else []
                continue
            for key in before.keys() | now.keys():
                if key not in before or key not in now:
                    yield f"{path}.{key}", key in now and not isinstance(each, _SEQUENCES)
                elif not _is_same(before[key], now[key]):
                    yield f"{path}.{key}", before[key] is None

    def put_back(self) -> None:
        """Undo what has happened, but to the values of tensors and arrays."""
        for variable, before in self._variables:
            if type(variable.namespace) is dict and variable.value is not before:
                variable.namespace[variable.name] = before
        for _, each, before in self._held:
            if type(before) is int and isinstance(each, list):
                del each[before:]
            elif type(before) is dict:
                _put_back(each, before)


def _put_back(value: Any, before: dict[Any, Any]) -> None:
    if type(now := _contents(value)) is not dict:
        return
    if now.keys() == before.keys() and all(now[key] is before[key] for key in now):
        return
    if isinstance(value, types.CellType):
        value.cell_contents = before.get(0)
    elif isinstance(value, list | collections.deque | set):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(before.values())
    else:
        entries = value if isinstance(value, dict) else _attributes(value)
        for key in entries.keys() - before.keys():
            del entries[key]
        for key in [key for key in before if now.get(key, entries) is not before[key]]:
            entries[key] = before[key]


def identity(value: Any) -> Hashable:
    while issubclass(type(value), np.ndarray) and isinstance(value.base, np.ndarray | torch.Tensor):
        value = value.base
    if issubclass(type(value), np.ndarray):
        return "memory", value.ctypes.data
    return ("memory", value.untyped_storage().data_ptr()) if _has_memory(value) else id(value)


def has_weights(value: Any) -> bool:
    return issubclass(type(value), nn.Module) and next(value.parameters(), None) is not None


def _home_of(value: Any) -> str:
    """The module of a function, or of the class of an object or of a method's object."""
    owner = value.__self__ if type(value) is types.MethodType else value
    return str(home_of(owner if type(owner) is types.FunctionType else type(owner)))


def _has_memory(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and is_dense(value) and value.numel() > 0


def _length(container: Any) -> int:
    """A subclass's own `__len__` is not asked."""
    return next(k for k in (dict, *_SEQUENCES) if isinstance(container, k)).__len__(container)


def _attributes(value: Any) -> dict[str, Any]:
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return own if isinstance(own, dict) else {}


def _contents(value: Any) -> Any:
    """A dict of its parts, a checksum, or only its size if it is large."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        is_small = _has_memory(value) and value.is_cpu and value.nbytes <= _MOST_COMPARED_BYTES
        return (zlib.crc32(tensor_bytes(value).data) if is_small else write_count(value),)
    if issubclass(kind, np.ndarray):
        return (zlib.crc32(value.tobytes()),) if value.nbytes <= _MOST_COMPARED_BYTES else 0
    if issubclass(kind, (dict, *_SEQUENCES)):
        if _length(value) > _MOST_COMPARED_ITEMS:
            return _length(value)
        return dict(dict.items(value) if issubclass(kind, dict) else enumerate(value))
    if kind is types.CellType:
        return dict(enumerate(gc.get_referents(value)))
    return {} if _is_closed(kind) else dict(_attributes(value))


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and type(now) in _ATOMS and before == now)


def _is_closed(kind: type) -> bool:
    """Of this library's own objects, only those that hold the user's data are looked into."""
    package, _, rest = str(kind.__module__).partition(".")
    is_own = package == "paralleltrain" and not rest.startswith(("data", "estimator", "session"))
    return is_own or package in _OPAQUE_PACKAGES


def _used_by(method: types.MethodType) -> dict[str, Any] | None:
    """Its object's attributes and methods that it leads to; None if it may use any."""
    owner, waiting = method.__self__, [method.__func__]
    found: dict[str, Any] = {"func": method.__func__}
    if isinstance(owner, (type, nn.Module, dict, *_SEQUENCES)) or not _attributes(owner):
        return None
    while waiting:
        function = waiting.pop()
        if type(function) is not types.FunctionType or _passes_self_on(function.__code__):
            return None
        for name in (n for n in function.__code__.co_names if n not in found):
            if (part := inspect.getattr_static(owner, name, None)) is not None:
                found[name] = function_in(part)
                is_bound = isinstance(part, types.FunctionType | property | classmethod)
                waiting += [found[name]] if is_bound and name not in _attributes(owner) else []
    return found


@functools.lru_cache(maxsize=4096)
def _passes_self_on(code: types.CodeType) -> bool:
    """Whether it does more with its first argument than to name an attribute."""
    if not code.co_argcount or code.co_varnames[0] in code.co_cellvars or "super" in code.co_names:
        return True
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if "LOAD_FAST" in step.opname and code.co_varnames[0] in names:
            is_named = following.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
            if not is_named or code.co_varnames[0] in names[:-1]:
                return True
    return False


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str], set[str]]:
    """The globals that it names, the attributes, and those of either that it assigns to."""
    steps = list(dis.get_instructions(code))
    read = [each.argval for each in steps if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    assigned = {each.argval for each in steps if each.opname in ("STORE_GLOBAL", "STORE_ATTR")}
    attributes = list(code.co_names)
    for inner in (_names_in(c) for c in code.co_consts if isinstance(c, types.CodeType)):
        read, attributes, assigned = read + inner[0], attributes + inner[1], assigned | inner[2]
    return read, attributes, assigned
