"""The functions that command_line.toml names: a CNN on Fashion-MNIST.

From the repository's root:

    paralleltrain train --config examples/command_line.toml
"""

import functools

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from examples import demo, fashion_mnist


@functools.cache
def _data_sets() -> tuple[TensorDataset, TensorDataset]:
    folder = fashion_mnist.local_folder() or fashion_mnist.download(fashion_mnist.cache_folder())
    return fashion_mnist.read_folder(folder)


def model() -> nn.Module:
    return demo.make_model(side=28)


def training_data() -> DataLoader:
    return DataLoader(_data_sets()[0], batch_size=64, shuffle=True)


def validation_data() -> DataLoader:
    return DataLoader(_data_sets()[1], batch_size=250)


def scheduler(optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
