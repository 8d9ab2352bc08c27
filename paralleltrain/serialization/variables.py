"""Giving a worker's modules and classes the values that they have in the driver."""

import contextlib
import functools
import importlib
import inspect
import io
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cloudpickle

from paralleltrain.errors import NotPicklableError
from paralleltrain.serialization.patches import general_patches, patches_of
from paralleltrain.serialization.user_code import (
    Reach,
    Variable,
    function_in,
    home_of,
    is_code,
    is_users,
)

_MISSING = object()
_FIRST_ENVIRONMENT = dict(os.environ)


class _Setting(NamedTuple):
    module: str
    #: Of the class in that module, or empty.
    qualname: str
    name: str
    value: Any
    #: The code may import its module at any time. Otherwise only a loaded library gets it.
    is_reached: bool
    #: Unless an import gives it.
    owner: Any

    @property
    def path(self) -> str:
        return ".".join(filter(None, self[:3]))


class _Environment:
    """`os.environ`, as an owner of variables. One that is None is not set."""

    __slots__ = ()

    @property
    def __dict__(self) -> dict[str, str]:  # type: ignore[override]
        return dict(os.environ)

    def __reduce__(self) -> Any:
        return type(self), ()

    def __setattr__(self, name: str, value: str | None) -> None:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

    def __delattr__(self, name: str) -> None:
        os.environ.pop(name, None)


class _Unsendable(NamedTuple):
    """A lock or an open file, say. A worker's import must have made one of its own."""

    kind: str


@dataclass
class Outgoing:
    """The variables for a pickle. Their values may bring more code, and so more of them."""

    reach: Reach
    can_be_sent: Callable[[Any], bool]
    #: What it loads as.
    last: Any
    sent: set[Variable] = field(default_factory=set)
    searched: set[type] = field(default_factory=set)

    def __reduce__(self) -> Any:
        reached = dict.fromkeys(filter(_is_needed, self.reach.new_variables()))
        classes = [each for each in self.reach.classes if each not in self.searched]
        patches = patches_of(classes) + ([] if self.sent else general_patches())
        self.searched.update(classes)
        found = reached | dict.fromkeys(patches)
        new = [each for each in found if each not in self.sent]
        self.sent.update(new)
        settings = (self._setting(each, each in reached) for each in new)
        sent = list(filter(None, settings)) if new else self._environment()
        return _receive, (sent, replace(self) if new else self.last)

    def _environment(self) -> list[_Setting]:
        """Those of its variables that the code names, and that workers may have started without."""
        names = self.reach.names if {"environ", "getenv"} & self.reach.names.keys() else ()
        found = ((n, os.environ.get(n)) for n in names if n.isidentifier())
        changed = [(name, value) for name, value in found if value != _FIRST_ENVIRONMENT.get(name)]
        return [_Setting("os", "environ", *each, True, _Environment()) for each in changed]

    def _setting(self, variable: Variable, is_reached: bool) -> _Setting | None:
        owner, value = variable.owner, variable.value
        qualname = owner.__qualname__ if isinstance(owner, type) else ""
        names = home_of(owner), qualname, variable.name
        if _travels_by_value(owner):
            return _Setting(*names, value, True, owner)
        is_value = not is_code(function_in(value))
        if is_value and (isinstance(value, io.IOBase) or not self.can_be_sent(value)):
            # What the code makes on first use, a worker makes too.
            if not is_reached or variable in self.reach.assigned:
                return None
            value = _Unsendable(type(value).__qualname__)
        return _Setting(*names, value, is_reached, None)


class Variables:
    """On a worker: those that came with each of the objects that it has open."""

    _receiving: list[_Setting] | None = None

    def __init__(self, *uses: str) -> None:
        """Where objects have the same variable, the last of the `uses` decides."""
        self._settings: dict[str, list[_Setting]] = {each: [] for each in uses}
        self._originals: list[tuple[Any, str, Any]] = []

    @contextlib.contextmanager
    def opening(self, use: str) -> Iterator[None]:
        """Around the loading of a pickle, whose names must mean what they do after an import."""
        self._undo()
        Variables._receiving = self._settings[use] = []
        try:
            yield
            self._apply()
        except BaseException:
            self.drop(use)
            raise
        finally:
            Variables._receiving = None

    def drop(self, *uses: str) -> None:
        self._undo()
        self._settings |= {each: [] for each in uses}
        self._apply()

    def values(self, use: str) -> dict[str, Any]:
        return {each.path: each.value for each in self._settings[use]}

    def _apply(self) -> None:
        for each in (each for settings in self._settings.values() for each in settings):
            if (owner := each.owner or _imported_owner(each)) is None:
                continue
            original = vars(owner).get(each.name, _MISSING)
            if type(each.value) is _Unsendable:
                _check_kind(each, original)
            elif original is not each.value:
                setattr(owner, each.name, each.value)
                self._originals.append((owner, each.name, original))

    def _undo(self) -> None:
        while self._originals:
            owner, name, original = self._originals.pop()
            if original is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def _imported_owner(setting: _Setting) -> Any:
    if setting.module.partition(".")[0] not in sys.modules and not setting.is_reached:
        return None
    # Another host's library may lack it, and an edited file's code travels by value.
    with contextlib.suppress(ImportError, AttributeError, SyntaxError):
        path = filter(None, setting.qualname.split("."))
        return functools.reduce(getattr, path, importlib.import_module(setting.module))
    return None


def _travels_by_value(owner: Any) -> bool:
    """All pickles with such a class share it, and each gives it methods with globals of its own."""
    by_value = "__main__", *cloudpickle.list_registry_pickle_by_value()
    return isinstance(owner, type) and ("<" in owner.__qualname__ or owner.__module__ in by_value)


def _is_needed(variable: Variable) -> bool:
    """Not what is the same after any import."""
    value = function_in(variable.value)
    if _travels_by_value(variable.owner):
        return True
    if is_code(value):
        return home_of(value) == "__main__"
    # A copy of a sentinel would not be the one that functions have as a default.
    is_bare = type(value).__bases__ == (object,) and getattr(value, "__dict__", None) == {}
    is_sentinel = type(value) is object or (is_bare and is_users(home_of(type(value))))
    return not (is_sentinel or inspect.isroutine(value))


def _check_kind(setting: _Setting, own: Any) -> None:
    if type(own).__qualname__ != setting.value.kind:
        raise NotPicklableError(
            f"{setting.path} is a {setting.value.kind}, which cannot be sent to the workers. "
            "Create it when its module is imported, or use it only in a listener."
        )


def _receive(settings: list[_Setting], rest: Any) -> Any:
    """Called by a pickle as it loads. In the driver it does nothing."""
    if Variables._receiving is not None:
        Variables._receiving += settings
    return rest
