"""Runs that use everything a checkpoint must hold. As a program, it trains or resumes them."""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

from benchmarks.warm import workers_kept
from paralleltrain import ParallelWrapper, TrainingMode, sync
from paralleltrain.checkpoint import files
from tests.support.helpers import adam, listener, loader, network

SHARED = {"training_mode": TrainingMode.SHARED_GRADIENTS}
MODES = {
    "averaging": {"averaging_frequency": 3},
    "private": {"averaging_frequency": 2, "average_updaters": False, "transport": "zmq"},
    "auto": {"averaging_frequency": 3, "lr_scaling": "auto", "warm_start": 5},
    "shared": SHARED,
    "top-k": {**SHARED, "gradients_accumulator": sync.TopKAccumulator(0.05)},
    "dl4j": {**SHARED, "gradients_accumulator": sync.EncodedGradientsAccumulator(threshold=5e-3)},
    "one bit": {**SHARED, "gradients_accumulator": sync.OneBitAccumulator()},
    "outer": {"averaging_frequency": 3, "outer_optimizer": sync.BlockMomentum(), "warm_start": 5},
    "orthogonal": {
        "averaging_frequency": 3,
        "outer_optimizer": sync.OuterNesterov(orthogonalize=True),
    },
    "overlapped": {
        "averaging_frequency": 2,
        "outer_optimizer": sync.OuterNesterov(bits=8, overlap=True),
    },
}
KILLED_MODES, KILLED_EPOCHS = ("averaging", "shared", "outer"), 4


def new_model(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return network(nn.BatchNorm1d(8), nn.Dropout(0.3), dtype=dtype)


def data():
    """40 batches, of which the last is short."""
    return loader(158, dtype=torch.float32, shuffle=True)


def options(mode):
    def one_cycle(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=161)

    return {"optimizer": adam, "scheduler": one_cycle, "prefetch_buffer": 8, **MODES[mode]}


def outcome(wrapper):
    state = wrapper.optimizer.state_dict()
    return [wrapper.model.state_dict(), state["state"], state["param_groups"][0]["lr"]]


def die_in_sync_number(number):
    calls, sync_file = itertools.count(1), files.sync

    def sync_or_die(path):
        if next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        sync_file(path)

    files.sync = sync_or_die


def main(folder, victim, fatal_sync):
    """Finish the modes before `victim`. In that one, tell of each round, or die while saving."""

    def tell(event):
        print(event.batches)
        time.sleep(0.004 if event.batches < 150 else 100)  # The kill must come before the end.

    for mode in KILLED_MODES:
        # A run that has a checkpoint must owe nothing to this process's seed.
        model = new_model(seed=len(list((folder / mode).glob("checkpoint-*"))))
        builder = ParallelWrapper.Builder(model).loss(nn.functional.cross_entropy).progress(False)
        for name, value in options(mode).items():
            getattr(builder, name)(value)
        if mode == victim:
            builder.listeners(listener(needs_weights=False, on_round_end=tell))
            die_in_sync_number(fatal_sync)
        builder.workers(2).threads_per_worker(1).checkpoints(folder / mode, 7, 0.03, keep=2)
        with builder.build() as wrapper:
            wrapper.fit(data(), KILLED_EPOCHS, resume=True)
        torch.save(outcome(wrapper), folder / f"{mode}.pt")


if __name__ == "__main__":
    with workers_kept():
        main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
