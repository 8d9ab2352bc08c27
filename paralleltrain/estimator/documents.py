"""Reading JSON that people write, whose numbers may be in quotes."""

import collections
import json
import re
import reprlib
from pathlib import Path
from typing import Any

_MOST_BYTES = 16 << 20
_WHOLE = re.compile(r"\s*\+?([0-9]{1,9})(\.0*)?\s*")


def read_object(what: str, path: Path) -> dict[str, Any]:
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise ValueError(f"{what} names {path}, which is not a file. Correct the path.")
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{what} {path} cannot be read: {error.strerror or error}.") from None
    return parse_object(str(path), content)


def parse_object(source: str, content: str | bytes) -> dict[str, Any]:
    if len(content) > _MOST_BYTES:
        raise ValueError(f"{source} is larger than {_MOST_BYTES >> 20} MiB, the most that is read.")
    try:
        # From bytes, this also takes a byte-order mark and UTF-16.
        found = json.loads(content, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError(f"{source} is nested too deeply to be read as JSON.") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not Unicode text ({error}). Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :][:20].partition("\n")[0].strip()
        where = f"at {rest!r}" if rest else "at a line's end"
        raise ValueError(
            f"{source} is not valid JSON {where}: {error}. Write one object, with no comments and "
            "no comma before a closing bracket."
        ) from None
    except ValueError as error:
        raise ValueError(f"{source} is not valid JSON: {error}.") from None
    if not isinstance(found, dict):
        raise ValueError(f"{source} must hold a JSON object, not {reprlib.repr(found)}.")
    return found


def whole_number(what: str, value: Any, least: int = 0) -> int:
    match = _WHOLE.fullmatch(str(value)) if type(value) in (int, float, str) else None
    if match is None or int(match[1]) < least:
        found = "is missing" if value is None else f"is {reprlib.repr(value)}"
        raise ValueError(f"{what} {found}, but must be a whole number of at least {least}.")
    return int(match[1])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"one object has the key {reprlib.repr(key)} twice")
    return found
