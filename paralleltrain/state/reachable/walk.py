"""Finding the places that a job can reach, nearest first."""

import argparse
import collections
import enum
import functools
import inspect
import logging
import pathlib
import re
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler
from torch.utils.hooks import RemovableHandle

from paralleltrain.compat.compiled import COMPILED_CALL, is_compiler
from paralleltrain.compat.huggingface import HOOKS_INSTALLED, reduce_global
from paralleltrain.compat.modules import BOOKKEEPING, hook_tables, own_buffers, own_parameters
from paralleltrain.compat.optimizer_steps import BASE_ATTRIBUTES, step_hooks
from paralleltrain.job.job import Job
from paralleltrain.optim.groups import optimizer_attributes
from paralleltrain.serialization.pickling import GLOBAL_GENERATORS
from paralleltrain.serialization.tensors import is_dense
from paralleltrain.serialization.user_code import (
    Reach,
    function_in,
    globals_in,
    home_of,
    is_code,
    is_users,
    names_in,
)
from paralleltrain.state.model_state import BUFFER, PARAMETER, ModelState, only, plain_attributes
from paralleltrain.state.reachable import places
from paralleltrain.state.reachable.layers import Flags, Structure
from paralleltrain.state.reachable.places import LONG, MISSING, Place
from paralleltrain.state.structure import derived_weights, structure_digest, tracked_tensors

_CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, range, slice, frozenset, enum.Enum, re.Pattern),
    *(np.generic, np.dtype, np.ufunc, np.memmap, torch.dtype, torch.device, torch.memory_format),
    *(pathlib.PurePath, logging.Logger, weakref.ref, RemovableHandle),
)
#: Its hooks lead to objects that it keeps in step itself.
_ENGINE = ("paralleltrain.worker.", "paralleltrain.job.compiling.")
_CONTAINERS = (list, dict, set, collections.deque)
_Children = Iterable[tuple[str, Any]]


def places_in(
    job: Job,
    state: ModelState,
    others: Mapping[str, Any],
    ignored: Iterable[Any] = (),
    is_training: bool = True,
) -> list[Place]:
    """As they are now.

    Args:
        others: What else the job's code can reach, by name.
        ignored: The engine's own objects, which its hooks on the model refer to.
        is_training: The engine keeps buffers, and numbers on modules, in step.
    """
    found = _Walk(state, list(ignored), is_training).run([*_roots(job, state), *others.items()])
    roots = reversed(job.named_roots().items())
    paths = {each: path for name, root in roots for path, each in root.named_modules(prefix=name)}
    modules = {each: paths[each] for each in state.modules}
    return [*found, Flags(modules), Structure(modules)]


def storable_places_in(job: Job, state: ModelState, listeners: Iterable[Any]) -> list[Place]:
    """Without opaque objects, and without data, whose position a checkpoint holds apart."""
    roots, stateful = list(_roots(job, state)), []
    for each in listeners:
        name = type(each).__name__
        hooks = {n: getattr(each, n) for n in dir(each) if n.startswith("on_")}
        functions = [getattr(hook, "__func__", hook) for hook in hooks.values()]
        roots += [(name, function) for function in functions if is_users(home_of(function))]
        # With a `state_dict`, it says itself which of its attributes count.
        stateful += [each] if hasattr(each, "state_dict") else []
        roots.append((name, each))
    return _Walk(state, stateful, is_training=True, is_stored=True).run(roots)


def _roots(job: Job, state: ModelState) -> _Children:
    optimizers = [("optimizer", each) for each in state.stateful_optimizers]
    return [*job.named_roots().items(), *vars(job).items(), *optimizers]


class _Walk:
    def __init__(
        self, state: ModelState, ignored: list[Any], is_training: bool, is_stored: bool = False
    ) -> None:
        self._is_training, self._is_stored, self._reach = is_training, is_stored, Reach()
        self._owned = set(map(id, (*state.modules, *state.stateful_optimizers)))
        self._groups = {id(group) for each in state.optimizers for group in each.param_groups}
        kinds = (PARAMETER, BUFFER) if is_training else (PARAMETER,)
        tracked = only(state.scan(with_placed=True), *kinds)
        self._digest = lambda each: structure_digest(each, state, tracked_tensors(state), ignored)
        #: Where they lie, as a view of one changes with it.
        self._tracked = set(map(_storage_of, tracked.values()))
        kept = [*ignored, *state.scalers, *tracked.values(), MISSING]
        #: With the objects, so that no other takes an id.
        self._seen = {id(each): each for each in kept} | GLOBAL_GENERATORS
        self._found: list[Place] = []

    def run(self, roots: _Children) -> list[Place]:
        waiting = collections.deque(roots)
        while waiting:
            path, value = waiting.popleft()
            if not isinstance(value, _CONSTANTS) and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._visit(path, value)
            if not waiting:
                waiting += self._variables()
        return self._found

    def _variables(self) -> Iterator[tuple[str, Any]]:
        by_owner: dict[Any, list[str]] = {}
        for owner, name in self._reach.new_variables():
            by_owner.setdefault(owner, []).append(name)
        for owner, names in by_owner.items():
            yield from self._add(places.Namespace(owner.__name__, owner, vars(owner), names))

    def _visit(self, path: str, value: Any) -> _Children:
        """Note the value if it can change, and return what it refers to."""
        value = function_in(value)
        if str(home_of(value if is_code(value) else type(value))).startswith(_ENGINE):
            return ()
        if is_code(value):
            self._reach.add(value)
            return self._of_function(value) if isinstance(value, types.FunctionType) else ()
        if is_compiler(value) or reduce_global(value) is not NotImplemented:
            return ()
        if isinstance(value, functools.partial):
            return [
                (path, value.func),
                *_items(f"{path}.args", value.args),
                *value.keywords.items(),
            ]
        if inspect.isroutine(value) and not isinstance(value, nn.Module):
            return [
                (path, getattr(value, n, None)) for n in ("__self__", "__func__", "__wrapped__")
            ]
        self._reach.add(type(value))
        if isinstance(value, torch.Tensor | np.ndarray) and value.dtype != object:
            is_lazy = isinstance(value, torch.Tensor) and nn.parameter.is_lazy(value)
            if not is_lazy and _storage_of(value) not in self._tracked:
                self._found.append(places.Array(path, value))
            return ()
        if isinstance(value, places.GENERATORS) and type(value).__name__ != "SystemRandom":
            self._found.append(places.Generator(path, value))
            return ()
        if id(value) in self._owned:
            is_module = isinstance(value, nn.Module)
            return self._of_module(path, value) if is_module else self._of_optimizer(path, value)
        if isinstance(value, (*_CONTAINERS, tuple)):
            return self._of_container(path, value)
        if self._is_stored and isinstance(value, Optimizer):
            self._found.append(places.OtherOptimizer(path, value))
            return ()
        if self._is_stored and not _holds_training_state(value):
            return ()
        if hasattr(value, "__dict__") and _pickles_its_attributes(value):
            return self._add(places.Namespace(path, value, vars(value), skipped=_left_out))
        return self._of_opaque(path, value)

    def _add(self, place: places.Namespace) -> list[tuple[str, Any]]:
        self._found.append(place)
        return [(place.name_of(name), value) for name, value in place.before.items()]

    def _of_container(self, path: str, value: Any) -> _Children:
        self._found += [] if isinstance(value, tuple) else [places.Container(path, value)]
        if len(value) <= LONG:
            return _items(path, value)
        return self._of_opaque(path, value)

    def _of_opaque(self, path: str, value: Any) -> _Children:
        self._found += [] if self._is_stored else [places.Opaque(path, value, self._digest)]
        return ()

    def _of_function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        name, is_own = function.__name__, is_users(home_of(function))
        if "__wrapped__" in vars(function):
            yield name, vars(function)["__wrapped__"]
            if not is_own:  # Such as a compiler's, whose caches are its own affair.
                return
        for each in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield from self._add(places.Cell(*each))
        if is_own:
            home, used = home_of(function), list(globals_in(function.__code__))
            path = "" if home == "__main__" else home
            yield from self._add(places.Namespace(path, function, function.__globals__, used))
            yield from self._add(places.Namespace(name, function, vars(function)))
            defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
            yield from ((f"a default argument of {name}", each) for each in defaults)

    def _of_module(self, path: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
        skipped = _kept_in_step if self._is_training else _bookkeeping
        yield from self._add(places.Namespace(path, module, vars(module), skipped=skipped))
        yield from ((f"{path}.{name}", each) for name, each in module.named_children())
        hooks = (each for table in hook_tables(module) for each in table.values())
        yield from ((f"a hook of {path}", each) for each in hooks)
        for name, each in own_parameters(module).items():
            if type(each) is nn.Parameter:
                own = vars(each)
                yield from self._add(places.Namespace(f"{path}.{name}", each, own, None, _private))
        buffers = own_buffers(module)
        names = [n for n, each in buffers.items() if not (self._is_training and _is_usual(each))]
        if names:
            yield from self._add(places.Namespace(path, buffers, buffers, names))

    def _of_optimizer(self, path: str, optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
        yield from ((f"a hook of {path}", each) for each in step_hooks(optimizer))
        yield from ((path, each) for each in optimizer.param_groups if id(each) not in self._groups)
        if not type(optimizer).__module__.startswith("torch."):
            place = places.Namespace(path, optimizer, vars(optimizer), skipped=_optimizer_state)
            yield from self._add(place)


def _items(path: str, container: Any) -> _Children:
    pairs = container.items() if isinstance(container, dict) else enumerate(container)
    found = ((key, value) for key, value in pairs if not isinstance(value, _CONSTANTS))
    if path.endswith(("._modules", "._parameters", "._buffers")):
        return [(f"{path.rpartition('.')[0]}.{key}", value) for key, value in found]
    return [(f"{path}[{key if isinstance(key, int | str) else ...!r}]", v) for key, v in found]


def _storage_of(value: Any) -> int:
    is_plain = type(value) in (torch.Tensor, nn.Parameter) and is_dense(value)
    return (is_plain and value.untyped_storage().data_ptr()) or id(value)


def _is_usual(buffer: torch.Tensor | None) -> bool:
    return buffer is None or is_dense(buffer)


def _holds_training_state(value: Any) -> bool:
    """Not data, nor a library's progress bar, logger or queue, whose state is of one process."""
    home = type(value).__module__
    if isinstance(value, DataLoader | Dataset | Sampler) or home.startswith("paralleltrain."):
        return False
    is_namespace = isinstance(value, types.SimpleNamespace | argparse.Namespace)
    return is_namespace or is_users(home) or hasattr(type(value), "state_dict")


def _pickles_its_attributes(value: Any) -> bool:
    kind = type(value)
    is_usual = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    is_usual &= not _has_own_state(value) or is_users(home_of(kind))
    return is_usual or isinstance(value, nn.Module | types.SimpleNamespace)


def _has_own_state(value: Any) -> bool:
    usual = getattr(object, "__getstate__", None), nn.Module.__getstate__
    return getattr(type(value), "__getstate__", None) not in usual


def _left_out(value: Any) -> Collection[str]:
    """What its `__getstate__` drops is made on first use, by each process for itself."""
    try:
        kept = value.__getstate__() if _has_own_state(value) else None
    except Exception:
        kept = None
    if not isinstance(kept, dict):
        return (COMPILED_CALL,)
    return [name for name, each in vars(value).items() if kept.get(name, MISSING) is not each]


def _private(owner: Any) -> Collection[str]:
    return [name for name in vars(owner) if name.startswith("_")]


def _bookkeeping(module: nn.Module) -> Collection[str]:
    return {*BOOKKEEPING, HOOKS_INSTALLED, *derived_weights(module), *_left_out(module)}


def _kept_in_step(module: nn.Module) -> Collection[str]:
    setter = type(module).set_extra_state
    extra = () if setter is nn.Module.set_extra_state else names_in(setter.__code__)
    return {*_bookkeeping(module), *plain_attributes(module), *extra}


def _optimizer_state(optimizer: Optimizer) -> Collection[str]:
    return {*BASE_ATTRIBUTES, *optimizer_attributes(optimizer)}
