"""The public surface as lines of `name: form`, and which changes to them break programs.

Names are under `paralleltrain`. A class without `__init__` has no public constructor.
"""

import argparse
import ast
import re
from collections.abc import Iterator

from tests.support.api import surface

_VALUES = {None: "a value", 0: "no value", "?": "an optional value", "+": "values"}


def current() -> str:
    groups = [[line for each in names for line in _of(each)] for names in surface.names().values()]
    groups += [list(_of_command(*each)) for each in surface.commands().items()]
    for reader, variables in surface.variables().items():
        groups.append([f"{each} for {reader}: variable" for each in variables])
    return "\n".join("".join(f"{line}\n" for line in lines) for lines in groups)


def breaks(old_text: str, new_text: str) -> list[str]:
    """The changes after which a program that worked may not. Each begins with the name."""
    old, new = _entries(old_text), _entries(new_text)
    found = []
    for name, form in old.items():
        if name not in new:
            found.append(f"{name} is gone")
        elif name.endswith(" choices"):
            lost = set(form.split(" | ")) - set(new[name].split(" | "))
            found += [f"{name} no longer have {each}" for each in sorted(lost)]
        elif new[name] != form and not _takes_the_same_calls(form, new[name]):
            found.append(f"{name} was {form}, and is {new[name]}")
    for name, form in new.items():
        owner = re.sub(r"[. ][^. ]*$", "", name)
        if name not in old and owner in old and form.startswith(("abstract", "required")):
            found.append(f"{name} is new, and programs would have to supply it")
    return found


def _of(name: surface.Name) -> Iterator[str]:
    signature = surface.without_types(name.signature) if name.signature else ""
    if name.kind == "class":
        yield f"{name.path}: class"
        yield from (f"{name.path} < {base}: base" for base in name.bases)
        if signature:
            yield f"{name.path}.__init__: method{signature}"
    elif name.kind == "alias":
        yield f"{name.path}: alias of {name.value}"
    else:
        kind = "attribute" if name.kind == "property" else name.kind
        yield f"{name.path}: {kind}{signature}" + (f" = {name.value}" if name.value else "")
    for member in sorted(name.members, key=lambda each: each.path):
        yield from _of(member)


def _of_command(command: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    yield f"{command}: command"
    actions = [each for each in parser._actions if each.nargs != argparse.PARSER]
    for place, action in enumerate((a for a in actions if not a.option_strings), 1):
        yield f"{command} #{place}: {'required ' * action.required}argument"
    flags = {flag: each for each in actions for flag in each.option_strings}
    for flag, action in sorted(flags.items()):
        form = f"{'required ' * action.required}flag with {_VALUES[action.nargs]}"
        is_plain = not action.default or action.default is argparse.SUPPRESS
        yield f"{command} {flag}: {form}" + ("" if is_plain else f" = {action.default!r}")
        # A metavar spells out the words that a flag takes; those in capitals stand for others.
        words = surface.shortcuts().get(flag) or action.choices or (action.metavar or "").split("|")
        if action.nargs != "?" and (choices := sorted(filter(str.islower, words))):
            yield f"{command} {flag} choices: {' | '.join(choices)}"


def _entries(text: str) -> dict[str, str]:
    lines = [line for line in text.splitlines() if line and not line.startswith("#")]
    return dict(line.split(": ", 1) for line in lines)


def _takes_the_same_calls(old: str, new: str) -> bool:
    """Never so for a hook or an abstract method, as users' overrides have the old signature."""
    kinds = {form.partition("(")[0] for form in (old, new)}
    if kinds not in ({"function"}, {"method"}):
        return False
    was, now = _parameters(old), _parameters(new)
    places = [[key for key in each if each[key][0] == "place"] for each in (was, now)]
    # A new positional parameter would take what used to go to *args.
    shifted = places[1] if "*" in was else places[1][: len(places[0])]
    return (
        shifted == places[0]
        and all(key in now and was[key][1] in (None, now[key][1]) for key in was)
        and all(now[key][1] is not None for key in now if key not in was)
    )


def _parameters(form: str) -> dict[str, tuple[str, str | None]]:
    """Each one's kind and default. One that is only positional goes by its number."""
    given = ast.parse(f"def {form}: ...").body[0].args
    keys = [*map(str, range(len(given.posonlyargs))), *(each.arg for each in given.args)]
    defaults = [None] * (len(keys) - len(given.defaults)) + given.defaults
    found = {key: ("place", d and ast.unparse(d)) for key, d in zip(keys, defaults, strict=True)}
    for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        found[each.arg] = "keyword", default and ast.unparse(default)
    rests = {"*": given.vararg, "**": given.kwarg}
    return found | {key: ("rest", "") for key, each in rests.items() if each}
