"""What a step can change of the model's own layers, other than their values and attributes."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

from torch import nn

from paralleltrain.compat.modules import hook_tables, own_children, own_parameters
from paralleltrain.serialization.user_code import home_of, is_code, is_users
from paralleltrain.state.model_state import ATTRIBUTE, Key
from paralleltrain.state.reachable.places import Place

_MODE, _GRADIENT = map(operator.attrgetter, ("training", "requires_grad"))


class Flags(Place):
    """Which layers are in training mode, and which parameters require gradients."""

    def __init__(self, modules: Mapping[nn.Module, str]) -> None:
        super().__init__("", list(modules))
        self._keys: list[Key] = [(ATTRIBUTE, number, "training") for number in range(len(modules))]
        self._parameters = []
        for number, module in enumerate(modules):
            for name, each in own_parameters(module).items():
                if each is not None:
                    self._keys.append((ATTRIBUTE, number, f"{name}.requires_grad"))
                    self._parameters.append(each)
        self._paths, self._before = list(modules.values()), self._read()

    def has_changed(self, thorough: bool) -> bool:
        if self._read() == self._before:
            return False
        _, number, name = next(iter(self.changes()))
        self.path = f"{self._paths[number]}.{name}"
        return True

    def changes(self) -> dict[Key, bool]:
        triples = zip(self._keys, self._read(), self._before, strict=True)
        return {key: now for key, now, before in triples if now != before}

    def accept(self) -> None:
        self._before = self._read()

    def _read(self) -> list[bool]:
        return [*map(_MODE, self.value), *map(_GRADIENT, self._parameters)]


class Structure(Place):
    """Each layer's layers, and the user's hooks. A library may add its own on first use."""

    def __init__(self, modules: Mapping[nn.Module, str]) -> None:
        super().__init__("the model's layers or hooks", list(modules))
        self._children = [table for each in modules if (table := own_children(each))]
        self._hooks = [table for each in modules for table in hook_tables(each)]
        self._count = sum(map(len, self._hooks))
        self._layers, self._users_hooks = self._read_layers(), self._read_hooks()

    def has_changed(self, thorough: bool) -> bool:
        if self._read_layers() != self._layers:
            return True
        if (count := sum(map(len, self._hooks))) != self._count or thorough:
            if self._read_hooks() != self._users_hooks:
                return True
            self._count = count
        return False

    def _read_layers(self) -> list[Any]:
        return list(itertools.chain.from_iterable(each.values() for each in self._children))

    def _read_hooks(self) -> list[Any]:
        hooks = (each for table in self._hooks for each in table.values())
        inner = (getattr(each, "__func__", getattr(each, "func", each)) for each in hooks)
        return [each for each in inner if is_users(home_of(each if is_code(each) else type(each)))]
