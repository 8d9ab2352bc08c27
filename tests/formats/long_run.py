"""Frozen weights, histories and an added group: `python -m tests.formats.long_run`.

It is written with smaller limits than a release's, so that it has every kind of file and is small.
"""

import tempfile
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from paralleltrain import Listener, ParallelWrapper
from paralleltrain import earlystopping as es
from paralleltrain.checkpoint import checkpoint, histories, reuse

SINCE, STOP, EPOCHS = 3, 7, 9
INPUTS = torch.arange(64, dtype=torch.float64).view(8, 8).sin()
BATCHES = [(INPUTS, INPUTS[:, :3].argmax(1))]


class Thaw(Listener):
    def on_epoch_end(self, event):
        if event.epoch == 1:
            event.model[1].requires_grad_(True)
            event.wrapper.optimizer.add_param_group({"params": event.model[1].parameters()})


def new_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4), nn.Linear(4, 3)).double()
    model[:2].requires_grad_(False)
    return model


def search(model, folder, epochs):
    builder = ParallelWrapper.Builder(model).loss(nn.functional.cross_entropy).progress(False)
    builder.optimizer(torch.optim.Adam(model[2].parameters(), lr=0.05)).listeners(Thaw())
    config = es.EarlyStoppingConfiguration.Builder().score_calculator(es.DataSetLoss(BATCHES))
    config.epoch_termination_conditions(es.MaxEpochs(epochs))
    with builder.devices(["cpu"]).checkpoints(folder).build() as wrapper:
        return es.EarlyStoppingParallelTrainer(config.build(), wrapper, BATCHES).fit(resume=True)


def folder_of(version):
    return Path(__file__).parent / f"checkpoint-v{version}" / "long-run"


if __name__ == "__main__" and not (folder := folder_of(checkpoint.VERSION)).exists():
    reuse.LEAST_FILE_BYTES, histories.SHORTEST_CHUNK = 256, 2
    torch.manual_seed(0)
    search(new_model(), folder, STOP)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        search(unbroken := new_model(), scratch, EPOCHS)
    (folder / ".lock").unlink(missing_ok=True)
    safetensors.torch.save_file(unbroken.state_dict(), folder / "unbroken.safetensors")
