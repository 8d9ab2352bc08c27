"""A job's TOML file."""

import re
import sys
from pathlib import Path
from typing import Any

from paralleltrain.checks import read_text, suggestion
from paralleltrain.cli import values
from paralleltrain.cli.options import OPTIONS
from paralleltrain.config import environment

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
_MOST_SHOWN = 80
#: Python's users write True.
_TRUTH = re.compile(r"(?m)^([ \t]*[\w-]+[ \t]*=[ \t]*)(?i:(true|false))\b")


def read(path: Path) -> dict[str, str]:
    """The text of each option that the file sets, as a flag would give it."""
    entries: dict[str, Any] = {}
    for key, value in _parse(path, read_text(path, most_mib=1)).items():
        if (name := option_name(key)) in entries:
            raise ValueError(f"{path} sets {name} twice. Remove one of them.")
        entries[name] = value
    # Before the keys, as a later version may have others.
    _check_version(path, entries.pop("version", VERSION))
    return {name: _as_text(path, name, value) for name, value in entries.items()}


def option_name(typed: str) -> str:
    return typed.strip().lower().replace("-", "_")


def _parse(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(_TRUTH.sub(lambda m: m[1] + m[2].lower(), text))
    except (ValueError, RecursionError) as error:
        at, lines = re.search(r"at line (\d+)", str(error)), text.split("\n")
        shown = f": {lines[int(at[1]) - 1][:_MOST_SHOWN]!r}" if at else ""
        raise ValueError(
            f"{path} is not valid TOML. {error}{shown}. Write each option once, as name = value, "
            "with plain spaces, and text in straight quotes."
        ) from None


def _check_version(path: Path, value: Any) -> None:
    version = environment.literal(str(value))
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{path} has version {version}, and this paralleltrain reads version {VERSION}. "
            "Upgrade paralleltrain."
        )
    if version != VERSION:
        raise ValueError(f"version in {path} is that of the format, {VERSION}, not {value!r}.")


def _as_text(path: Path, name: str, value: Any) -> str:
    if isinstance(value, dict):
        raise ValueError(
            f"{path} has a table, {name[:_MOST_SHOWN]}. Write each option as name = value, with no "
            "headings."
        )
    if name not in OPTIONS:
        hint = suggestion(name, [*OPTIONS, "version"]) or " --help lists them."
        raise ValueError(f"{name[:_MOST_SHOWN]} in {path} is not an option.{hint}")
    kind = OPTIONS[name].kind
    items = value if isinstance(value, list) and kind.metavar == values.ITEM else [value]
    is_path = kind in values.PLACES
    if not all(isinstance(each, str if is_path else str | int | float) for each in items):
        wanted = "text in quotes" if is_path else "one text or number"
        raise ValueError(f"{name} in {path} takes {wanted}, not a {type(value).__name__}.")
    return ",".join(map(str, items))
