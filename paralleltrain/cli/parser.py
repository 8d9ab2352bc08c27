"""The commands, their flags and their help."""

import argparse
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from paralleltrain.checks import suggestion
from paralleltrain.cli import hosts
from paralleltrain.cli.options import GROUPS, LIST, OPTIONS, SWITCH, Option, flag_of
from paralleltrain.cli.printing import printable
from paralleltrain.version import __version__

#: For each command, its line in the list of commands, and what its own help adds.
_JOBS = {
    "train": (
        "Train a model.",
        "  paralleltrain train --model job.py:model --data job.py:data \\\n"
        "    --loss cross_entropy --optimizer adam --epochs 3 --output model.safetensors",
    ),
    "evaluate": (
        "Score trained weights.",
        "Without the flags --weights and --data, it takes the job's output and\n"
        "validation, if it has those.",
    ),
    "profile": ("Time some batches, and name the bottleneck.", "No weights are saved."),
    "tune": (
        "Choose workers, threads, averaging frequency and lr scaling by short trials.",
        "Those that the job sets are kept.",
    ),
}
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
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name in _JOBS:
        _add_job(commands, name)
    _add_inspect(commands)
    _add_keygen(commands)
    _add_worker(commands)
    if argv and not argv[0].startswith("-") and argv[0] not in commands.choices:
        parser.error(f"{argv[0]} is not a command.{suggestion(argv[0], commands.choices)}")
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        commands.choices[arguments.command].error(
            _why_unknown(unknown[0], arguments.command, commands.choices)
        )
    return arguments


def _why_unknown(word: str, command: str, parsers: Mapping[str, argparse.ArgumentParser]) -> str:
    if not word.startswith("-"):
        hint = f" Did you mean --config {word}?" * (command in _JOBS and word.endswith(".toml"))
        return f"{command} did not expect {word}.{hint}"
    flag = word.partition("=")[0]
    flags = {name: each._option_string_actions for name, each in parsers.items()}
    if owners := [name for name in flags if flag in flags[name] and name != command]:
        return f"{flag} is for {' and '.join(owners)}, and has no effect on {command}."
    names = [each.lstrip("-") for each in flags[command] if each.startswith("--")]
    hint = suggestion(flag.lstrip("-"), names).replace("mean ", "mean --")
    return f"{command} has no flag {flag}.{hint}"


def _add_job(commands: Any, name: str) -> None:
    about, more = _JOBS[name]
    parser = commands.add_parser(
        name,
        help=about,
        usage="%(prog)s [--config FILE] [options]",
        description=f"{textwrap.fill(about, 79)}\n\n{more}",
        epilog=_RULES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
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
    ways: dict[str, dict[str, Any]] = {
        SWITCH: {"nargs": "?", "const": "yes"},
        LIST: {"nargs": "+", "action": "extend"},
    }
    group.add_argument(
        flag_of(option.name),
        metavar="ITEM" if option.form == LIST else option.form,
        help=option.help.replace("%", "%%"),
        **ways.get(option.form, {}),
    )
    if option.form == SWITCH:
        group.add_argument(
            flag_of(f"no_{option.name}"),
            dest=option.name,
            action="store_const",
            const="no",
            help=argparse.SUPPRESS,
        )


def _add_inspect(commands: Any) -> None:
    about = "Check a checkpoint or a weights file, and say what it holds."
    parser = commands.add_parser("inspect", help=about, description=about, epilog=_EXIT_CODES)
    parser.add_argument(
        "path", metavar="PATH", help="Of a run's directory, the newest whole checkpoint is taken."
    )
    parser.add_argument("--tensors", action="store_true", help="Also list the model's tensors.")
    parser.add_argument("--json", action="store_true", help="Print one line of JSON.")
    parser.add_argument("--traceback", action="store_true", help="Show an error's traceback.")
    parser.set_defaults(tensors=False, json=False)


def _add_keygen(commands: Any) -> None:
    about = "Make the key that lets hosts work together."
    parser = commands.add_parser("keygen", help=about, description=about)
    parser.add_argument("file", metavar="FILE", help="Only you will be able to read it.")


def _add_worker(commands: Any) -> None:
    about = "Add this host's workers to a wrapper that listens, until that closes."
    parser = commands.add_parser("worker", help=about, description=about)
    parser.add_argument("address", metavar="ADDRESS", help="The HOST:PORT at which it listens.")
    parser.add_argument("--key-file", required=True, metavar="FILE", help="From keygen.")
    for name in hosts.SETTINGS:
        parser.add_argument(flag_of(name), metavar=OPTIONS[name].form, help=OPTIONS[name].help)
    about = "For the wrapper, at first and after losing it. Default: 300."
    parser.add_argument("--wait", type=float, default=300, metavar="SECONDS", help=about)
