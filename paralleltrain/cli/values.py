"""Readers, which turn an option's text into its checked value."""

import contextlib
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from paralleltrain import checks
from paralleltrain.checks import suggestion
from paralleltrain.config import environment
from paralleltrain.config.settings import CHECKS

#: Takes the name to blame, the text, and the folder that a relative path starts from.
Reader = Callable[[str, str, Path], Any]

_FORMS = "module:function or file.py:function"


class Reference(NamedTuple):
    """A name in the user's code."""

    #: A file, or a module's name.
    home: Path | str
    name: str
    #: Where the module is looked for first.
    folder: Path

    def __str__(self) -> str:
        return f"{self.home}:{self.name}"


def setting(name: str) -> Reader:
    def read(blamed: str, text: str, _: Path) -> Any:
        is_word = name != "devices" and text[:1].isalpha()
        return environment.parsed(blamed, name, text.replace("-", "_") if is_word else text)

    return read


def choices_of(name: str) -> list[str]:
    """The words that one of the Builder's settings takes, if its check lists them."""
    check: Any = CHECKS[name]
    if getattr(check, "func", None) is checks.member:
        return [mode.value for mode in check.args[0]]
    return getattr(check, "keywords", {}).get("options", [])


def flag(blamed: str, text: str, _: Path) -> bool:
    return environment.truth(blamed, text)


def count(minimum: int = 1) -> Reader:
    return lambda blamed, text, _: checks.whole_number(blamed, environment.number(text), minimum)


def count_or_all(blamed: str, text: str, folder: Path) -> int | None:
    with contextlib.suppress(TypeError):
        return None if text.lower() == "all" else count()(blamed, text, folder)
    raise ValueError(f"{blamed} takes a whole number or 'all', not {text!r}.")


def number(**bounds: float) -> Reader:
    return lambda blamed, text, _: checks.number(blamed, environment.number(text), **bounds)


def choice(options: Collection[str]) -> Reader:
    return lambda blamed, text, _: checks.choice(blamed, text, list(options))


def word(blamed: str, text: str, _: Path) -> str:
    return text


def path(blamed: str, text: str, folder: Path) -> Path:
    # Joining would fold a URL's two slashes, by which it is refused.
    return checks.path(blamed, text if "://" in text else folder / os.path.expanduser(text))


def file(blamed: str, text: str, folder: Path) -> Path:
    if text.endswith("/"):
        raise ValueError(f"{blamed} takes a file, but {text} names a directory. Add a file's name.")
    return checks.file(blamed, path(blamed, text, folder))


def directory(blamed: str, text: str, folder: Path) -> Path:
    return checks.folder(blamed, path(blamed, text, folder))


def reference(blamed: str, text: str, folder: Path) -> Reference:
    home, _, name = (part.strip() for part in text.rpartition(":"))
    name = name.removesuffix("()")
    if _is_dotted(name):
        if home.lower().endswith(".py"):
            return Reference(path(blamed, home, folder), name, folder)
        if _is_dotted(home):
            return Reference(home, name, folder)
    raise ValueError(f"{blamed} takes {_FORMS}, not {text!r}.")


def data(blamed: str, text: str, folder: Path) -> Reference | Path:
    place = path(blamed, text, folder)
    if os.path.isdir(place):
        return place
    if ":" in text:
        return reference(blamed, text, folder)
    raise ValueError(
        f"{blamed} takes {_FORMS}, or a folder of minibatches, and {place} is no folder."
    )


def shortcut(names: Collection[str]) -> Reader:
    """One of the names, or a reference."""
    known = {_bare(name): name for name in names}

    def read(blamed: str, text: str, folder: Path) -> Reference | str:
        if ":" in text:
            return reference(blamed, text, folder)
        if _bare(text) in known:
            return known[_bare(text)]
        raise ValueError(
            f"{blamed} takes {_FORMS}, or one of {', '.join(names)}; not {text!r}."
            f"{suggestion(text, names)}"
        )

    return read


def metrics(blamed: str, text: str, folder: Path) -> list[Reference | str]:
    """Names are checked later, as an eval_step may supply any."""
    parts = (part.strip() for part in re.split(r"[,;\n]", text))
    return [reference(blamed, p, folder) if ":" in p else p for p in dict.fromkeys(parts) if p]


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def _bare(name: str) -> str:
    return re.sub("[-_]", "", name.lower())
