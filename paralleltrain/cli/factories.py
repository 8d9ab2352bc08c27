"""Finding and calling the user's code."""

import contextlib
import importlib
import inspect
import random
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paralleltrain import checks
from paralleltrain.cli.failures import CodeError, blaming
from paralleltrain.cli.sources import GivenOptions
from paralleltrain.cli.values import Reference

# No worker can import such a name, so a file's code travels by value and runs only here.
_FILE_PREFIX = "_job_file_"


@contextlib.contextmanager
def importing_like_a_script() -> Iterator[None]:
    """From the working directory. The user's files and folders are forgotten afterwards."""
    before = list(sys.path)
    sys.path.insert(0, str(Path.cwd()))
    try:
        yield
    finally:
        sys.path[:] = before
        for name in [each for each in sys.modules if each.startswith(_FILE_PREFIX)]:
            del sys.modules[name]


def find(given: GivenOptions, option: str, reference: Reference) -> Any:
    origin, where = given.origin(option), reference.module
    sys.path.insert(0, str(reference.folder))
    _seed(given)
    found: Any = _run_once(origin, where) if isinstance(where, Path) else _imported(origin, where)
    for name in reference.name.split("."):
        if not hasattr(found, name):
            hint = checks.suggestion(name, (each for each in dir(found) if each[0] != "_"))
            raise ValueError(f"{origin}: {where} has no {reference.name}.{hint}")
        found = getattr(found, name)
    return found


def call(given: GivenOptions, option: str, reference: Reference, **arguments: Any) -> Any:
    """Arguments go by position; their names are for the message."""
    function, origin = find(given, option, reference), given.origin(option)
    form = f"f({', '.join(arguments)})"
    if not callable(function) or isinstance(function, torch.nn.Module):
        raise ValueError(
            f"{origin} takes a function {form}, but {reference} is a "
            f"{type(function).__name__}. Name a function that returns it."
        )
    checks.signature(f"{origin}: {reference}", function, form)
    _seed(given)
    with blaming(f"{origin}: {reference.name}"):
        return function(*arguments.values())


def loss_or_metric(given: GivenOptions, option: str, reference: Reference) -> Any:
    """`f(output, target)` itself, or what a class or `f()` returns."""
    found = find(given, option, reference)
    try:
        parameters = inspect.signature(found).parameters.values()
        is_factory = all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in parameters)
    except (TypeError, ValueError):  # Many built-in functions have no signature.
        is_factory = False
    return call(given, option, reference) if is_factory or isinstance(found, type) else found


def _seed(given: GivenOptions) -> None:
    """Before each factory, so that a random split is the same in all, and in every command."""
    if (seed := given.get("seed")) is not None:
        torch.manual_seed(seed % 2**64)
        np.random.seed(seed % 2**32)
        random.seed(seed)


def _run_once(origin: str, path: Path) -> types.ModuleType:
    if (name := f"{_FILE_PREFIX}{abs(hash(path))}") not in sys.modules:
        try:
            source = path.read_bytes()
        except OSError as error:
            hint = checks.suggestion(path.name, (each.name for each in path.parent.glob("*.py")))
            raise ValueError(f"{origin}: could not read {path}: {error.strerror}.{hint}") from None
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        with blaming(f"{origin}: loading {path.name}"):
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return sys.modules[name]


def _imported(origin: str, name: str) -> types.ModuleType:
    try:
        with blaming(f"{origin}: importing {name}"):
            return importlib.import_module(name)
    except CodeError as error:
        cause = error.__cause__
        if isinstance(cause, ModuleNotFoundError) and f"{name}.".startswith(f"{cause.name}."):
            raise ValueError(
                f"{origin}: there is no module {cause.name}. Install it, run the command from its "
                "folder, or name a file.py."
            ) from None
        raise
