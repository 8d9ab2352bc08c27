"""Teach an ImageNet ResNet-50 Fashion-MNIST: run its frozen body once, and train a new head."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import ResNetForImageClassification

from examples import demo, fashion_mnist
from paralleltrain import ParallelWrapper, TransferLearningHelper
from paralleltrain.data import ExistingMiniBatchDataSetIterator, save_minibatches

MODEL = "microsoft/resnet-50"
BATCH_SIZE = 32
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def load_model() -> nn.Module:
    model = ResNetForImageClassification.from_pretrained(MODEL)
    model.classifier[1] = nn.Linear(model.classifier[1].in_features, fashion_mnist.CLASSES)
    model.config.num_labels = fashion_mnist.CLASSES
    return model


def batches(data: TensorDataset, count: int, side: int) -> Iterator[tuple[torch.Tensor, ...]]:
    """The first `count` images, larger and in colour, as ResNet-50 knows them."""
    for images, labels in DataLoader(TensorDataset(*data[:count]), BATCH_SIZE):
        grey = (images * fashion_mnist.DEVIATION + fashion_mnist.MEAN) / 255
        grey = nn.functional.interpolate(grey, side, mode="bilinear")
        yield (grey - IMAGENET_MEAN) / IMAGENET_DEVIATION, labels


def loss(output: Any, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(output.logits, labels)


def train_head(helper: TransferLearningHelper, folder: Path, epochs: int, workers: int) -> None:
    features = ExistingMiniBatchDataSetIterator(folder)
    optimizer = torch.optim.SGD(helper.unfrozen_model().parameters(), lr=0.01, momentum=0.9)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(features))

    def configure(builder: ParallelWrapper.Builder) -> None:
        builder.scheduler(decay).workers(workers).from_env()

    shuffled = DataLoader(features, batch_size=None, shuffle=True)
    helper.fit_featurized(shuffled, epochs, optimizer=optimizer, loss=loss, configure=configure)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.transfer_learning", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds the four IDX files")
    parser.add_argument("--train", type=demo.positive, default=4000, help="images; default: 4000")
    parser.add_argument("--test", type=demo.positive, default=2000, help="images; default: 2000")
    parser.add_argument("--side", type=demo.positive, default=64, help="in pixels; default: 64")
    parser.add_argument("--epochs", type=demo.positive, default=10, help="default: 10")
    parser.add_argument("--workers", type=demo.positive, default=2, help="default: 2")
    options = parser.parse_args(argv)
    try:
        name, train, test = demo.load_data(options.data, download=True)
    except fashion_mnist.UnavailableError as error:
        parser.error(f"--data: {error}")

    torch.manual_seed(0)
    model = load_model()
    helper = TransferLearningHelper(model, "resnet.pooler")
    with tempfile.TemporaryDirectory() as folder:
        print(f"Featurizing {min(options.train, len(train)):,} images of {name}", flush=True)
        save_minibatches(map(helper.featurize, batches(train, options.train, options.side)), folder)
        train_head(helper, Path(folder), options.epochs, options.workers)

    model.eval()
    with torch.no_grad():
        tests = batches(test, options.test, options.side)
        hits = torch.cat([model(images).logits.argmax(1) == labels for images, labels in tests])
    print(f"Accuracy of the full model: {hits.double().mean():.2%} on {len(hits):,} images")


if __name__ == "__main__":
    main()
