"""The `paralleltrain` command: from its arguments to an exit code."""

import os
import sys
import traceback

from paralleltrain.cli import factories, failures, parser, printing, sources

__all__ = ["main"]


def main(argv: list[str] | None = None) -> int:
    """The exit code: 1 for a failure at run time, 2 for wrong arguments, and 130 after Ctrl-C.

    Arguments that cannot be parsed, `--help` and `--version` raise SystemExit, as in argparse.
    """
    arguments = parser.parse(sys.argv[1:] if argv is None else argv)
    wants_traceback = "traceback" in arguments
    try:
        with printing.logging_to_stderr(), factories.importing_like_a_script():
            if arguments.run in parser.JOBS:
                given = sources.gather(vars(arguments), os.environ)
                wants_traceback = given.get("traceback", False)
                arguments.run(given)
            else:
                arguments.run(arguments)
    except KeyboardInterrupt:
        printing.show_error("Interrupted.")
        return 130
    except Exception as error:
        if wants_traceback:
            traceback.print_exc()
        printing.show_error(failures.message_for(error))
        return 2 if failures.is_refusal(error) else 1
    return 0
