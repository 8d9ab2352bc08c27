"""Ways to kill workers at chosen moments. CHAOS_FAULTS sets how many faults a chaos run has."""

import contextlib
import functools
import os
import random
import signal
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, TensorDataset

from paralleltrain.protocol import control_block
from paralleltrain.sync import kernels
from paralleltrain.worker import connection, flat_state, loop, replica, rounds
from paralleltrain.worker.strategies import averaging
from tests.support.helpers import adam, listener
from tests.support.oracle import cross_entropy_step

FAULTS = int(os.environ.get("CHAOS_FAULTS", "8"))


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


class Armed:
    """A loss. Each worker that unpickles it calls `arm(*orders)`, which returns a plain one."""

    def __init__(self, arm=None, *orders):
        self.arm, self.orders = arm, orders

    def __call__(self, output, target):
        return torch.nn.functional.cross_entropy(output, target)

    def __reduce__(self):
        return self.arm or Armed, self.orders


def is_first_time(marker):
    with contextlib.suppress(FileExistsError):
        marker.touch(exist_ok=False)
        return True
    return False


PHASES = {
    "collecting": (flat_state.FlatState, "collect"),
    "asking for a layout": (connection.DriverConnection, "request_layout"),
    "reducing": (kernels, "mean_in_place"),
    "exchanging": (rounds.Rounds, "_exchange"),
    "staging": (averaging.Averaging, "snapshot"),
    "committing": (control_block.WorkerStatus, "commit"),
    "publishing": (flat_state.FlatState, "publish"),
    "settling": (replica.Replica, "end_segment"),
    "leaving": (loop.Worker, "_drop_training"),
    "joining": (loop.Worker, "_meet"),
}


def arm(phase, is_after):
    owner, name = PHASES[phase]
    usual = getattr(owner, name)
    setattr(owner, name, lambda *given, **named: die(is_after and usual(*given, **named)))


class Witness(nn.Module):
    """A model whose committed state tells what was trained, and whether replicas agreed."""

    def __init__(self, samples):
        super().__init__()
        self.layers = nn.Linear(5, 3).double()
        self.register_buffer("attempts", torch.zeros(samples, 16))
        for name in ("total", "square", "disagreement"):
            self.register_buffer(name, torch.zeros((), dtype=torch.float64))

    def forward(self, inputs):
        return self.layers(inputs)


def witnessed_step(orders, model, batch, optimizer):
    with contextlib.suppress(FileNotFoundError):
        phase, is_after = Path(orders, str(os.getpid())).read_text().split(",")
        arm(phase, is_after == "True")
    model.attempts[batch[2], os.urandom(1)[0] % 16] += 1
    # The mean of the squares is the square of the mean only if all replicas began the round alike.
    model.disagreement += (model.square - model.total**2).abs()
    model.square.copy_(model.total.copy_(model.layers.weight.detach().sum()) ** 2)
    return cross_entropy_step(model, batch, optimizer)


def chaos(build, tmp_path, mode, other_fault=None, timeout=1.5):
    inputs = torch.randn(960, 5, dtype=torch.float64)
    labels = (inputs[:, :3] + torch.randn(960, 3)).argmax(1)
    data = DataLoader(TensorDataset(inputs, labels, torch.arange(960)), 8, shuffle=True)
    bystanders = {each.pid for each in psutil.Process().children()}
    dice, epochs = random.Random(mode), FAULTS
    marks = sorted(dice.sample(range(epochs * len(data) - 60), FAULTS))

    def strike(event):
        if not marks or event.batches < marks[0]:
            return
        marks.pop(0)
        if other_fault is not None and dice.random() < 0.3:
            return other_fault(dice)
        pids = [each.pid for each in psutil.Process().children() if each.pid not in bystanders]
        kind = dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP, "all", *PHASES])
        if kind in PHASES:
            (tmp_path / "order").write_text(f"{kind},{dice.random() < 0.5}")
            (tmp_path / "order").rename(tmp_path / str(dice.choice(pids)))
        for pid in [] if kind in PHASES else pids if kind == "all" else [dice.choice(pids)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if kind == "all" else kind)

    def audit(event):
        assert (event.model.attempts != 0).sum(1).unique().tolist() == [1]
        event.model.attempts.zero_()
        assert mode != "averaging" or event.model.disagreement == 0

    def run(*listeners):
        torch.manual_seed(0)
        model = Witness(960)
        wrapper = build(
            model,
            optimizer=adam,
            scheduler=lambda optimizer: CosineAnnealingLR(optimizer, epochs * len(data)),
            train_step=functools.partial(witnessed_step, tmp_path),
            listeners=(listener(on_epoch_end=audit), *listeners),
            timeout=timeout,
            max_worker_failures=10 * FAULTS,
        )
        with wrapper:
            result = wrapper.fit(data, epochs)
        assert [each["samples"] for each in result.history] == [960] * epochs
        assert wrapper.scheduler.last_epoch == result.batches == epochs * len(data)
        return result.worker_failures, nn.functional.cross_entropy(model(inputs), labels).item()

    _, undisturbed = run()
    failures, loss = run(listener(False, on_round_end=strike))
    print(f"{failures} workers failed; loss {loss:.5f}, and {undisturbed:.5f} undisturbed")
    assert failures >= FAULTS / 4
    assert loss == pytest.approx(undisturbed, rel=0.02)
