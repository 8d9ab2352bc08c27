"""What the user's process has set on modules and classes that a worker imports afresh."""

import contextlib
import functools
import linecache
import re
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from paralleltrain.compat.modules import global_hooks
from paralleltrain.serialization.user_code import (
    Variable,
    function_in,
    home_of,
    is_code,
    is_users,
    modules_version,
    users_modules,
)

_ASSIGNMENT = re.compile(r"(?<![\w.])(?!self\.)(\w+(?:\.\w+)+)\s*[-+*/|]?=(?!=)")
_ALWAYS = (torch.Tensor, torch.nn.functional, torch)
_MOST_REMEMBERED = 4096
#: For each owner, its namespace as it was last searched, and what was found.
_searched: dict[Any, tuple[Any, list[Variable]]] = {}


def patches_of(classes: Collection[type]) -> list[Variable]:
    """The code that has been put in these or in their modules."""
    modules = (sys.modules.get(each.__module__) for each in classes)
    return _replaced(dict.fromkeys((*classes, *modules)))


def general_patches() -> list[Variable]:
    """All that the user's code assigns, and what has been put in torch's own namespaces."""
    hooks = [Variable(*each) for each in global_hooks()]
    targets = (*_targets_of("__main__"), *_targets_of_modules(*modules_version()))
    assigned = [each for each in targets if each.name in vars(each.owner)]
    return [*assigned, *_replaced(_ALWAYS), *hooks]


def _replaced(owners: Iterable[Any]) -> list[Variable]:
    imported = filter(_is_imported, owners)
    return [each for owner in imported for each in _replaced_in(owner)]


def poses_as_imported(function: types.FunctionType) -> bool:
    """After `functools.wraps`, a patch has the name under which a worker has the original."""
    home, named = home_of(function), function.__module__
    return home != named and (home == "__main__" or (is_users(home) and not is_users(named)))


def under_its_own_name(function: Any) -> types.FunctionType:
    parts = function.__globals__, function.__name__, function.__defaults__, function.__closure__
    twin = types.FunctionType(function.__code__, *parts)
    twin.__qualname__, twin.__kwdefaults__ = "<patch>", function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin


@functools.lru_cache(1)
def _targets_of_modules(*_version: Any) -> list[Variable]:
    return [each for name in users_modules() if name != "__main__" for each in _targets_of(name)]


def _targets_of(name: str) -> Iterator[Variable]:
    """Such as `ImageFile.LOAD_TRUNCATED_IMAGES = True`. Only the source tells it from a default."""
    namespace = getattr(sys.modules.get(name), "__dict__", {})
    for root, *path, attribute in _targets_in(name, namespace):
        for owner in [namespace[root]] if root in namespace else _modules_called(root):
            for step in path:
                owner = vars(owner).get(step) if is_code(owner) else None
            if _is_imported(owner):
                yield Variable(owner, attribute)


def _targets_in(name: str, namespace: dict[str, Any]) -> list[list[str]]:
    if isinstance(file := namespace.get("__file__"), str):
        return _targets_in_file(file)
    cells = namespace.get("In", sys.orig_argv) if name == "__main__" else ()  # Or `python -c`.
    return [each for text in cells if type(text) is str for each in _targets_in_text(text)]


@functools.cache
def _targets_in_file(file: str) -> list[list[str]]:
    return _targets_in_text.__wrapped__("".join(linecache.getlines(file)))


@functools.lru_cache(4096)
def _targets_in_text(text: str) -> list[list[str]]:
    return [each.split(".") for each in dict.fromkeys(_ASSIGNMENT.findall(text))]


def _modules_called(word: str) -> list[Any]:
    """A function may have imported one. A lower-case word is more likely a local variable."""
    if word.islower():
        return [sys.modules[word]] if word in sys.modules else []
    return _modules_by_last_word(*modules_version()).get(word, [])


@functools.lru_cache(1)
def _modules_by_last_word(*_version: Any) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for name, module in list(sys.modules.items()):
        found.setdefault(name.rpartition(".")[2], []).append(module)
    return found


def _replaced_in(owner: Any) -> list[Variable]:
    # A copy is quicker to compare, but would keep the user's data alive.
    now = list(map(id, vars(owner).values())) if is_users(home_of(owner)) else vars(owner)
    with contextlib.suppress(Exception):  # A new value may refuse to be compared, as arrays do.
        before, found = _searched[owner]
        if now == before:
            return found
    if len(_searched) >= _MOST_REMEMBERED:
        _searched.clear()
    _searched[owner] = now.copy(), (found := _search(owner))
    return found


def _search(owner: Any) -> list[Variable]:
    """As `setattr`, `mock.patch` or a library of faster kernels would have left them."""
    package, found = _package_of(owner), []
    for name, member in list(vars(owner).items()):
        code = function_in(member)
        if not isinstance(code, type | types.FunctionType) or name.startswith("__"):
            continue
        if is_users(home_of(code)):
            is_patch = home_of(code) == "__main__" or not is_users(home_of(owner))
        else:  # Not one that it has imported or decorated itself.
            is_renamed = code.__name__ != name and name[0] != "_" and "<" not in code.__qualname__
            is_patch = is_renamed and _package_of(code) not in (package, "torch", None)
        found += [Variable(owner, name)] if is_patch else []
    return found


def _is_imported(owner: Any) -> bool:
    """Whether it is a module or a class that workers have their own of, and that may be patched."""
    if not isinstance(owner, type | types.ModuleType):
        return False
    is_local = isinstance(owner, type) and "<" in owner.__qualname__
    return not is_local and _package_of(owner) not in (None, "__main__", "paralleltrain")


def _package_of(code: Any) -> str | None:
    """None for Python's own."""
    package = str(home_of(code)).partition(".")[0]
    return None if package in sys.stdlib_module_names and not is_users(package) else package
