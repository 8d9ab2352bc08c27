"""Telling the user's code from libraries', and finding the variables that it can reach."""

import contextlib
import dis
import enum
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_first_saved: dict[str, int] = {}


class Variable(NamedTuple):
    """An attribute of a module or a class. A pickle refers to those by name, and so lacks it."""

    owner: Any
    name: str

    @property
    def value(self) -> Any:
        return vars(self.owner).get(self.name)


def is_users(module: Any) -> bool:
    """Whether the module of this name is the script, or else neither Python's nor installed."""
    if not isinstance(module, str) or module.partition(".")[0] == "paralleltrain":
        return False
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return module == "__main__" or (isinstance(file, str) and _is_users_file(file))


def modules_version() -> tuple[int, str]:
    """It changes when a module is imported."""
    return len(sys.modules), next(reversed(sys.modules))


def users_modules() -> list[str]:
    return _users_modules(*modules_version())


@functools.lru_cache(1)
def _users_modules(_count: int, _newest: str) -> list[str]:
    return list(filter(is_users, list(sys.modules)))


def has_edited_modules() -> bool:
    """Whether a file of the user's has been saved again since this was first asked about it.

    A worker may then have other code than the driver, whether or not that has reloaded it.
    """
    is_edited = False
    for name in (name for name in users_modules() if name != "__main__"):
        with contextlib.suppress(OSError, KeyError):
            file = vars(sys.modules[name])["__file__"]
            saved = os.stat(file).st_mtime_ns
            is_edited |= _first_saved.setdefault(file, saved) != saved
    return is_edited


def home_of(code: Any) -> Any:
    """The name of the module in which it was written, which `functools.wraps` does not hide."""
    if isinstance(code, types.FunctionType):
        return code.__globals__.get("__name__")
    return code.__name__ if isinstance(code, types.ModuleType) else getattr(code, "__module__", "")


def function_in(member: Any) -> Any:
    """What a property, a cache, or a static or class method wraps. Anything else is itself."""
    if isinstance(member, property):
        return member.fget
    if hasattr(type(member), "cache_info"):
        return member.__wrapped__
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def is_code(value: Any) -> bool:
    return isinstance(value, type | types.FunctionType | types.ModuleType)


def members_of(kind: type) -> list[str]:
    """The names of a class's own methods and values."""
    if issubclass(kind, enum.Enum):
        return []
    return [
        name
        for name, member in vars(kind).items()
        if is_code(function_in(member))
        or not (name.startswith(("__", "_abc_")) or hasattr(type(member), "__get__"))
    ]


@functools.lru_cache(8192)
def globals_in(code: types.CodeType) -> dict[str, bool]:
    """The globals and imports that it names, and whether it assigns each."""
    found: dict[str, bool] = {}
    for step in (step for each in _nested(code) for step in dis.get_instructions(each)):
        if step.opname.endswith(("_GLOBAL", "_NAME")) and not step.argval.startswith("__"):
            found[step.argval] = found.get(step.argval, False) or step.opname == "STORE_GLOBAL"
    return found


@functools.lru_cache(8192)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """Of globals and attributes, and its strings, which may be given to `getattr`."""
    found = (name for each in _nested(code) for name in (*each.co_names, *each.co_consts))
    return tuple(dict.fromkeys(n for n in found if type(n) is str and not n.startswith("__")))


class Reach:
    """Follows the user's classes and functions through the user's modules.

    A module that is met as a value, such as `config`, has every variable that any of the code
    names, as there is no telling which object an attribute is read from.
    """

    def __init__(self) -> None:
        self._waiting: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._found: set[Variable] = set()
        self._modules: list[types.ModuleType] = []
        #: All that the code names.
        self.names: dict[str, None] = {}
        #: The globals that the code assigns.
        self.assigned: set[Variable] = set()

    def add(self, code: Any) -> None:
        if id(code) not in self._seen:
            self._seen[id(code)] = code
            self._waiting.append(code)

    @property
    def classes(self) -> list[type]:
        """All that have been met, and their bases, libraries' too."""
        return [each for each in self._seen.values() if isinstance(each, type)]

    @property
    def modules(self) -> set[str]:
        """The names of the user's modules that hold what has been met."""
        return set(filter(is_users, map(home_of, self._seen.values())))

    def new_variables(self) -> list[Variable]:
        """Those that what has been added since the last call reaches."""
        new = []
        while self._waiting:
            codes, self._waiting = self._waiting, []
            found = [each for code in codes for each in self._named_by(code)]
            found += [Variable(m, n) for m in self._modules for n in vars(m) if n in self.names]
            for each in (each for each in dict.fromkeys(found) if each not in self._found):
                self._found.add(each)
                new.append(each)
                if is_code(value := function_in(each.value)):
                    self.add(value)
        return new

    def _named_by(self, code: Any) -> Iterator[Variable]:
        for base in code.__bases__ if isinstance(code, type) else ():
            self.add(base)
        if isinstance(code, types.FunctionType) and is_code(vars(code).get("__wrapped__")):
            self.add(vars(code)["__wrapped__"])
        home = home_of(code)
        if not is_users(home):
            return
        if isinstance(code, type):
            yield from (Variable(code, name) for name in members_of(code))
        elif isinstance(code, types.ModuleType):
            self._modules += [code] if home != "__main__" else []
        else:
            self.names |= dict.fromkeys(names_in(code.__code__))
            module = sys.modules[home]
            for name, is_assigned in globals_in(code.__code__).items():
                # The script's own globals travel with its functions.
                if name in vars(module) and home != "__main__":
                    self.assigned.update([Variable(module, name)] * is_assigned)
                    yield Variable(module, name)
                elif name not in code.__globals__ and is_users(name):  # It imports that itself.
                    self.add(sys.modules[name])


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _nested(inner)


@functools.cache
def _is_users_file(file: str) -> bool:
    return file.startswith("/") and not is_installed(file)


def is_installed(file: str) -> bool:
    """With Python, or by an installer, which may have been given any folder."""
    if "-packages" in file or file.startswith(sysconfig.get_path("stdlib")):
        return True
    path = Path(file)
    return any(path.relative_to(each).as_posix() in _installed_in(each) for each in path.parents)


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    files: set[str] = set()
    for record in folder.glob("*.dist-info/RECORD") if str(folder) in sys.path else ():
        with contextlib.suppress(OSError, UnicodeError):
            files.update(line.partition(",")[0] for line in record.read_text("utf-8").splitlines())
    return files
