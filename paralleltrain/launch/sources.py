"""Whether another host has the modules that the driver's code needs, and the same ones."""

import contextlib
import hashlib
import importlib.util
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from paralleltrain.serialization.user_code import is_installed


def own_digests() -> dict[str, str]:
    """Of the loaded modules that are the user's own, not installed ones."""
    installed = (sys.prefix, sys.base_prefix)
    digests = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.startswith("__") or not file.endswith(".py"):
            continue
        if not file.startswith(installed) and not is_installed(file) and (digest := _digest(file)):
            digests[name] = digest
    return digests


def missing(names: Iterable[str], path: Sequence[str]) -> list[str]:
    packages = {name.partition(".")[0] for name in names}
    return sorted(each for each in packages if _find(each, path) is None)


def differing(digests: Mapping[str, str], path: Sequence[str]) -> list[str]:
    specs = {name: _find(name, path) for name in digests}
    files = {name: spec.origin for name, spec in specs.items() if spec and spec.origin}
    return sorted(
        name for name, file in files.items() if _digest(file) not in (None, digests[name])
    )


def _find(name: str, path: Sequence[str]) -> ModuleSpec | None:
    """Without importing anything."""
    package, *parts = name.split(".")
    spec = PathFinder.find_spec(package, list(path))
    with contextlib.suppress(ImportError, ValueError):
        spec = spec or importlib.util.find_spec(package)
    for part in parts:
        places = spec.submodule_search_locations if spec else None
        spec = PathFinder.find_spec(part, list(places)) if places else None
    return spec


def _digest(file: str) -> str | None:
    try:
        return hashlib.sha256(Path(file).read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    except OSError:
        return None
