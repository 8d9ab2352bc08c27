"""Compare the working tree with an earlier git revision, as after a refactoring."""

import argparse
from pathlib import Path

from benchmarks.regression import bits, trees


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.regression", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    add = commands.add_parser("bits", help=bits.__doc__, description=bits.__doc__).add_argument
    add("revision", help="such as a commit or a tag")
    add("scenarios", nargs="*", default=["*"], help="names, or patterns such as 'resume-*' (all)")
    add("--cache", type=Path, metavar="FOLDER", help="keep the revision's results here")

    options = parser.parse_args(argv)
    commit = trees.commit_of(options.revision)
    if not bits.run(commit, options.scenarios, options.cache):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
