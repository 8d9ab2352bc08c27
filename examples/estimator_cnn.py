"""Train a CNN on Fashion-MNIST with an Estimator, on two workers.

Interrupt or kill it, and run it again: it goes on from its newest checkpoint.
"""

import argparse
import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from examples import demo, fashion_mnist
from paralleltrain import estimator as est


def model_fn(features: torch.Tensor, mode: str, params: dict[str, Any]) -> est.EstimatorSpec:
    model = demo.make_model(side=features.shape[-1])
    return est.EstimatorSpec(
        mode,
        model=model,
        loss=nn.functional.cross_entropy,
        optimizer=torch.optim.Adam(model.parameters(), lr=params["learning_rate"]),
        predictions=lambda logits: {"class": logits.argmax(1), "probabilities": logits.softmax(1)},
        eval_metric_ops={"accuracy": "accuracy"},
        tensors={"hits": lambda logits, labels: logits.argmax(1) == labels},
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.estimator_cnn", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds the four IDX files")
    parser.add_argument("--out", type=Path, default=Path("runs/estimator_cnn"), metavar="FOLDER")
    parser.add_argument("--steps", type=demo.positive, default=2000, help="batches of 64, in all")
    options = parser.parse_args(argv)
    try:
        name, train, test = demo.load_data(options.data, download=True)
    except fashion_mnist.UnavailableError as error:
        parser.error(f"--data: {error}")
    print(f"{name}: {len(train):,} images to train on, {len(test):,} to test", flush=True)

    config = est.RunConfig(
        model_dir=options.out,
        tf_random_seed=0,
        save_checkpoints_steps=200,
        log_step_count_steps=200,
        session_config=est.SessionConfig(workers=2),
    )
    hook = est.LoggingTensorHook({"training accuracy": "hits"}, every_n_iter=50)
    with est.Estimator(model_fn, config=config, params={"learning_rate": 2e-3}) as classifier:
        classifier.train(
            lambda: DataLoader(train, 64, shuffle=True),
            hooks=[hook],
            max_steps=options.steps,
            epochs=None,
        )
        scores = classifier.evaluate(lambda: DataLoader(test, 500))
        print(f"Test accuracy after {scores['global_step']:,} steps: {scores['accuracy']:.4%}")
        images, labels = test[:5]
        for found, label in zip(classifier.predict(lambda: [images]), labels, strict=True):
            print(f"Class {label}: predicted {found['class']}, {found['probabilities'].max():.0%}")


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main()
