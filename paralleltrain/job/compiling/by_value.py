"""Letting the compiler keep its graphs of code that has reached a worker by value.

Such code, as a script's or a notebook's, is made anew by every pickle that a worker opens, and its
globals belong to no module. The compiler knows code by its identity, and globals by their module.
"""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from paralleltrain.compat.inductor import has_own_graphs
from paralleltrain.serialization.user_code import function_in

#: The first of all equal code objects that this process has compiled.
_known_code: dict[types.CodeType, types.CodeType] = {}


class _StandIn(types.ModuleType):
    """A module whose variables are the latest globals of its name."""

    __slots__ = ("_latest",)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """Otherwise torch 2.14 ties a graph to the globals of the replica that has compiled it."""
        return self._latest

    def __getattr__(self, name: str) -> Any:
        try:
            return self._latest[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self._latest[name] = value


class CodeByValue:
    """That of a replica's regions. It finds none where their code has been imported."""

    def __init__(self, regions: list[nn.Module]) -> None:
        self._modules = list(nn.ModuleList(regions).modules())
        self._classes: list[type[nn.Module]] = list(dict.fromkeys(map(type, self._modules)))
        self._methods: list[Any] = []
        self._scopes: list[dict[str, Any]] = []

    @contextlib.contextmanager
    def as_if_imported(self) -> Iterator[None]:
        if (methods := [each.forward for each in self._classes]) != self._methods:
            self._adopt(is_new_replica=not self._methods)
            self._methods = methods
        names = [scope["__name__"] for scope in self._scopes]
        for scope, name in zip(self._scopes, names, strict=True):
            scope["__name__"] = alias = f"_by_value_{name.replace('.', '_')}"
            if alias not in sys.modules:
                sys.modules[alias] = _StandIn(alias)
            object.__setattr__(sys.modules[alias], "_latest", scope)
        try:
            yield
        finally:
            for scope, name in zip(self._scopes, names, strict=True):
                scope["__name__"] = name

    def _adopt(self, is_new_replica: bool) -> None:
        functions = list(self._functions())
        for function in functions:
            known = _known_code.setdefault(code := function.__code__, code)
            # A graph that begins in the code itself reads the globals of an earlier replica.
            if is_new_replica and has_own_graphs(known):
                known = _known_code[code] = code
            function.__code__ = known
        self._scopes = list({id(each.__globals__): each.__globals__ for each in functions}.values())

    def _functions(self) -> Iterator[types.FunctionType]:
        waiting = [*self._classes, *(v for each in self._modules for v in vars(each).values())]
        seen: set[int] = set()
        while waiting:
            value = function_in(waiting.pop())
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, type):
                waiting += [*vars(value).values(), *value.__bases__]
            elif not isinstance(value, types.FunctionType):
                waiting.append(type(value))
            elif _is_by_value(value):
                yield value
                waiting += value.__globals__.values()


def _is_by_value(function: types.FunctionType) -> bool:
    name = function.__globals__.get("__name__")
    if not isinstance(name, str) or name.startswith("namedtuple_"):
        return False
    return getattr(sys.modules.get(name), "__dict__", None) is not function.__globals__
