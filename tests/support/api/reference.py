"""The API reference, from the docstrings. `sh scripts/api` runs this module."""

import argparse
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from tests.support import ROOT
from tests.support.api import release, surface
from tests.support.api.surface import Name

DOCS = ROOT / "docs"
_NOTICE = "<!-- `sh scripts/api` writes this page from the docstrings. -->"
_INDEX = """\
# API reference

These pages hold every public name. Any other may change, also one that can be imported, and so may
a constructor that is not shown. [The command line](reference/command-line.md) has the flags, and
[Settings](reference/settings.md#environment-variables) the environment variables.

| Module | Topic |
|---|---|"""
_SECTIONS = {"Args:": "Argument", "Attributes:": "Attribute", "Raises:": "Raises"}
_USES = {
    "__call__": "calls",
    "__enter__": "`with`",
    "__getitem__": "indexing",
    "__iter__": "iteration",
    "__len__": "`len`",
    "__next__": "`next`",
}
_VALUES = ("attribute", "field", "member", "property")
_WIDTH = 100


def pages() -> dict[Path, str]:
    found, index = {}, [f"{_NOTICE}\n\n{_INDEX}"]
    for path, module in surface.modules().items():
        about = inspect.getdoc(module)
        index.append(f"| [`{module.__name__}`](api/{_page(path)}) | {about.splitlines()[0]} |")
        names = surface.names()[path]
        links = ", ".join(f"[`{each.short}`](#{each.short.lower()})" for each in names)
        parts = [_NOTICE, f"# `{module.__name__}`", about, textwrap.fill(links, 120)]
        for name in names:
            parts += _entry(name, path, 2)
            if name.short not in module.__all__:
                parts.append("The library hands these out; the class is not exported.")
        found[DOCS / "api" / _page(path)] = "\n\n".join(parts) + "\n"
    return found | {DOCS / "api.md": "\n".join(index) + "\n"}


def undocumented() -> Iterator[str]:
    """A plain attribute or field is exempt, as its class's docstring or its name may say all."""
    yield from (m.__name__ for m in surface.modules().values() if not m.__doc__)
    exempt = ("alias", "attribute", "field", "member", "protocol")
    yield from (n.path for n in surface.every_name() if not n.doc and n.kind not in exempt)


def _page(module: str) -> str:
    return f"{module or 'paralleltrain'}.md"


def _link(path: str) -> str:
    module, _, short = path.rpartition(".")
    if any(each.path == path for each in surface.names().get(module, [])):
        return f"[`{path}`]({_page(module)}#{short.lower()})"
    return f"`{path}`"


def _entry(name: Name, module: str, level: int) -> Iterator[str]:
    title = name.path.removeprefix(f"{module}.")
    yield f"{'#' * level} `{title}`"
    if name.kind == "alias":
        yield f"The same as {_link(name.value)}."
        return
    if name.signature is not None:
        yield f"```pyi\n{_call(title if name.kind == 'class' else name.short, name.signature)}\n```"
    text, tables = _split(name.doc)
    yield from filter(None, [text])
    if notes := " ".join(_notes(name)):
        yield notes
    heading = "Member" if name.kind == "enum" else "Attribute"
    tables[heading] = _values(name, tables.get(heading, {}))
    for heading, rows in tables.items():
        if lines := [f"| {_cell(key)} | {_cell(rows[key])} |" for key in rows if rows[key]]:
            yield "\n".join([f"| {heading} | Meaning |", "|---|---|", *lines])
        if bare := [key for key in rows if not rows[key]]:
            yield f"{'Also' if lines else f'{heading}s'}: {', '.join(bare)}."
    for member in name.members:
        if member.kind not in (*_VALUES, "protocol", "class"):
            yield from _entry(member, module, level + 1)
    for member in name.members:
        if member.kind == "class":
            yield from _entry(member, module, level)


def _notes(name: Name) -> Iterator[str]:
    if name.kind == "abstract":
        yield "A subclass must define this."
    if name.bases:
        yield f"Derives from {', '.join(map(_link, name.bases))}."
    if uses := [_USES[each.short] for each in name.members if each.kind == "protocol"]:
        yield f"Supports {', '.join(uses)}."


def _values(name: Name, described: dict[str, str]) -> dict[str, str]:
    """The docstring's rows, and one for each other attribute that is not just an argument."""
    shown = set(re.findall(r"\w+", " ".join(described)))
    arguments = name.signature.parameters if name.signature else ()
    rows = dict(described)
    for each in name.members:
        is_argument = each.short in arguments and not each.doc
        if each.kind in _VALUES and each.short not in shown and not is_argument:
            value = f" = {each.value}" if each.value and each.kind == "attribute" else ""
            rows[f"`{each.short}{value}`"] = each.doc
    return rows


def _call(name: str, signature: inspect.Signature) -> str:
    """As a call is written: on one line, or with a line for each parameter."""
    parts = [str(each) for each in signature.parameters.values()]
    kinds = [each.kind for each in signature.parameters.values()]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        parts.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    if inspect.Parameter.POSITIONAL_ONLY in kinds:
        parts.insert(kinds.count(inspect.Parameter.POSITIONAL_ONLY), "/")
    returned = signature.return_annotation
    end = ")" if returned in (signature.empty, "None") else f") -> {returned}"
    if len(line := f"{name}({', '.join(parts)}{end}") <= _WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {part}," for part in parts), end])


def _split(doc: str) -> tuple[str, dict[str, dict[str, str]]]:
    """A docstring's prose, and the rows of each of its sections."""
    prose, tables = [], {}
    for paragraph in doc.split("\n\n"):
        first, _, rest = paragraph.partition("\n")
        if first in ("Returns:", "Yields:"):
            paragraph = f"{first} {' '.join(rest.split())}"
        if first not in _SECTIONS:
            prose.append(paragraph)
            continue
        rows = tables[_SECTIONS[first]] = {}
        for item in re.split(r"\n(?=\S)", textwrap.dedent(rest)):
            keys, meaning = item.split(":", 1)
            rows[", ".join(f"`{key}`" for key in keys.split(", "))] = meaning
    return "\n\n".join(prose), tables


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("sh scripts/api", description="Write the API reference.")
    parser.add_argument(
        "--release", action="store_true", help="also record what later versions must keep working"
    )
    is_release = parser.parse_args(argv).release
    _write(pages())
    if breaks := release.unexplained_breaks():
        print(*(f"Break: {each}" for each in breaks), release.ADVICE, sep="\n")
        return 1
    if is_release:
        _write(release.records())
    return 0


def _write(files: dict[Path, str]) -> None:
    for path, content in files.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(content, encoding="utf-8")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
