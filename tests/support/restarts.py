"""A script that is run again whenever a signal ends it: `python -m ... FOLDER ADDRESS MODE EPOCHS`.

Each run is a fork, as the imports would take seconds. It reports every round to the abstract
Unix socket that is named like the address, and waits for a byte in return.
"""

import contextlib
import functools
import json
import os
import signal
import socket
import sys
from pathlib import Path

import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, TensorDataset

from paralleltrain import ParallelWrapper
from paralleltrain.launch import processes
from paralleltrain.listeners import Listener
from tests.support import fork_server
from tests.support.faults import Witness, witnessed_step
from tests.support.helpers import adam

SAMPLES, BATCHES = 320, 40
_ENDED_BY_SIGNAL = (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM)


def loader(mode):
    """A Witness's own step also gets the numbers of the samples."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(SAMPLES, 5, dtype=torch.float64, generator=generator)
    labels = (inputs[:, :3] + torch.randn(SAMPLES, 3, generator=generator)).argmax(1)
    data = TensorDataset(inputs, labels, *[torch.arange(SAMPLES)] * (mode != "synchronous"))
    return DataLoader(data, SAMPLES // BATCHES, shuffle=True, generator=generator)


def new_model(seed=0):
    torch.manual_seed(seed)
    return Witness(SAMPLES)


def schedule(epochs, optimizer):
    return CosineAnnealingLR(optimizer, epochs * BATCHES)


class Reporter(Listener):
    needs_weights = False

    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.connect(f"\0{address}")

    def on_round_end(self, event):
        self.socket.send(json.dumps([os.getpid(), event.batches]).encode())
        assert self.socket.recv(1)


class Auditor(Listener):
    """An epoch that is trained again gets another line."""

    def __init__(self, folder):
        self.path = folder / "epochs"

    def on_epoch_end(self, event):
        model = event.model
        line = {
            "epoch": event.epoch,
            "samples": event.samples,
            "steps": event.wrapper.scheduler.last_epoch,
            "times trained": (model.attempts != 0).sum(1).unique().tolist(),
            "disagreement": model.disagreement.item(),
            "weight": model.layers.weight.tolist(),
        }
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        model.attempts.zero_()


def train(folder, address, mode, epochs):
    processes.start_worker = fork_server.ForkServer(is_prepared=True).start_worker
    builder = (
        # A run that has a checkpoint must owe nothing to this process's seed.
        ParallelWrapper.Builder(new_model(seed=any((folder / "run").glob("checkpoint-*/*.json"))))
        .optimizer(adam)
        .scheduler(functools.partial(schedule, epochs), "step")
        .loss(nn.functional.cross_entropy)
        .training_mode(mode)
        .workers(1)
        .devices(["cpu"])
        .listen(address, folder / "key", min_workers=2)
        .checkpoints(folder / "run", every_batches=14, keep=2)
        .listeners(Reporter(address), Auditor(folder))
        .max_worker_failures(10_000)
        .timeout(10)
        .progress(False)
    )
    if mode != "synchronous":
        builder.train_step(functools.partial(witnessed_step, folder))
    with builder.build() as wrapper:
        assert wrapper.fit(loader(mode), epochs, resume=True).fallback is None


def main(folder, address, mode, epochs):
    fork_server.prepare()
    fork_server.adopt_orphans(True)
    while pid := os.fork():
        statuses = {}
        with contextlib.suppress(ChildProcessError):
            while True:  # All that the run has started must end with it.
                statuses.update([os.wait()])
        if (code := os.waitstatus_to_exitcode(statuses[pid])) not in _ENDED_BY_SIGNAL:
            sys.exit(code)
    train(Path(folder), address, mode, int(epochs))


if __name__ == "__main__":
    main(*sys.argv[1:])
