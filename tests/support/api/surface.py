"""The public surface, walked once for its snapshot and for the API reference.

Docstrings and annotations are read from the source, as each Python shows them differently.
"""

import argparse
import ast
import contextlib
import dataclasses
import enum
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import paralleltrain
from paralleltrain import cli, earlystopping, listeners, profiler, session, sync
from paralleltrain.cli.options import OPTIONS
from paralleltrain.cli.shortcuts import LOSSES, OPTIMIZERS, SCORES
from paralleltrain.config import environment
from paralleltrain.config.settings import CHECKS
from paralleltrain.driver.loops.rounds import Rounds
from paralleltrain.estimator.hooks import SessionRunContext, SessionRunValues
from paralleltrain.metrics.functions import NAMED_METRICS
from paralleltrain.session.running import TrainingSession

#: Programs get objects of these classes without importing them, so their members are public.
UNEXPORTED = {
    "": [Rounds],
    "estimator": [SessionRunContext, SessionRunValues],
    "session": [TrainingSession],
}
#: Only the library makes these, so their constructors are private, and they may gain fields.
MADE_BY_THE_LIBRARY = {
    paralleltrain.FitResult,
    paralleltrain.ParallelInference,
    paralleltrain.ParallelWrapper,
    earlystopping.EarlyStoppingConfiguration,
    earlystopping.EarlyStoppingResult,
    listeners.Event,
    profiler.Operator,
    profiler.Profile,
    session.SessionResult,
    sync.Group,
    sync.Round,
    *itertools.chain(*UNEXPORTED.values()),
}
_PROTOCOLS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__")


@dataclass
class Name:
    #: From the package down, such as "sync.Group.all_gather".
    path: str
    #: class, enum, function or alias. In a class also method, abstract, hook (a method with no
    #: code, to be overridden), protocol (such as `__len__`), property, attribute, field or member.
    kind: str
    doc: str = ""
    #: Without `self`, and with annotations as text. Of a class, its constructor's.
    signature: inspect.Signature | None = None
    #: A constant as code, or the path that an alias stands for.
    value: str | None = None
    #: The public classes and Python's or torch's own that a class derives from, nearest first.
    bases: list[str] = field(default_factory=list)
    members: list["Name"] = field(default_factory=list)

    @property
    def short(self) -> str:
        return self.path.rpartition(".")[2]

    def with_members(self) -> Iterator["Name"]:
        yield self
        for member in self.members:
            yield from member.with_members()


class _Text(str):
    """A default or an annotation that a signature shows as it is."""

    __repr__ = str.__str__


def modules() -> dict[str, Any]:
    """By their paths, of which the package's is empty."""
    found = {name: getattr(paralleltrain, name) for name in paralleltrain.__all__}
    return {"": paralleltrain} | {n: each for n, each in found.items() if inspect.ismodule(each)}


@functools.cache
def names() -> dict[str, list[Name]]:
    """What each public module offers."""
    offered = {path: _offered(path, module) for path, module in modules().items()}
    homes: dict[Any, str] = {}
    for prefix, things in offered.items():
        for path, thing in things.items():
            if thing not in homes or thing.__module__.startswith(f"paralleltrain.{prefix}."):
                homes[thing] = path
    return {
        prefix: [_describe(path, thing, homes) for path, thing in things.items()]
        for prefix, things in offered.items()
    }


def every_name() -> Iterator[Name]:
    for name in itertools.chain(*names().values()):
        yield from name.with_members()


def commands() -> dict[str, argparse.ArgumentParser]:
    """The parsers of the command and its subcommands, by what is typed to reach them."""
    spy = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with spy as parse, contextlib.suppress(SystemExit):
        cli.main([])
    top = parse.call_args.args[0]
    (choice,) = (each for each in top._actions if each.nargs == argparse.PARSER)
    return {"paralleltrain": top} | {f"paralleltrain {n}": p for n, p in choice.choices.items()}


def shortcuts() -> dict[str, list[str]]:
    """The names that flags take, where the parser does not know them."""
    names = {"loss": LOSSES, "optimizer": OPTIMIZERS, "metrics": NAMED_METRICS}
    return {f"--{flag}": list(each) for flag, each in (names | {"early-stopping": SCORES}).items()}


def variables() -> dict[str, list[str]]:
    """The environment variables, by what reads them."""
    read = {"from_env()": list(CHECKS), "paralleltrain": [*OPTIONS, "config"]}
    return {reader: sorted(map(environment.variable_of, each)) for reader, each in read.items()}


def _offered(prefix: str, module: Any) -> dict[str, Any]:
    things = {name: getattr(module, name) for name in module.__all__}
    things |= {each.__name__: each for each in UNEXPORTED.get(prefix, [])}
    return {
        f"{prefix}.{name}".lstrip("."): things[name]
        for name in sorted(things)
        if not inspect.ismodule(things[name])
    }


def _describe(path: str, thing: Any, homes: dict[Any, str]) -> Name:
    if homes.get(thing, path) != path:
        return Name(path, "alias", value=homes[thing])
    if not inspect.isclass(thing):
        return Name(path, "function", _doc(thing), _signature(thing))
    made = Name(path, "class", _doc(thing), members=list(_members(path, thing, homes)))
    if issubclass(thing, enum.Enum):
        made.kind = "enum"
        return made
    made.bases = [homes.get(b, b.__name__) for b in thing.__mro__[1:] if _is_public(b, homes)]
    if thing not in MADE_BY_THE_LIBRARY:
        made.signature = _constructor(thing)
    return made


def _is_ours(thing: Any) -> bool:
    return getattr(thing, "__module__", "").partition(".")[0] == "paralleltrain"


def _is_public(base: type, homes: dict[Any, str]) -> bool:
    package = base.__module__.partition(".")[0]
    is_universal = base in (object, BaseException, Exception)
    return base in homes or (package in ("builtins", "torch") and not is_universal)


def _members(path: str, owner: type, homes: dict[Any, str]) -> Iterator[Name]:
    """Those of `owner` and its private bases, but for what only repeats a public base's."""
    inherited = {
        member.short: member
        for base in reversed(owner.__mro__[1:])
        if base in homes
        for member in _members(path, base, homes)
    }
    own: dict[str, Name] = {}
    for each in itertools.takewhile(lambda each: each is owner or each not in homes, owner.__mro__):
        for short, comment in _declared(each) if _is_ours(each) else ():
            if short not in own and (short in _PROTOCOLS or not short.startswith("_")):
                own[short] = _member(f"{path}.{short}", owner, comment, homes)
    for short, member in own.items():
        if (old := inherited.get(short)) is None:
            yield member
        elif member.value not in (None, old.value) or _bare(member) != _bare(old):
            yield dataclasses.replace(member, doc=member.doc or old.doc)


def _bare(name: Name) -> str | None:
    return name.signature and without_types(name.signature)


def without_types(signature: inspect.Signature) -> str:
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(parameters))


def _member(path: str, owner: type, comment: str, homes: dict[Any, str]) -> Name:
    short = path.rpartition(".")[2]
    if issubclass(owner, enum.Enum) and short in owner.__members__:
        return Name(path, "member", comment, value=repr(owner[short].value))
    if short in getattr(owner, "_fields", ()):
        return Name(path, "field", comment, value=f"self[{owner._fields.index(short)}]")
    if dataclasses.is_dataclass(owner) and short in (f.name for f in dataclasses.fields(owner)):
        return Name(path, "field", comment)
    thing = getattr(owner, short, dataclasses.MISSING)
    if short in _PROTOCOLS:
        return Name(path, "protocol")
    if inspect.isclass(thing):
        return _describe(path, thing, homes)
    if isinstance(thing, property):
        return Name(path, "property", _doc(thing.fget))
    if not inspect.isroutine(thing):
        constant = None if thing is dataclasses.MISSING else _code(thing)
        return Name(path, "attribute", comment, value=constant)
    kind = "hook" if len(_node(thing).body) == bool(_doc(thing)) else "method"
    if getattr(thing, "__isabstractmethod__", False):
        kind = "abstract"
    has_self = inspect.isfunction(inspect.getattr_static(owner, short))
    return Name(path, kind, _doc(thing), _signature(thing, has_self))


def _declared(owner: type) -> Iterator[tuple[str, str]]:
    """Each name that the class defines or sets on `self`, and the `#:` comment above it."""
    lines = _source(owner.__module__)[0]

    def comment(node: ast.AST) -> str:
        above = map(str.strip, reversed(lines[: node.lineno - 1]))
        found = [line[3:] for line in itertools.takewhile(lambda x: x.startswith("#: "), above)]
        return " ".join(reversed(found))

    body = _node(owner).body
    for statement in body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name, ""
        else:
            yield from ((n.id, comment(n)) for n in _stores(statement) if isinstance(n, ast.Name))
    for method in (each for each in body if isinstance(each, ast.FunctionDef)):
        for node in _stores(method):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                yield node.attr, comment(node)


def _stores(tree: ast.AST) -> list[Any]:
    found = [each for each in ast.walk(tree) if isinstance(getattr(each, "ctx", None), ast.Store)]
    return sorted(found, key=lambda each: (each.lineno, each.col_offset))


def _constructor(owner: type) -> inspect.Signature | None:
    maker = next(each for each in owner.__mro__ if "__init__" in vars(each))
    if maker is object:
        return None if inspect.isabstract(owner) else inspect.Signature()
    if not _is_ours(maker):
        return None
    if any(getattr(each, "name", "") == "__init__" for each in _node(maker).body):
        return _signature(maker.__init__, True).replace(return_annotation=inspect.Signature.empty)
    fields = [each for each in _node(maker).body if isinstance(each, ast.AnnAssign)]
    return _typed(maker.__init__, True, {each.target.id: each.annotation for each in fields})


def _signature(function: Any, has_self: bool = False) -> inspect.Signature:
    node = _node(function)
    types = {each.arg: each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    return _typed(function, has_self, types | {"return": node.returns})


def _typed(function: Any, has_self: bool, types: dict[str, Any]) -> inspect.Signature:
    def annotation(name: str) -> Any:
        text = ast.unparse(types[name]) if types.get(name) else "Any"
        return inspect.Parameter.empty if text == "Any" else _Text(text)

    parameters = [
        each.replace(
            annotation=annotation(each.name),
            default=each.empty if each.default is each.empty else _Text(_code(each.default)),
        )
        for each in list(inspect.signature(function).parameters.values())[has_self:]
    ]
    return inspect.Signature(parameters, return_annotation=annotation("return"))


def _code(value: Any) -> str:
    """Anything but a literal or an enum's member is a private sentinel."""
    if isinstance(value, enum.Enum) and not type(value).__name__.startswith("_"):
        return f"{type(value).__name__}.{value.name}"
    try:
        ast.literal_eval(repr(value))
    except (SyntaxError, ValueError):
        return "..."
    return repr(value)


def _doc(thing: Any) -> str:
    return ast.get_docstring(_node(thing)) or ""


def _node(thing: Any) -> Any:
    node = _source(thing.__module__)[1]
    for part in thing.__qualname__.split("."):
        node = [each for each in node.body if getattr(each, "name", None) == part][-1]
    return node


@functools.cache
def _source(module: str) -> tuple[list[str], ast.Module]:
    text = Path(sys.modules[module].__file__).read_text(encoding="utf-8")
    return text.split("\n"), ast.parse(text)
