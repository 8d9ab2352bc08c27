"""Train a batch-norm CNN on Fashion-MNIST with OneCycleLR, clipping and mixed precision."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from examples import demo, fashion_mnist
from paralleltrain import ParallelWrapper

BATCH_SIZE, PEAK_RATE, MAX_NORM = 64, 0.1, 2.0


def make_model(side: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = nn.Linear(32 * (side // 4) ** 2, fashion_mnist.CLASSES)
    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), head)


def make_optimizer(model: nn.Module) -> Optimizer:
    return torch.optim.SGD(model.parameters(), lr=PEAK_RATE / 4, momentum=0.9, weight_decay=5e-4)


def one_cycle(optimizer: Optimizer, steps: int) -> lr_scheduler.LRScheduler:
    return lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, total_steps=steps)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.mixed_precision", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds the four IDX files")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="bf16")
    parser.add_argument("--plateau", action="store_true", help="ReduceLROnPlateau, not OneCycleLR")
    parser.add_argument("--workers", type=demo.positive, default=2)
    parser.add_argument("--epochs", type=demo.positive, default=3)
    options = parser.parse_args(argv)
    try:
        _, data, test = demo.load_data(options.data, download=True)
    except fashion_mnist.UnavailableError as error:
        parser.error(f"--data: {error}")
    held_out = len(data) // 12
    loader = DataLoader(TensorDataset(*data[held_out:]), BATCH_SIZE, shuffle=True)
    validation = DataLoader(TensorDataset(*data[:held_out]), 500)

    torch.manual_seed(0)
    model = make_model(data.tensors[0].shape[-1])
    optimizer = make_optimizer(model)
    builder = (
        ParallelWrapper.Builder(model)
        .optimizer(optimizer)
        .loss(nn.functional.cross_entropy)
        .precision(options.precision)
        .clip_grad_norm(MAX_NORM)
        .workers(options.workers)
    )
    if options.plateau:
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0, threshold=0.01)
        builder.scheduler(plateau, monitor="val_accuracy")
    else:
        builder.scheduler(one_cycle(optimizer, options.epochs * len(loader)))
    with builder.build() as wrapper:
        wrapper.fit(loader, options.epochs, validation=validation)
        scores = wrapper.evaluate(DataLoader(test, 500), ["accuracy"])
    print(f"Test accuracy: {scores['accuracy']:.2%}")


if __name__ == "__main__":
    main()
