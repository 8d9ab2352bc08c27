"""Reading JSON that people write, whose numbers may be in quotes."""

import collections
import json
import re
import reprlib
from pathlib import Path
from typing import Any

from paralleltrain import checks

_WHOLE = re.compile(r"\s*\+?([0-9]{1,9})(\.0*)?\s*")


def read_object(what: str, path: Path) -> dict[str, Any]:
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise ValueError(f"{what} names {path}, which is not a file. Correct the path.")
    return parse_object(str(path), checks.read_text(path, most_mib=16))


def parse_object(source: str, content: str) -> dict[str, Any]:
    if not content.strip():
        raise ValueError(f"{source} is empty. It must hold a JSON object.")
    try:
        found = json.loads(content, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError(f"{source} is nested too deeply to be read as JSON.") from None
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
