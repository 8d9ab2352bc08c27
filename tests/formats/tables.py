"""Writes a version's checkpoints of models with tables: `python -m tests.formats.tables`."""

from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import paralleltrain
from paralleltrain.checkpoint import checkpoint

#: With the first version that has each. In version 1, a sync rule held back parts of a table.
SINCE = {"replicated tables": 1, "placed tables": 2}
BATCHES = [(torch.tensor([n % 5, n % 3]), torch.tensor([n % 2, 2])) for n in range(12)]


def new_model():
    return nn.Embedding(6, 3, sparse=True).double()


def options(kind):
    common = {
        "optimizer": lambda model: torch.optim.SparseAdam(model.parameters(), lr=0.05),
        "averaging_frequency": 2,
    }
    if kind == "placed tables":
        return {**common, "table_placement": paralleltrain.embeddings.HostDeviceMix()}
    rule = paralleltrain.sync.TopKAccumulator()
    return {**common, "training_mode": "shared_gradients", "gradients_accumulator": rule}


def folder_of(kind, version):
    return Path(__file__).parent / f"checkpoint-v{version}" / kind.replace(" ", "-")


def _train(kind, folder, max_batches):
    torch.manual_seed(0)
    builder = paralleltrain.ParallelWrapper.Builder(new_model()).loss(nn.functional.cross_entropy)
    for name, value in options(kind).items():
        getattr(builder, name)(value)
    if folder:
        builder.checkpoints(folder)
    with builder.workers(2).progress(False).build() as wrapper:
        wrapper.fit(BATCHES, max_batches=max_batches)
    return wrapper.model


if __name__ == "__main__":
    for kind, since in SINCE.items():
        if (
            since <= checkpoint.VERSION
            and not (folder := folder_of(kind, checkpoint.VERSION)).exists()
        ):
            _train(kind, folder, 7)
            (folder / ".lock").unlink(missing_ok=True)
            unbroken = _train(kind, None, None).state_dict()
            safetensors.torch.save_file(unbroken, folder / "unbroken.safetensors")
