"""A whole script of one contender, which prints the clock after its first step on mlp."""

import sys
import time

import torch.distributed as dist

from benchmarks import loops, ours, tasks
from benchmarks.runs import Run


def main(name: str, workers: int, quick: bool) -> None:
    run = Run("mlp", tasks.Source(quick), workers, steps=1)
    if name not in loops.PEERS:
        with ours.builder_for(run).progress(False).build() as wrapper:
            wrapper.fit(ours.loader_for(run), max_batches=workers)
            print(time.monotonic(), flush=True)
        return
    if name != loops.ONE_PROCESS:
        dist.init_process_group("gloo")
    loops.train(name, True, run)
    sys.stdout.write(f"{time.monotonic()}\n")
    if name != loops.ONE_PROCESS:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True")
