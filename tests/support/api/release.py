"""What the latest release's user docs showed, and whether all of it still works."""

import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path

import paralleltrain
from tests.support import ROOT
from tests.support.api import snapshot

#: The signatures, flags and variables of the release's reference pages.
SURFACE = ROOT / "tests" / "project" / "released_surface.txt"
#: The imports and dotted names in the release's README, manual and examples.
NAMES = ROOT / "tests" / "project" / "released_names.txt"
CHANGELOG = ROOT / "CHANGELOG.md"
ADVICE = (
    "Programs that follow the release's docs rely on these. Keep them working or, if users gain "
    "from the break, name each in backticks in an upgrade step in CHANGELOG.md."
)
_HEADER = "# What the latest release documented. Only `sh scripts/api --release` writes this.\n\n"
_FOR_CONTRIBUTORS = ("architecture.md", "contributing.md")
_IMPORT = re.compile(r"from (paralleltrain[\w.]*) import (\([^)]*\)|[\w, ]+)")


def unexplained_breaks() -> list[str]:
    """The changes that break a program of the release, and that no upgrade step names."""
    found = snapshot.breaks(SURFACE.read_text(encoding="utf-8"), snapshot.current())
    names = NAMES.read_text(encoding="utf-8").removeprefix(_HEADER).split()
    found += [f"{name} is gone" for name in names if not _exists(name)]
    explained = _named_in_upgrade_steps()
    return [each for each in found if _subject(each) not in explained]


def records() -> dict[Path, str]:
    """The two files, were the working tree released."""
    names = "".join(f"{name}\n" for name in sorted(names_in(_user_docs(ROOT))))
    return {SURFACE: _HEADER + snapshot.current(), NAMES: _HEADER + names}


def names_in(text: str) -> set[str]:
    """In full, each name of the library that `text` imports, or writes with a dot."""
    return set(filter(_exists, _candidates(text)))


def _candidates(text: str) -> Iterator[str]:
    roots = {name: f"paralleltrain.{name}" for name in paralleltrain.__all__}
    roots["paralleltrain"] = "paralleltrain"
    for module, imported in _IMPORT.findall(text):
        for name, alias in re.findall(r"(\w+)(?: as (\w+))?", imported):
            roots[alias or name] = f"{module}.{name}"
            yield f"{module}.{name}"
    for root, rest in re.findall(r"(?<![\w./])(\w+)((?:\.\w+)+)", _IMPORT.sub("", text)):
        if root in roots:
            yield roots[root] + rest


def _user_docs(root: Path) -> str:
    files = [root / "README.md", *root.glob("docs/**/*.md"), *root.glob("examples/*.*")]
    chosen = (each for each in sorted(files) if each.name not in _FOR_CONTRIBUTORS)
    return "\n".join(each.read_text(encoding="utf-8") for each in chosen)


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError):
        return False
    return True


def _subject(change: str) -> str:
    """The last part of the name that a change is to: a member, a class, a flag or a variable."""
    name = re.split(r" (?:is|was|for|choices|<|#\d+)(?= )", change)[0].removesuffix(".__init__")
    return re.split(r"[. ]", name)[-1]


def _named_in_upgrade_steps() -> set[str]:
    """The words in backticks under the newest version's heading "Upgrading"."""
    versions = re.split(r"(?m)^## ", CHANGELOG.read_text(encoding="utf-8"))[1:2]
    sections = re.split(r"(?m)^### ", "".join(versions))
    steps = "".join(each for each in sections if each.startswith("Upgrading"))
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", steps))))
