"""The commands, their flags and their help."""

import argparse
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from paralleltrain.checks import suggestion
from paralleltrain.cli import commands, hosts, inspection
from paralleltrain.cli.options import GROUPS, OPTIONS, Option, flag_of
from paralleltrain.cli.printing import printable
from paralleltrain.cli.values import ITEM, SWITCH
from paralleltrain.version import __version__

#: The commands that also take variables and a file.
JOBS = (commands.train, commands.evaluate, commands.profile, commands.tune)
_EXIT_CODES = "Exit codes: 0 done, 1 failed, 2 wrong arguments, 130 interrupted."
_RULES = f"""\
CODE is module:function or file.py:function. A yes|no flag may stand alone, and
--no-NAME turns it off.

Flags outrank environment variables, which outrank the --config file, which
outranks the defaults. --max-batches is PARALLELTRAIN_MAX_BATCHES as a variable,
and max_batches in the file. Paths in the file are relative to the file.

{_EXIT_CODES}"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # A later flag would make an abbreviation ambiguous, and break the scripts that use it.
        super().__init__(**options, allow_abbrev=False, argument_default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"paralleltrain: {printable(message)} (see {self.prog} --help)\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Flags that were not given are left out of the result. A job's options stay text."""
    parser = _Parser(
        prog="paralleltrain",
        description="Train PyTorch models on every core, GPU and machine.",
        epilog=f"`paralleltrain COMMAND --help` has its options. {_EXIT_CODES}",
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for job in JOBS:
        _add_job_options(_add_command(subparsers, job), job.__name__)
    _add_tools(subparsers)
    parsers = subparsers.choices
    if argv and not argv[0].startswith("-") and argv[0] not in parsers:
        parser.error(f"{argv[0]} is not a command.{suggestion(argv[0], parsers)}")
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        parsers[arguments.command].error(_why_unknown(unknown[0], arguments.command, parsers))
    return arguments


def _why_unknown(word: str, command: str, parsers: Mapping[str, argparse.ArgumentParser]) -> str:
    flags = {name: _flags_of(each) for name, each in parsers.items()}
    if not word.startswith("-"):
        is_config = "--config" in flags[command] and word.endswith(".toml")
        hint = f" Did you mean --config {word}?" * is_config
        return f"{command} did not expect {word}.{hint}"
    flag = word.partition("=")[0]
    switch = flag.replace("--no-", "--", 1)
    if switch not in flags[command] and (owners := [n for n in flags if switch in flags[n]]):
        return f"{flag} is for {' and '.join(owners)}, and has no effect on {command}."
    names = [each.lstrip("-") for each in flags[command]]
    hint = suggestion(flag.lstrip("-"), names).replace("mean ", "mean --")
    return f"{command} has no flag {flag}.{hint}"


def _flags_of(parser: argparse.ArgumentParser) -> list[str]:
    # A job's own usage line is a summary. That of a parser made from it names every flag.
    usage = argparse.ArgumentParser("", parents=[parser], add_help=False).format_usage()
    return ["--help", *re.findall(r"--[\w-]+", usage)]


def _add_command(subparsers: Any, run: Callable[[Any], None]) -> argparse.ArgumentParser:
    """The function's name and docstring are the command's name and help."""
    about = inspect.getdoc(run) or ""
    parser = subparsers.add_parser(
        run.__name__,
        help=about.partition("\n")[0],
        description=about,
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run)
    return parser


def _add_job_options(parser: argparse.ArgumentParser, name: str) -> None:
    parser.usage, parser.epilog = "%(prog)s [--config FILE] [options]", _RULES
    parser.add_argument("--config", metavar="FILE", help="A job's options, in TOML.")
    parser.add_argument(
        "--unset",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="Drop what the file and the variables say of these, and of options that need them.",
    )
    for title, options in GROUPS.items():
        group = parser.add_argument_group(title)
        for option in options:
            if name in option.commands:
                _add_option(group, option)


def _add_option(group: Any, option: Option) -> None:
    metavar, about = option.kind.metavar, option.help.replace("%", "%%")
    add = functools.partial(group.add_argument, dest=option.name, metavar=metavar, help=about)
    if metavar == SWITCH.metavar:
        add(flag_of(option.name), nargs="?", const="yes")
        add(flag_of(f"no_{option.name}"), action="store_const", const="no", help=argparse.SUPPRESS)
    elif metavar == ITEM:
        add(flag_of(option.name), nargs="+", action="extend")
    else:
        add(flag_of(option.name))


def _add_tools(subparsers: Any) -> None:
    parser = _add_command(subparsers, inspection.inspect)
    parser.add_argument(
        "path", metavar="PATH", help="Of a run's directory, the newest whole checkpoint is taken."
    )
    parser.add_argument("--tensors", action="store_true", help="Also list the model's tensors.")
    parser.add_argument("--json", action="store_true", help="Print one line of JSON.")
    parser.add_argument("--traceback", action="store_true", help="Show an error's traceback.")
    parser.set_defaults(tensors=False, json=False)

    parser = _add_command(subparsers, hosts.keygen)
    parser.add_argument("file", metavar="FILE", help="Only you will be able to read it.")

    parser = _add_command(subparsers, hosts.worker)
    parser.add_argument("address", metavar="ADDRESS", help="The HOST:PORT at which it listens.")
    parser.add_argument("--key-file", required=True, metavar="FILE", help="From keygen.")
    for name in hosts.SETTINGS:
        about, metavar = OPTIONS[name].help, OPTIONS[name].kind.metavar
        parser.add_argument(flag_of(name), metavar=metavar, help=about)
    about = "For the wrapper, at first and after losing it. Default: 300."
    parser.add_argument("--wait", type=float, default=300, metavar="SECONDS", help=about)
