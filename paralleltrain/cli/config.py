"""A job's TOML file."""

import re
import sys
from pathlib import Path
from typing import Any

from paralleltrain.checks import read_text, suggestion
from paralleltrain.cli.options import LIST, OPTIONS
from paralleltrain.config import environment

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
_MOST_SHOWN = 80
_TRUTH = re.compile(r"(?im)^([ \t]*[\w-]+[ \t]*=[ \t]*)(true|false)\b")
_BEFORE_VALUE = re.compile(r"^\s*[\w-]*\s*=?\s*")
_TABLE = re.compile(r"[ \t]*(\[|[\w-]+[ \t]*(\.|=[ \t]*\{))")


def read(path: Path) -> dict[str, str]:
    """The text of each option that the file sets, as a flag would give it."""
    entries: dict[str, Any] = {}
    for key, value in _parse(path, read_text(path, most_mib=1)).items():
        name = key.strip().lower().replace("-", "_")
        if name in entries:
            raise ValueError(f"{path} sets {name} twice. Remove one of them.")
        entries[name] = value
    # Before the keys, as a later version may have others.
    _check_version(path, entries.pop("version", VERSION))
    for name in entries:
        if name not in OPTIONS:
            hint = suggestion(name, [*OPTIONS, "version"]) or " --help lists them."
            raise ValueError(f"{name[:_MOST_SHOWN]} in {path} is not an option.{hint}")
    return {name: _as_text(path, name, value) for name, value in entries.items()}


def _parse(path: Path, text: str) -> dict[str, Any]:
    # Text copied from a page has no-break spaces, which no one can see.
    lines = [
        _BEFORE_VALUE.sub(lambda m: re.sub(r"\s", " ", m[0]), line.rstrip())
        for line in text.split("\n")
    ]
    for number, line in enumerate(lines, 1):
        if _TABLE.match(line):
            raise ValueError(
                f"{path} has a table on line {number}: {line[:_MOST_SHOWN]}. Write each option as "
                "name = value, with no headings."
            )
    try:
        # Python's users write True.
        return tomllib.loads(_TRUTH.sub(lambda m: m[1] + m[2].lower(), "\n".join(lines)))
    except (ValueError, RecursionError) as error:
        at = re.search(r"at line (\d+)", str(error))
        shown = f": {lines[int(at[1]) - 1].strip()[:_MOST_SHOWN]}" if at else ""
        raise ValueError(
            f"{path} is not valid TOML. {error}{shown}. Write each option once, as name = value, "
            "with text in straight quotes."
        ) from None


def _check_version(path: Path, value: Any) -> None:
    version = environment.number(str(value))
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{path} has version {version}, and this paralleltrain reads version {VERSION}. "
            "Upgrade paralleltrain."
        )
    if version != VERSION:
        raise ValueError(f"version in {path} is that of the format, {VERSION}, not {value!r}.")


def _as_text(path: Path, name: str, value: Any) -> str:
    option = OPTIONS[name]
    items = value if isinstance(value, list) and option.form == LIST else [value]
    is_path = any(word in option.form for word in ("FILE", "DIR", "PATH"))
    if not all(isinstance(each, str if is_path else str | int | float) for each in items):
        wanted = "text in quotes" if is_path else "one text or number"
        raise ValueError(f"{name} in {path} takes {wanted}, not a {type(value).__name__}.")
    return ",".join(map(str, items))
