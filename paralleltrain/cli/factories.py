"""Finding and calling the user's code."""

import importlib
import inspect
import itertools
import random
import sys
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paralleltrain.checks import suggestion
from paralleltrain.cli.failures import CodeError, blaming
from paralleltrain.cli.sources import GivenOptions
from paralleltrain.cli.values import Reference

_file_numbers = itertools.count()


class Factories:
    """Within this context, modules beside the user's files can be imported, as for a script."""

    def __init__(self, given: GivenOptions) -> None:
        self._given = given
        self._files: dict[Path, types.ModuleType] = {}
        self._folders: list[str] = []

    def __enter__(self) -> "Factories":
        self._search(Path.cwd())
        return self

    def __exit__(self, *_: object) -> None:
        for module in self._files.values():
            sys.modules.pop(module.__name__, None)
        for folder in self._folders:
            if folder in sys.path:
                sys.path.remove(folder)

    def find(self, option: str, reference: Reference) -> Any:
        origin = self._given.origin(option)
        if isinstance(reference.home, Path):
            found: Any = self._run_file(origin, reference.home)
        else:
            self._search(reference.folder)
            self._seed()
            found = _imported(origin, reference.home)
        for name in reference.name.split("."):
            if not hasattr(found, name):
                hint = suggestion(name, (each for each in dir(found) if not each.startswith("_")))
                raise ValueError(f"{origin}: {reference.home} has no {reference.name}.{hint}")
            found = getattr(found, name)
        return found

    def call(self, option: str, reference: Reference, **arguments: Any) -> Any:
        """Arguments go by position; their names are for the message."""
        function, origin = self.find(option, reference), self._given.origin(option)
        form = f"f({', '.join(arguments)})"
        if not callable(function) or isinstance(function, torch.nn.Module):
            raise ValueError(
                f"{origin} takes a function {form}, but {reference} is a "
                f"{type(function).__name__}. Name a function that returns it."
            )
        if (signature := _signature(function)) is not None:
            try:
                signature.bind(*arguments.values())
            except TypeError as error:
                raise ValueError(
                    f"{origin} is called as {form}, which {reference} refuses: {error}."
                ) from None
        self._seed()
        with blaming(f"{origin}: {reference.name}"):
            return function(*arguments.values())

    def comparison(self, option: str, reference: Reference) -> Any:
        """A loss or a metric: `f(output, target)` itself, or what a class or `f()` returns."""
        found = self.find(option, reference)
        signature = _signature(found)
        needs_nothing = signature is not None and all(
            each.default is not each.empty or each.kind is each.VAR_KEYWORD
            for each in signature.parameters.values()
        )
        return self.call(option, reference) if isinstance(found, type) or needs_nothing else found

    def _seed(self) -> None:
        """Before each factory, so that a random split is the same in all, and in every command."""
        if (seed := self._given.get("seed")) is not None:
            torch.manual_seed(seed % 2**64)
            np.random.seed(seed % 2**32)
            random.seed(seed)

    def _search(self, folder: Path) -> None:
        if str(folder) not in self._folders:
            self._folders.append(str(folder))
            sys.path.insert(0, str(folder))

    def _run_file(self, origin: str, path: Path) -> types.ModuleType:
        if path not in self._files:
            try:
                source = path.read_bytes()
            except OSError as error:
                hint = suggestion(path.name, (each.name for each in path.parent.glob("*.py")))
                raise ValueError(
                    f"{origin}: could not read {path}: {error.strerror}.{hint}"
                ) from None
            self._search(path.parent)
            # No worker can import this name, so the code travels by value and runs only here.
            module = types.ModuleType(f"_job_file_{next(_file_numbers)}")
            module.__file__ = str(path)
            self._files[path] = sys.modules[module.__name__] = module
            with blaming(f"{origin}: loading {path.name}"):
                self._seed()
                exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        return self._files[path]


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


def _signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # Many built-in functions have none.
        return None
