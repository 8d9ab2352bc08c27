"""Train one job with one contender, and print the outcome as a line of JSON."""

import argparse
import importlib
import json
from pathlib import Path

from benchmarks.real import AS_WRITTEN, CONTENDERS, DDP, JOBS, TUNED


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.real", description=__doc__)
    add = parser.add_argument
    add("job", choices=JOBS)
    add("contender", choices=list(CONTENDERS))
    add("--data", type=Path, required=True, help="as `python -m benchmarks headline` prepares it")
    add("--scale", type=float, default=1.0, help="multiplies the amount of training (1)")
    add("--seed", type=int, default=0, help="(0)")
    add("--launched", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder, contender = options.data / options.job, options.contender
    if not folder.is_dir():
        parser.error(f"there is no {folder}. `python -m benchmarks headline --prepare` makes it.")
    if contender in (TUNED, DDP) and not options.launched:  # These need an environment.
        from benchmarks.real import launch

        if contender == DDP:
            launch.isolate()
        given = options.data, options.scale, options.seed
        return print(json.dumps(launch.job(options.job, contender, *given)))
    if contender not in (AS_WRITTEN, TUNED, DDP):
        importlib.import_module("paralleltrain")  # At the top of the script, as a user has it.
    import torch

    from benchmarks.real import contenders

    module = importlib.import_module(f"benchmarks.real.{options.job}")
    torch.manual_seed(options.seed)
    if contender == AS_WRITTEN:
        outcome = contenders.as_written(module.make(folder, options.scale))
    elif contender in (TUNED, DDP):
        train = contenders.tuned if contender == TUNED else contenders.ddp
        outcome = train(module.make(folder, options.scale, fused=True), module.TUNING)
    else:
        outcome = contenders.ours(module.make(folder, options.scale), contender)
    if outcome is not None:
        print(json.dumps(outcome))


if __name__ == "__main__":
    main()
