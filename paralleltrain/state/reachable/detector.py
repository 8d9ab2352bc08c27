"""Telling quickly that nothing a job can reach has changed, where a pickle takes longer."""

import collections
import enum
import functools
import gc
import logging
import operator
import pathlib
import re
import types
import weakref
from collections.abc import Container, Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from paralleltrain.compat.compiled import is_compiler
from paralleltrain.compat.tensor_internals import gradient_hooks, write_count
from paralleltrain.serialization.patches import general_patches, patches_of
from paralleltrain.serialization.pickling import GLOBAL_GENERATORS
from paralleltrain.serialization.tensors import is_dense
from paralleltrain.serialization.user_code import (
    Reach,
    function_in,
    globals_in,
    home_of,
    is_code,
    is_users,
)

_CONSTANTS = (
    *(type(None), type(...), int, float, complex, str, bytes, range, slice, enum.Enum, re.Pattern),
    *(np.generic, np.dtype, np.ufunc, torch.dtype, torch.device, torch.memory_format, torch.layout),
    *(pathlib.PurePath, logging.Logger, weakref.ref, types.CodeType, types.MethodDescriptorType),
)
_CONTAINERS = (dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque)
#: All that these hold is other objects, which the garbage collector can list.
_TRANSPARENT = (
    *(*_CONTAINERS, object, tuple, frozenset, functools.partial),
    *(types.SimpleNamespace, types.MethodType, types.CellType),
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_MISSING = object()
_parts_of_function = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")


class ChangeDetector:
    """Remembers which object refers to which. An equal value in another's place is a change.

    Hyperparameters do not count. Nor does a write to a tensor that torch does not see.

    Args:
        compared: The ids of the tensors whose values the caller compares, or need not.
    """

    def __init__(self, job: Any, optimizers: Sequence[Optimizer], compared: Container[int]) -> None:
        #: False if the job holds something that only its pickle shows, such as an array.
        self.is_complete = True
        self._compared, self._reach = compared, Reach()
        self._holders: list[Any] = []
        self._sized: list[Sized] = []
        self._entries: list[tuple[Mapping[str, Any], str]] = []
        self._functions: list[types.FunctionType] = []
        self._tensors: list[torch.Tensor] = []
        self._classes: list[type] = []
        self._groups = {id(group) for each in optimizers for group in each.param_groups}
        self._walk([job, *optimizers])
        self._objects, self._values = self._read() if self.is_complete else ([], [])
        self._patches = self._read_patches()

    def has_changed(self, with_patches: bool) -> bool:
        """Always, unless it `is_complete`. Looking for patches of libraries takes the longest."""
        if not self.is_complete:
            return True
        objects, values = self._read()
        if not _are_identical(objects, self._objects) or values != self._values:
            return True
        return with_patches and not _are_identical(self._read_patches(), self._patches)

    def _read(self) -> tuple[list[Any], list[Any]]:
        """What must be identical, and what must be equal."""
        objects = gc.get_referents(*self._holders)
        objects += [table.get(name, _MISSING) for table, name in self._entries]
        objects += [part for each in self._functions for part in _parts_of_function(each)]
        values: list[Any] = list(map(len, self._sized))
        for each in self._tensors:
            writes = id(each) in self._compared or write_count(each)
            form = each.data_ptr(), each.shape, each.stride(), each.dtype, each.requires_grad
            values.append((form, writes, gradient_hooks(each)))
        return objects, values

    def _read_patches(self) -> list[Any]:
        return [each.value for each in patches_of(self._classes) + general_patches()]

    def _walk(self, waiting: list[Any]) -> None:
        seen: dict[int, Any] = dict(GLOBAL_GENERATORS)
        while waiting and self.is_complete:
            while waiting and self.is_complete:
                value = waiting.pop()
                if not isinstance(value, _CONSTANTS) and id(value) not in seen:
                    seen[id(value)] = value
                    waiting += self._visit(function_in(value))
            for owner, name in self._reach.new_variables():
                waiting += self._note_entries(vars(owner), [name])
            self._classes = [each for each in self._reach.classes if not _is_native(each)]
            values = self._read_patches()
            waiting += [v for v in values if not isinstance(v, _CONSTANTS) and id(v) not in seen]
        self.is_complete &= not {"environ", "getenv"} & self._reach.names.keys()

    def _visit(self, value: Any) -> Iterable[Any]:
        """Note how to read the value, and return what it refers to."""
        if is_code(value):
            return self._of_code(value)
        if isinstance(value, types.BuiltinFunctionType):
            return [value.__self__]
        if id(value) in self._groups:
            return self._note_entries(value, ["params"])
        if type(value) in (torch.Tensor, nn.Parameter) and is_dense(value):
            self._tensors.append(value)
            return [vars(value)]
        if is_compiler(value):
            return ()
        if next(filter(_is_native, type(value).__mro__)) not in _TRANSPARENT:
            self.is_complete = False
            return ()
        getattr(value, "__dict__", None)  # Python makes it on first use, which would be a change.
        self._holders.append(value)
        self._sized += [value] if type(value) in _CONTAINERS else []
        return gc.get_referents(value)

    def _of_code(self, code: Any) -> Iterable[Any]:
        self._reach.add(code)
        is_own = is_users(home_of(code))
        if not isinstance(code, types.FunctionType):
            self._sized += [vars(code)] if is_own else []
            return ()
        self._functions.append(code)
        named = self._note_entries(code.__globals__, globals_in(code.__code__) if is_own else ())
        return [*named, *_parts_of_function(code), *(code.__closure__ or ()), vars(code)]

    def _note_entries(self, table: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
        entries = [(table, name) for name in names]
        self._entries += entries
        return [table.get(name) for _, name in entries]


def _are_identical(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _is_native(kind: type) -> bool:
    """Whether it is written in C, and so may hold more than its attributes."""
    if kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE:
        return True
    return isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
