"""What would have an effect in a plain loop, and silently has none on a worker."""

import contextlib
import functools
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from paralleltrain.compat.modules import is_persistent, own_buffers, own_parameters
from paralleltrain.job.job import Job
from paralleltrain.serialization.pickling import Contents
from paralleltrain.serialization.tensors import is_dense, quick_checksum

_PLAIN = (bool, int, float, str)


class Watchlist(NamedTuple):
    """What the driver asks a worker to watch."""

    #: Networks that the job refers to, and that are no part of the model or the loss.
    outsiders: list[nn.Module]
    #: By module and name, the plain values that the job's code reads from the user's modules.
    values: dict[tuple[str, str], Any]
    #: The job's classes and functions.
    code: list[Any]

    @classmethod
    def of(cls, job: Job, contents: Contents) -> "Watchlist":
        own = set(map(id, nn.ModuleList(job.modules()).modules()))
        outsiders = [each for each in contents.networks if id(each) not in own]
        own_code = [each for each in contents.code if _is_users_code(each)]
        return cls(outsiders, dict(_values_read_by(contents.code)), own_code)


class SideEffectWatcher:
    """Checks the watchlist on one worker."""

    def __init__(self, watchlist: Watchlist, job: Job) -> None:
        self._warnings = list(differences(watchlist.values))
        self._own = set(map(id, job.parameters()))
        self._outsiders = watchlist.outsiders
        self._before = {id(each): self._checksums(each) for each in self._outsiders}

    def look(self, thorough: bool) -> list[str]:
        """New warnings. Only a `thorough` look reads the outsiders' values."""
        warnings, self._warnings = self._warnings, []
        changed = next(filter(self._has_changed, self._outsiders), None) if thorough else None
        if changed is not None:
            holders = (n for n in self._outsiders if any(m is changed for m in n.modules()))
            name = type(next(holders)).__name__
            self._outsiders = []
            warnings.append(
                f"Training changes an instance of {name} that is no part of the "
                "model. Each worker has a copy of it, and yours stays as it was. Make it a "
                "submodule of the model, or update it in a listener."
            )
        return warnings

    def _has_changed(self, outsider: nn.Module) -> bool:
        before = self._before[id(outsider)]
        return any(before.get(key, now) != now for key, now in self._checksums(outsider).items())

    def _checksums(self, outsider: nn.Module) -> dict[Any, object]:
        """Moving or casting a tensor gives it another key, and so is no change."""
        buffers = {
            n: each for n, each in own_buffers(outsider).items() if is_persistent(outsider, n)
        }
        return {
            (name, each.device, each.dtype): quick_checksum(each)
            for name, each in (own_parameters(outsider) | buffers).items()
            if each is not None and id(each) not in self._own and _has_values(each)
        }


@contextlib.contextmanager
def watching_for_backward(weights: Iterable[torch.Tensor]) -> Iterator[list[Any]]:
    """The list is empty unless a gradient has reached one of the weights."""
    reached: list[Any] = []
    trained = (each for each in weights if each.requires_grad and _has_values(each))
    with contextlib.ExitStack() as hooks:
        for each in trained:
            hooks.enter_context(each.register_hook(lambda _: reached.append(True)))
        yield reached


def _has_values(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and is_dense(tensor) and not tensor.is_meta


def differences(values: Mapping[tuple[str, str], Any]) -> Iterator[str]:
    for (module, name), value in values.items():
        here = getattr(sys.modules.get(module), name, value)
        if repr(here) != repr(value):
            yield (
                f"{module}.{name} has another value on the workers than in your process, as they "
                f"import {module} afresh. Keep what you change on the model, or in the script."
            )


def _values_read_by(code: Iterable[Any]) -> Iterator[tuple[tuple[str, str], Any]]:
    """Of these functions, and of these classes' methods. What they call is not followed."""
    for each in code:
        if not _is_users_code(each):
            continue
        members = vars(each).values() if isinstance(each, type) else [each]
        for function in (m for m in members if isinstance(m, types.FunctionType)):
            names = [name for name in _names_in(function.__code__) if not name.startswith("_")]
            found = (function.__globals__.get(name) for name in names)
            modules = [m.__name__ for m in found if type(m) is types.ModuleType]
            for module in filter(_is_users, (function.__module__, *modules)):
                held = getattr(sys.modules.get(module), "__dict__", {})
                yield from (((module, n), held[n]) for n in names if type(held.get(n)) in _PLAIN)


def globals_used_by(code: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    """The variables of the user's imported modules and classes that this code can reach.

    Each is given by its owner and its name. Those of the script travel with the code itself.
    """
    waiting, seen = list(code), set()
    while waiting:
        each = inspect.unwrap(waiting.pop())
        if id(each) in seen or not _is_users_code(each):
            continue
        seen.add(id(each))
        found: list[tuple[Any, str]] = []
        if isinstance(each, type):
            waiting += each.__bases__
            found = [(each, n) for n in vars(each) if not n.startswith(("__", "_abc_"))]
        elif isinstance(each, types.FunctionType):
            names = list(dict.fromkeys(_names_in(each.__code__)))
            used = (each.__globals__.get(name) for name in names)
            modules = [m.__name__ for m in used if type(m) is types.ModuleType]
            for module in map(sys.modules.get, filter(_is_users, (each.__module__, *modules))):
                found += [(module, name) for name in names if name in vars(module)]
        for owner, name in found:
            value = vars(owner)[name]
            value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
            if isinstance(value, type | types.FunctionType):
                waiting.append(value)
            elif not (inspect.ismodule(value) or inspect.isroutine(value)):
                yield from [] if inspect.isdatadescriptor(value) else [(owner, name)]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


def _is_users_code(code: Any) -> bool:
    module = getattr(code, "__module__", None)
    return module == "__main__" or _is_users(module)


def _is_users(module: Any) -> bool:
    """Whether workers import it, and it is neither Python's nor installed."""
    if not isinstance(module, str) or module.partition(".")[0] in ("__main__", "paralleltrain"):
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return isinstance(file, str) and "-packages" not in file and not file.startswith(_stdlib())


@functools.cache
def _stdlib() -> str:
    return sysconfig.get_path("stdlib")
