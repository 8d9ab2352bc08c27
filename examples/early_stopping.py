"""Train on Fashion-MNIST until the validation accuracy stops improving.

Interrupt or kill it, and run it again: it goes on from its newest checkpoint.
With --score-only, it loads the best model from the disk and scores that.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from examples import demo, fashion_mnist
from paralleltrain import ParallelWrapper
from paralleltrain import earlystopping as es
from paralleltrain.listeners import CSVListener


def make_model(pixels: int) -> nn.Module:
    hidden = [nn.Linear(pixels, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 128), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, fashion_mnist.CLASSES))


def search(model: nn.Module, train: TensorDataset, valid: TensorDataset, out: Path) -> None:
    config = (
        es.EarlyStoppingConfiguration.Builder()
        .score_calculator(es.ClassificationScore(DataLoader(valid, 500), "accuracy"))
        .epoch_termination_conditions(es.MaxEpochs(100), es.ScoreImprovement(patience=3))
        .iteration_termination_conditions(es.MaxTime(seconds=600), es.InvalidScore())
        .model_saver(es.LocalFileModelSaver(out))
        .build()
    )
    wrapper = (
        ParallelWrapper.Builder(model)
        .optimizer(torch.optim.Adam(model.parameters(), lr=2e-3))
        .loss(nn.functional.cross_entropy)
        .checkpoints(out / "checkpoints", every_seconds=10, keep=2)
        .listeners(CSVListener(out / "epochs.csv"))
        .build()
    )
    with wrapper:
        loader = DataLoader(train, 64, shuffle=True)
        result = es.EarlyStoppingParallelTrainer(config, wrapper, loader).fit(resume=True)
    print(f"Stopped after {result.total_epochs} epochs by {result.termination_details}")
    print(f"Best accuracy: {result.best_model_score:.4%}, in epoch {result.best_model_epoch + 1}")


def score_saved(model: nn.Module, valid: TensorDataset, out: Path) -> None:
    images, labels = valid.tensors
    with torch.no_grad():
        guesses = es.LocalFileModelSaver(out).load_best(model).eval()(images).argmax(1)
    print(f"Accuracy of the saved model: {(guesses == labels).double().mean():.4%}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.early_stopping", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds the four IDX files")
    parser.add_argument("--out", type=Path, default=Path("runs/early_stopping"), metavar="FOLDER")
    parser.add_argument("--score-only", action="store_true", help="score the saved best model")
    options = parser.parse_args(argv)
    try:
        name, data, _ = demo.load_data(options.data, download=True)
    except fashion_mnist.UnavailableError as error:
        parser.error(f"--data: {error}")
    held_out = len(data) // 6
    train, valid = TensorDataset(*data[held_out:]), TensorDataset(*data[:held_out])
    print(f"{name}: {len(train):,} images to train on, {len(valid):,} to validate", flush=True)

    torch.manual_seed(0)
    model = make_model(data.tensors[0][0].numel())
    if options.score_only:
        score_saved(model, valid, options.out)
    else:
        search(model, train, valid, options.out)


if __name__ == "__main__":
    main()
