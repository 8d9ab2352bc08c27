"""Writes the fixtures of a new format version: `python -m tests.formats.make`.

Those of earlier versions stand for users' files, and must never be written again.
"""

import tempfile
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from paralleltrain import Listener, ParallelWrapper, TrainingMode, sync
from paralleltrain import earlystopping as es
from paralleltrain.checkpoint import checkpoint, weights

MODES = {
    "averaging": {"averaging_frequency": 2},
    "shared": {
        "training_mode": TrainingMode.SHARED_GRADIENTS,
        "gradients_accumulator": sync.TopKAccumulator(),
    },
    "encoded": {
        "training_mode": TrainingMode.SHARED_GRADIENTS,
        "gradients_accumulator": sync.EncodedGradientsAccumulator(threshold=0.01),
    },
    "outer": {"averaging_frequency": 2, "outer_optimizer": sync.OuterNesterov(overlap=True)},
}


class StopInSecondEpoch(Listener):
    def on_round_end(self, event):
        if event.batches >= 14:
            event.wrapper.stop_fit()


def new_model():
    return nn.Sequential(nn.Linear(2, 3, bias=False), nn.BatchNorm1d(3), nn.Dropout(0.2)).double()


def options(mode):
    return {
        "optimizer": lambda model: torch.optim.Adam(model.parameters(), lr=0.05),
        "scheduler": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95),
        **MODES[mode],
    }


def trainer(wrapper, saver=None):
    inputs = torch.arange(80, dtype=torch.float64).view(40, 2).sin()
    data = torch.utils.data.TensorDataset(inputs, inputs.argmax(1))
    config = es.EarlyStoppingConfiguration.Builder().model_saver(saver or es.InMemoryModelSaver())
    config.score_calculator(es.DataSetLoss([data.tensors]))
    config.epoch_termination_conditions(es.MaxEpochs(3))
    loader = torch.utils.data.DataLoader(data, 4, shuffle=True)
    return es.EarlyStoppingParallelTrainer(config.build(), wrapper, loader)


def _train(mode, folder, listeners, saver):
    torch.manual_seed(0)
    builder = ParallelWrapper.Builder(new_model()).loss(nn.functional.cross_entropy).workers(2)
    for name, value in options(mode).items():
        getattr(builder, name)(value)
    with builder.checkpoints(folder).listeners(listeners).progress(False).build() as wrapper:
        trainer(wrapper, saver).fit()
    (Path(folder) / ".lock").unlink(missing_ok=True)
    return wrapper.model


if __name__ == "__main__":
    here = Path(__file__).parent
    models = here / f"model-v{weights.VERSION}"
    for mode in MODES:
        folder = here / f"checkpoint-v{checkpoint.VERSION}" / mode
        if not folder.exists():
            _train(mode, folder, [StopInSecondEpoch()], None)
        with tempfile.TemporaryDirectory() as scratch:
            model = _train(
                mode, scratch, [], None if models.exists() else es.LocalFileModelSaver(models)
            )
        if not (unbroken := folder / "unbroken.safetensors").exists():
            safetensors.torch.save_file(model.state_dict(), unbroken)
