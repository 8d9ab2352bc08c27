"""Train a small batch-norm Inception network on Fashion-MNIST, in the manner of CNTK.

Interrupt or kill it, and run it again: it goes on from its newest checkpoint.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

from examples import demo, fashion_mnist
from paralleltrain import save_weights
from paralleltrain import session as C

STREAMS = {"input": "images", "labels": "classes"}


def convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


class Inception(nn.Module):
    """Four branches of `width` channels each (Ioffe and Szegedy, arXiv:1502.03167)."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()

        def branch(*sides: int) -> nn.Module:
            wider = (convolution(width, width, side) for side in sides)
            return nn.Sequential(convolution(inputs, width, 1), *wider)

        pooled = nn.Sequential(nn.AvgPool2d(3, 1, 1), branch())
        self.branches = nn.ModuleList([branch(), branch(3), branch(3, 3), pooled])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.cat([each(images) for each in self.branches], 1)


def make_model() -> nn.Module:
    return nn.Sequential(
        convolution(1, 16, 3, stride=2),
        Inception(16, 8),
        nn.MaxPool2d(2),
        Inception(32, 16),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(256, fashion_mnist.CLASSES),
    )


def classification_error(output: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return (output.argmax(1) != labels).float().mean()


def streams_of(images: torch.Tensor, classes: torch.Tensor) -> C.MinibatchSource:
    return C.MinibatchSource({"images": images, "classes": classes})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m examples.training_session", description=__doc__
    )
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds the four IDX files")
    parser.add_argument("--out", type=Path, default=Path("runs/training_session"), metavar="FOLDER")
    parser.add_argument("--sweeps", type=demo.positive, default=3, help="(3)")
    parser.add_argument("--profile", action="store_true", help="also write FOLDER/profiler")
    options = parser.parse_args(argv)
    try:
        name, data, test = demo.load_data(options.data, download=True)
    except fashion_mnist.UnavailableError as error:
        parser.error(f"--data: {error}")
    held_out = len(data) // 12
    sweep = len(data) - held_out
    print(f"{name}: {sweep:,} images to train on, {held_out:,} to validate", flush=True)

    torch.manual_seed(0)
    model = make_model()
    C.log_number_of_parameters(model)
    learner = C.momentum_sgd(
        model.parameters(),
        C.learning_parameter_schedule([0.4, 0.2, 0.02], minibatch_size=128),
        C.momentum_as_time_constant_schedule(1200),
        weight_decay=1e-4,
    )
    trainer = C.Trainer(
        model,
        (nn.functional.cross_entropy, classification_error),
        learner,
        [C.ProgressPrinter(), C.TensorBoardProgressWriter(50, options.out / "tensorboard")],
        configure=lambda builder: builder.workers(2).channels_last(True),
    )
    if options.profile:
        C.start_profiler(options.out / "profiler")
    C.training_session(
        trainer,
        streams_of(*data[held_out:]),
        128,
        STREAMS,
        progress_frequency=sweep // 2,
        max_samples=options.sweeps * sweep,
        checkpoint_config=C.CheckpointConfig(
            options.out / "checkpoints", (100, C.DataUnit.minibatch)
        ),
        cv_config=C.CrossValidationConfig(streams_of(*data[:held_out]), (1, C.DataUnit.sweep), 500),
        test_config=C.TestConfig(streams_of(*test.tensors), 500),
    ).train()
    if options.profile:
        print(C.stop_profiler())
    save_weights(model, options.out / "model.safetensors")


if __name__ == "__main__":
    main()
