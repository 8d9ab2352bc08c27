"""The options in force: flags outrank variables, which outrank the file."""

from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from paralleltrain.checks import suggestion
from paralleltrain.cli import config, values
from paralleltrain.cli.options import OPTIONS, flag_of
from paralleltrain.config import environment


class _Entry(NamedTuple):
    text: str
    #: As the user wrote it: the flag, the variable, or the key and its file.
    origin: str
    folder: Path


class GivenOptions:
    """Each value is checked when it is asked for, so a command needs no other command's files."""

    def __init__(self, entries: Mapping[str, _Entry], config_file: Path | None) -> None:
        self._entries = entries
        self.config_file = config_file

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Any:
        self.require(name)
        text, origin, folder = self._entries[name]
        if not text:
            raise ValueError(f"{origin} is empty. Give it a value, or leave it out.")
        return OPTIONS[name].kind.read(origin, text, folder)

    def require(self, *names: str) -> None:
        for name in names:
            if name not in self:
                raise ValueError(
                    f"{flag_of(name)} is missing. Give it, or set {name} in the --config file."
                )

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def keywords(self, *names: str, prefix: str = "") -> dict[str, Any]:
        """Those that are set, so that the library's own defaults hold for the rest."""
        return {name: self[prefix + name] for name in names if prefix + name in self}

    def origin(self, name: str) -> str:
        return self._entries[name].origin

    def is_flag(self, name: str) -> bool:
        return name in self and self.origin(name) == flag_of(name)


def gather(arguments: Mapping[str, Any], variables: Mapping[str, str]) -> GivenOptions:
    here = Path.cwd()
    flags = {
        name: _Entry((",".join(v) if isinstance(v, list) else v).strip(), flag_of(name), here)
        for name, v in arguments.items()
        if name in OPTIONS or name == "config"
    }
    lower = {
        name: _Entry(text, environment.variable_of(name), here)
        for name, text in environment.texts_in(variables, [*OPTIONS, "config"]).items()
    }
    unset = _names(arguments.get("unset", ()))
    path = None
    if named := flags.get("config") or ("config" not in unset and lower.get("config")):
        path = values.FILE.read(named.origin, named.text, here)
        in_file = config.read(path).items()
        lower = {n: _Entry(v.strip(), f"{n} in {path}", path.parent) for n, v in in_file} | lower
    for name in unset:
        _drop(lower, name, flags)
    given = GivenOptions(lower | flags, path)
    _check(given, arguments["command"])
    return given


def _names(words: Iterable[str]) -> set[str]:
    names = {config.option_name(name) for word in words for name in word.split(",")}
    for name in names - {*OPTIONS, "config"}:
        raise ValueError(f"--unset names {name}, which is no option.{suggestion(name, OPTIONS)}")
    return names


def _drop(entries: dict[str, _Entry], unset: str, flags: Container[str]) -> None:
    """Drop an option, and in turn those that are left without any option that they need."""
    entries.pop(unset, None)
    for name, option in OPTIONS.items():
        is_orphan = not any(each in entries or each in flags for each in option.needs)
        if name in entries and unset in option.needs and is_orphan:
            _drop(entries, name, flags)


def _check(given: GivenOptions, command: str) -> None:
    """Before any of the user's code runs, which may take long."""
    for name, option in OPTIONS.items():
        # evaluate may take the validation data in place of a job's own.
        is_passed_over = (command, name) == ("evaluate", "data") and "validation" in given
        if name not in given or command not in option.commands or is_passed_over:
            continue
        if given[name] is not False and option.needs and not any(n in given for n in option.needs):
            raise ValueError(
                f"{given.origin(name)} needs {' or '.join(map(flag_of, option.needs))}. "
                "Add that, or leave it out."
            )
