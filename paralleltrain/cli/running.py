"""From the arguments to an exit code."""

import argparse
import os
import sys
import traceback

from paralleltrain.cli import commands, failures, inspection, parser, printing, sources, training
from paralleltrain.cli.factories import Factories
from paralleltrain.errors import ParallelTrainError

_JOBS = {
    "train": training.train,
    "evaluate": commands.evaluate,
    "profile": commands.profile,
    "tune": commands.tune,
}


def main(argv: list[str] | None = None) -> int:
    """The exit code: 1 for a failure at run time, 2 for wrong arguments, and 130 after Ctrl-C.

    Arguments that cannot be parsed, `--help` and `--version` raise SystemExit, as in argparse.
    """
    arguments = parser.parse(sys.argv[1:] if argv is None else argv)
    if "run" in arguments:
        return _run_on_host(arguments)
    wants_traceback = "traceback" in arguments
    try:
        with printing.logging_to_stderr():
            if arguments.command == "inspect":
                inspection.inspect(arguments)
            else:
                given = sources.gather(vars(arguments), os.environ)
                wants_traceback = given.get("traceback", False)
                with Factories(given) as factories:
                    _JOBS[arguments.command](given, factories)
    except KeyboardInterrupt:
        printing.complain("Interrupted.")
        return 130
    except Exception as error:
        if wants_traceback:
            traceback.print_exc()
        printing.complain(failures.account(error))
        return failures.exit_code(error)
    return 0


def _run_on_host(arguments: argparse.Namespace) -> int:
    """`keygen` and `worker` take neither variables nor a file, and set up their own logging."""
    try:
        arguments.run(arguments)
    except (ParallelTrainError, ValueError) as error:
        printing.complain(str(error))
        return 1 if isinstance(error, ParallelTrainError) else 2
    return 0
