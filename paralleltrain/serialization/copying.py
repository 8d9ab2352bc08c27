"""Copying a model, round the traps of `copy.deepcopy`."""

import copy
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from paralleltrain.compat.compiled import COMPILED_CALL
from paralleltrain.serialization.user_code import globals_in


def copy_model(model: nn.Module, shared: Iterable[torch.Tensor] = ()) -> nn.Module:
    """A copy that computes the same, and has only the `shared` tensors in common with `model`."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    closures = _Closures(model, memo)
    with _ComputedTensors():
        copied = copy.deepcopy(model, memo)
        for module in model.modules():
            # `Module.compile` leaves this, and deepcopy drops it.
            if (compiled := vars(module).get(COMPILED_CALL)) and id(module) in memo:
                vars(memo[id(module)])[COMPILED_CALL] = copy.deepcopy(compiled, memo)
        closures.fill()
    return copied


class _ComputedTensors(TorchFunctionMode):
    """deepcopy refuses computed tensors, such as those that weight_norm leaves on a layer."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


class _Closures:
    """Copies, in deepcopy's memo, of the functions that close over a part of the model.

    deepcopy shares functions. A hook that mentions `self`, or a compiled `forward`, would go on
    reading and writing the original.
    """

    def __init__(self, model: nn.Module, memo: dict[int, Any]) -> None:
        self._memo = memo
        self._unfilled: list[tuple[Any, Any]] = []
        attributes = [value for module in model.modules() for value in vars(module).values()]
        containers = [each for each in attributes if isinstance(each, dict | list | torch.Tensor)]
        parts = (*model.modules(), *model.parameters(), *model.buffers(), *containers)
        self._leads_to_model = {id(part): True for part in parts}
        for value in attributes:
            for each in (value, *_items(value)):
                self._visit(each)

    def fill(self) -> None:
        """Point the copied functions at the copied model, once that exists."""
        for function, copied in self._unfilled:
            for cell, new in zip(function.__closure__ or (), copied.__closure__ or (), strict=True):
                if new is not cell:
                    new.cell_contents = self._moved(cell.cell_contents)
            if copied.__globals__ is not function.__globals__:
                copied.__globals__.update(self._moved_values(_globals_of(function)))
            copied.__defaults__ = tuple(map(self._moved, function.__defaults__ or ())) or None
            copied.__kwdefaults__ = self._moved_values(function.__kwdefaults__ or {})
            vars(copied).update(self._moved_values(vars(function)))

    def _visit(self, value: Any) -> bool:
        """Whether `value` leads to the model. If so, each function on the way is copied."""
        if isinstance(value, types.MethodType):
            return self._visit(value.__self__)
        if isinstance(value, functools.partial):
            return self._visit_all((value.func, *value.args, *value.keywords.values()))
        if type(value) in (list, tuple, dict) and id(value) not in self._leads_to_model:
            self._leads_to_model[id(value)] = False  # It may hold itself.
            self._leads_to_model[id(value)] = self._visit_all(_items(value))
        if isinstance(value, types.FunctionType) and id(value) not in self._leads_to_model:
            self._leads_to_model[id(value)] = False  # A function may close over itself.
            cells = value.__closure__ or ()
            leading = [self._visit_all(_contents(cell)) for cell in cells]
            defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
            by_global = any(self._leads_to_model.get(id(v)) for v in _globals_of(value).values())
            if self._visit_all(defaults) or any(leading) or by_global:
                own = (
                    types.CellType() if new else c for c, new in zip(cells, leading, strict=True)
                )
                space = dict(value.__globals__) if by_global else value.__globals__
                copied = types.FunctionType(value.__code__, space, closure=tuple(own))
                self._leads_to_model[id(value)], self._memo[id(value)] = True, copied
                self._unfilled.append((value, copied))
        return self._leads_to_model.get(id(value), False)

    def _visit_all(self, values: Iterable[Any]) -> bool:
        return sum(map(self._visit, values)) > 0  # `any` would stop at the first.

    def _moved(self, value: Any) -> Any:
        return copy.deepcopy(value, self._memo) if self._visit(value) else value

    def _moved_values(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._moved(value) for name, value in values.items()}


def _globals_of(function: Any) -> dict[str, Any]:
    space = function.__globals__
    return {name: space[name] for name in globals_in(function.__code__) if name in space}


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list | tuple) else ()


def _contents(cell: types.CellType) -> Iterator[Any]:
    try:
        yield cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return
