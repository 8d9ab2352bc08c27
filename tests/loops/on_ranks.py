"""A script for two SLURM tasks: `python -m tests.loops.on_ranks FOLDER`."""

import sys
from pathlib import Path

import pytest
import torch

from paralleltrain import ParallelTrainError
from tests.support.cluster_jobs import batches, builder, new_model


def main(folder):
    def train():
        losses = [wrapper.step(each).loss for each in batches()]
        return losses + [event.loss for event in wrapper.iterate(batches())]

    with builder(new_model("synchronous"), "auto").workers(1).build() as wrapper:
        with pytest.raises(ParallelTrainError, match="run_on_rank_zero"):
            wrapper.step(batches()[0])
        with pytest.raises(ParallelTrainError, match="run_on_rank_zero"):
            wrapper.iterate(batches())
        losses = wrapper.run_on_rank_zero("train", train)
    torch.save([losses, wrapper.model.state_dict()], folder / f"{wrapper.rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
