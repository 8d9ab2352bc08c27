"""A program that trains, or resumes, with its checkpoints in a bucket."""

import json
import sys

import torch
from torch import nn

from paralleltrain import ParallelWrapper, save_weights
from paralleltrain.checkpoint.remote import lease
from paralleltrain.system import writing
from tests.support.helpers import adam, loader, network

EPOCHS, EVERY_BATCHES = 3, 4


def new_model(seed, ballast=0):
    """With a frozen buffer of so many bytes."""
    torch.manual_seed(seed)
    model = network(nn.BatchNorm1d(8))
    model.register_buffer("ballast", torch.randn(ballast // 4))
    return model


def data():
    return loader(40)


def main(url, seed, machine, workers=None, ballast=0, expiry=None):
    writing._machine = lambda: f"{machine:08x}"
    if expiry:
        lease.EXPIRY_SECONDS, lease.HEARTBEAT_SECONDS = expiry, expiry / 4
    model = new_model(seed, ballast)
    builder = ParallelWrapper.Builder(model).optimizer(adam(model)).progress(False)
    builder.loss(nn.functional.cross_entropy).checkpoints(f"{url}/run", EVERY_BATCHES, keep=2)
    if workers:
        builder.workers(workers).threads_per_worker(1)
    with builder.build() as wrapper:
        print(wrapper.fit(data(), EPOCHS, resume=True).batches)
    save_weights(model, f"{url}/model.safetensors")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
