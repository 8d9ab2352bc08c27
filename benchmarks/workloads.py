"""The models, data and optimizer that every contender trains."""

import functools
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.data import TensorDataset

from examples import fashion_mnist

BATCH_SIZE = 64
AVERAGING_FREQUENCY = 3
RANDOM_IMAGES = "random images of Fashion-MNIST's shape"


class RowLSTM(nn.Module):
    def __init__(self, width: int = 128, layers: int = 2) -> None:
        super().__init__()
        self.lstm = nn.LSTM(28, width, num_layers=layers, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(images.squeeze(1))[0][:, -1])


def perceptron(*hidden: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in zip((784, *hidden), hidden, strict=False):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden[-1], 10))


def _lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
    )


WORKLOADS: dict[str, Callable[[], nn.Module]] = {
    "small": lambda: perceptron(128),
    "mlp": lambda: perceptron(1024, 1024),
    "cnn": _lenet,
    "lstm": RowLSTM,
}


def make_model(workload: str, seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    return WORKLOADS[workload]()


def make_optimizer(model: nn.Module, fused: bool = False) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=fused or None)


@functools.cache
def load_data(quick: bool) -> tuple[str, TensorDataset, TensorDataset]:
    """What the data is, its training set and its test set."""
    folder = None if quick else fashion_mnist.local_folder()
    if folder is not None:
        return "Fashion-MNIST", *fashion_mnist.read_folder(folder)
    count, generator = 1024 if quick else 60_000, torch.Generator().manual_seed(0)
    images = torch.randn(count, 1, 28, 28, generator=generator)
    labels = torch.randint(10, (count,), generator=generator)
    data = TensorDataset(images, labels)
    return RANDOM_IMAGES, data, TensorDataset(*data[:1024])


@torch.no_grad()
def accuracy(model: nn.Module, data: TensorDataset) -> float:
    """In percent."""
    images, labels = data.tensors
    model.eval()
    guesses = torch.cat([model(part).argmax(1) for part in images.split(500)])
    model.train()
    return 100 * (guesses == labels).double().mean().item()
