"""Wrote the checkpoints of 7b7faaa's default settings, which averaged on each of two cores.

It ran as a script, with that commit on the path. The files must never be written again.
"""

import shutil
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from paralleltrain import ParallelWrapper

#: The batches after which each run stopped. An epoch has 10, and a round had 2.
STOPS = {"default": 14, "default-in-mid-round": 15}
EPOCHS = 3
OPTIONS = {
    "optimizer": lambda model: torch.optim.Adam(model.parameters(), lr=0.05),
    "scheduler": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95),
    "loss": nn.functional.cross_entropy,
}


def folder_of(name):
    return Path(__file__).parent / "checkpoint-v2" / name


def new_model():
    return nn.Sequential(nn.Linear(2, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh()).double()


def data():
    inputs = torch.arange(160, dtype=torch.float64).view(80, 2).sin()
    return DataLoader(TensorDataset(inputs, inputs.argmax(1)), 8, shuffle=True)


def tensors_of(wrapper):
    """All that the model, the optimizer and the scheduler hold."""
    states = wrapper.optimizer.state_dict()["state"].items()
    return {
        **wrapper.model.state_dict(),
        **{f"{name} {number}": each for number, state in states for name, each in state.items()},
        "lr": torch.tensor(wrapper.scheduler.get_last_lr(), dtype=torch.float64),
    }


def _train(folder, settings, **arguments):
    builder = ParallelWrapper.Builder(new_model()).checkpoints(folder)
    for name, value in (OPTIONS | settings).items():
        getattr(builder, name)(value)
    with builder.build() as wrapper:
        wrapper.fit(data(), EPOCHS, **arguments)
    (Path(folder) / ".lock").unlink(missing_ok=True)
    return {name: each.clone() for name, each in tensors_of(wrapper).items()}


if __name__ == "__main__":
    for name, stop in STOPS.items():
        if not (folder := folder_of(name)).exists():
            torch.manual_seed(0)
            stopped = _train(folder, {}, max_batches=stop)
            with tempfile.TemporaryDirectory() as scratch:
                # One worker is a plain loop, and shuffles as the run would have.
                copy = shutil.copytree(folder, Path(scratch, "run"))
                continued = _train(copy, {"workers": 1}, resume=True)
            safetensors.torch.save_file(stopped, folder / "stopped.safetensors")
            safetensors.torch.save_file(continued, folder / "continued.safetensors")
