"""The `paralleltrain` command: from its arguments to an exit code."""

import os
import sys
import traceback

from paralleltrain.cli import commands, failures, hosts, inspection, parser, printing, sources
from paralleltrain.cli.factories import Factories

__all__ = ["main"]

_JOBS = {
    "train": commands.train,
    "evaluate": commands.evaluate,
    "profile": commands.profile,
    "tune": commands.tune,
}
#: These take neither variables nor a file.
_TOOLS = {"inspect": inspection.inspect, "keygen": hosts.keygen, "worker": hosts.worker}


def main(argv: list[str] | None = None) -> int:
    """The exit code: 1 for a failure at run time, 2 for wrong arguments, and 130 after Ctrl-C.

    Arguments that cannot be parsed, `--help` and `--version` raise SystemExit, as in argparse.
    """
    arguments = parser.parse(sys.argv[1:] if argv is None else argv)
    wants_traceback = "traceback" in arguments
    try:
        with printing.logging_to_stderr():
            if arguments.command in _TOOLS:
                _TOOLS[arguments.command](arguments)
            else:
                given = sources.gather(vars(arguments), os.environ)
                wants_traceback = given.get("traceback", False)
                with Factories(given) as factories:
                    _JOBS[arguments.command](given, factories)
    except KeyboardInterrupt:
        printing.show_error("Interrupted.")
        return 130
    except Exception as error:
        if wants_traceback:
            traceback.print_exc()
        printing.show_error(failures.message_for(error))
        return failures.exit_code(error)
    return 0
