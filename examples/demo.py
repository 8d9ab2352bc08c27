"""Train a two-convolution network on Fashion-MNIST, and compare the speed with a plain loop's."""

import argparse
import copy
import itertools
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from examples import fashion_mnist
from paralleltrain import ParallelWrapper

BATCH_SIZE = 64
PLAIN_LOOP_SECONDS = 10.0


def make_model(side: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]

    model = nn.Sequential(
        *block(1, 32),
        *block(32, 64),
        nn.Flatten(),
        nn.Linear(64 * (side // 4) ** 2, 128),
        nn.ReLU(),
        nn.Dropout(0.25),
        nn.Linear(128, fashion_mnist.CLASSES),
    )
    return model.to(memory_format=torch.channels_last)


def load_digits() -> tuple[TensorDataset, TensorDataset]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images / 8 - 1, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    return tuple(TensorDataset(images[rows], labels[rows]) for rows in (~held_out, held_out))


def load_data(folder: Path | None, download: bool) -> tuple[str, TensorDataset, TensorDataset]:
    if folder is not None:
        return f"Fashion-MNIST from {folder}", *fashion_mnist.read_folder(folder.expanduser())
    try:
        folder = fashion_mnist.local_folder()
        if folder is None:
            if not download:
                raise fashion_mnist.UnavailableError("it is not on this machine")
            print(f"Downloading Fashion-MNIST (30 MB) to {fashion_mnist.cache_folder()}")
            folder = fashion_mnist.download(fashion_mnist.cache_folder())
        return f"Fashion-MNIST from {folder}", *fashion_mnist.read_folder(folder)
    except fashion_mnist.UnavailableError as error:
        print(f"Cannot get Fashion-MNIST: {error}.")
        print("To use it, install Debian's dataset-fashion-mnist, or pass --data FOLDER.")
        return "scikit-learn's digits", *load_digits()


def plain_loop_speed(model: nn.Module, loader: DataLoader, most_batches: int) -> float:
    """Samples/s of the loop that one would write, on the first GPU or on all of torch's threads."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    optimizer = torch.optim.Adam(model.to(device).parameters())
    batches = (batch for _ in itertools.count() for batch in loader)

    def step() -> int:
        images, labels = next(batches)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        loss.item()
        return len(labels)

    for _ in range(5):
        step()
    samples, began = 0, time.perf_counter()
    for _ in range(most_batches):
        samples += step()
        if time.perf_counter() - began > PLAIN_LOOP_SECONDS:
            break
    return samples / (time.perf_counter() - began)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds the four IDX files")
    parser.add_argument("--no-download", action="store_true", help="never use the network")
    parser.add_argument("--workers", type=positive, default=2, help="default: 2")
    parser.add_argument("--epochs", type=positive, default=5, help="default: 5")
    options = parser.parse_args(argv)
    try:
        name, train, test = load_data(options.data, not options.no_download)
    except fashion_mnist.UnavailableError as error:
        parser.error(f"--data: {error}")
    print(f"Training on {name}: {len(train):,} images, {options.workers} worker(s)", flush=True)

    torch.manual_seed(0)
    model = make_model(side=train.tensors[0].shape[-1])
    untrained = copy.deepcopy(model)
    loader = DataLoader(train, BATCH_SIZE, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters())
    steps = options.epochs * len(loader)
    wrapper = (
        ParallelWrapper.Builder(model)
        .optimizer(optimizer)
        .loss(nn.functional.cross_entropy)
        .scheduler(torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps))
        .workers(options.workers)
        .build()
    )
    with wrapper:
        result = wrapper.fit(loader, epochs=options.epochs)
        scores = wrapper.evaluate(DataLoader(test, 250), metrics=["accuracy"])

    speed = result.samples / sum(epoch["seconds"] for epoch in result.history)
    plain = plain_loop_speed(untrained, loader, steps)
    print(f"Test accuracy: {scores['accuracy']:.2%} on {scores['samples']:,} images")
    print(f"The fit took {result.seconds:.0f} s, the workers' start-up included")
    print(f"paralleltrain: {speed:8,.0f} samples/s while training ({speed / plain:.2f}x)")
    print(f"plain loop:    {plain:8,.0f} samples/s, with {torch.get_num_threads()} thread(s)")


if __name__ == "__main__":
    main()
