"""Compare the working tree with an earlier git revision, as after a refactoring."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import tasks, workloads
from benchmarks.regression import bits, speed, trees
from benchmarks.runs import Run
from examples.demo import positive
from paralleltrain.system.resources import usable_cores


def _bits(commit: str, options: argparse.Namespace) -> None:
    if not bits.run(commit, options.scenarios, options.cache):
        raise SystemExit(1)


def _throughput(commit: str, options: argparse.Namespace) -> None:
    source, period = tasks.Source(options.quick), options.averaging_frequency
    print(
        f"{options.workers} workers, averaging_frequency({period}); {usable_cores()} cores; "
        f"torch {torch.__version__}\n",
        flush=True,
    )
    runs = [Run(task, source, options.workers, period, period) for task in options.workloads]
    speed.run(commit, runs, 1 if options.quick else options.repeats, options.seconds)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.regression", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, about: str, run: Callable[..., None]) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=about, description=about)
        made.add_argument("revision", help="such as a commit or a tag")
        made.set_defaults(run=run)
        return made

    add = command("bits", bits.__doc__, _bits).add_argument
    add("scenarios", nargs="*", default=["*"], help="names, or patterns such as 'resume-*' (all)")
    add("--cache", type=Path, metavar="FOLDER", help="keep the revision's results here")

    add = command("throughput", speed.__doc__, _throughput).add_argument
    add("--workloads", nargs="+", choices=tasks.NAMES, default=tasks.NAMES, help="(all)")
    add("--workers", type=positive, default=2, help="(2)")
    add(
        "--averaging-frequency",
        type=positive,
        default=workloads.AVERAGING_FREQUENCY,
        help="steps between averagings (%(default)s)",
    )
    add("--repeats", type=positive, default=12, help="of each timing (12)")
    add("--seconds", type=positive, default=3, help="of each trial (3)")
    add("--quick", action="store_true", help="only check that everything runs")

    options = parser.parse_args(argv)
    options.run(trees.commit_of(options.revision), options)


if __name__ == "__main__":
    main()
