"""Measure paralleltrain beside its peers. Run it on an otherwise idle machine."""

import argparse
import json
from pathlib import Path

import torch

from benchmarks import throughput, workloads
from examples.demo import positive
from paralleltrain.engine.resources import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="benchmark", required=True)
    command = commands.add_parser("throughput", help=throughput.__doc__)
    names = list(workloads.WORKLOADS)
    command.add_argument("--workloads", nargs="+", choices=names, default=names)
    command.add_argument("--workers", type=positive, default=2)
    command.add_argument("--repeats", type=positive, default=7)
    command.add_argument("--seconds", type=positive, default=3, help="of each trial at the limit")
    command.add_argument("--quick", action="store_true", help="only check that everything runs")
    command.add_argument("--json", type=Path, metavar="FILE", help="write every trial here")
    options = parser.parse_args()
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")

    source, data = workloads.load_data(options.quick)
    setup = (
        f"{options.workers} workers of batch {workloads.BATCH_SIZE}, averaging every "
        f"{workloads.AVERAGING_FREQUENCY} steps; {usable_cores()} cores; "
        f"torch {torch.__version__}; {source}"
    )
    print(setup, end="\n\n", flush=True)
    repeats, seconds = (1, 0) if options.quick else (options.repeats, options.seconds)
    rates = throughput.run(
        options.workloads, data, options.workers, repeats, seconds, options.quick
    )
    if options.json:
        report = {"version": 1, "setup": setup, "samples_per_second": rates}
        options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
