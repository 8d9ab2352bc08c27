"""The kinds of options, each of which turns its text into a checked value."""

import os
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from paralleltrain import checks
from paralleltrain.config import environment
from paralleltrain.config.settings import Check
from paralleltrain.system import urls

_FORMS = "module:function or file.py:function"


class Kind(NamedTuple):
    #: What --help shows in place of the value.
    metavar: str
    #: Takes the name to blame, the text, and the folder that a relative path starts from.
    read: Callable[[str, str, Path], Any]


class Reference(NamedTuple):
    """A name in the user's code."""

    #: A file, or a module's name.
    module: Path | str
    name: str
    #: Where modules are looked for first.
    folder: Path

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"


def checked(metavar: str, check: Check) -> Kind:
    """A number, a switch or a word, which is read as the Builder reads its variables."""
    return Kind(metavar, lambda blamed, text, _: environment.parsed(check, blamed, text))


def choice(options: Collection[str], metavar: str = "") -> Kind:
    return checked(metavar or "|".join(options), partial(checks.choice, options=list(options)))


def name_or_code(names: Collection[str]) -> Kind:
    known = {name.replace("_", ""): name for name in names}

    def read(blamed: str, text: str, folder: Path) -> Reference | str:
        if ":" in text:
            return _reference(blamed, text, folder)
        if name := known.get(re.sub("[-_]", "", text.lower())):
            return name
        raise ValueError(
            f"{blamed} takes {_FORMS}, or one of {', '.join(names)}; not {text!r}."
            f"{checks.suggestion(text, names)}"
        )

    return Kind("NAME|CODE", read)


def _count_or_all(blamed: str, value: Any) -> int | None:
    if isinstance(value, int):
        return checks.whole_number(blamed, value, 1)
    if str(value).lower() != "all":
        raise ValueError(f"{blamed} takes a whole number or 'all', not {value!r}.")
    return None


def _path(blamed: str, text: str, folder: Path, check: Check = checks.path) -> Any:
    if checks.URL_START.match(text):  # Joining would make a path of it.
        return check(blamed, text)
    if check in (checks.file, urls.file_or_url) and text.endswith("/"):
        raise ValueError(f"{blamed} takes a file, but {text} names a directory. Add a file's name.")
    return check(blamed, folder / os.path.expanduser(text))


def _reference(blamed: str, text: str, folder: Path) -> Reference:
    module, _, name = (part.strip() for part in text.removesuffix("()").rpartition(":"))
    if _is_dotted(name) and module.lower().endswith(".py"):
        file = _path(blamed, module, folder)
        return Reference(file, name, file.parent)
    if _is_dotted(name) and _is_dotted(module):
        return Reference(module, name, folder)
    raise ValueError(f"{blamed} takes {_FORMS}, not {text!r}.")


def _data(blamed: str, text: str, folder: Path) -> Reference | Path:
    if os.path.isdir(place := _path(blamed, text, folder)):
        return place
    if ":" in text:
        return _reference(blamed, text, folder)
    raise ValueError(
        f"{blamed} takes {_FORMS}, or a folder of minibatches, and {place} is no folder."
    )


def _metrics(blamed: str, text: str, folder: Path) -> list[Reference | str]:
    """Names are checked later, as an eval_step may supply any."""
    parts = (part.strip() for part in re.split(r"[,;\n]", text))
    return [_reference(blamed, p, folder) if ":" in p else p for p in dict.fromkeys(parts) if p]


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


#: The metavar of an option that takes several values.
ITEM = "ITEM"
SWITCH = checked("yes|no", checks.flag)
COUNT = checked("N", partial(checks.whole_number, minimum=1))
COUNT_OR_ZERO = checked("N", partial(checks.whole_number, minimum=0))
COUNT_OR_ALL = checked("N|all", _count_or_all)
NUMBER = checked("X", checks.number)
NOT_NEGATIVE = checked("X", partial(checks.number, at_least=0))
SECONDS = checked("SECONDS", partial(checks.number, above=0))
NAME = Kind("NAME", lambda blamed, text, _: text)
FILE = Kind("FILE", partial(_path, check=checks.file))
DIR = Kind("DIR", partial(_path, check=checks.folder))
PATH_OR_URL = Kind("PATH|URL", partial(_path, check=urls.path_or_url))
FILE_OR_URL = Kind("FILE|URL", partial(_path, check=urls.file_or_url))
DIR_OR_URL = Kind("DIR|URL", partial(_path, check=urls.folder_or_url))
CODE = Kind("CODE", _reference)
DATA = Kind("CODE|DIR", _data)
METRICS = Kind(ITEM, _metrics)
PLACES = (FILE, DIR, PATH_OR_URL, FILE_OR_URL, DIR_OR_URL, DATA)
