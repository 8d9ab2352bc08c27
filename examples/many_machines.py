"""Train on Fashion-MNIST, on this machine or on many. The script is the same for all of these:

python -m examples.many_machines
torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node1 -m examples.many_machines
srun --nodes 2 python -m examples.many_machines
python -m examples.many_machines --ray auto --workers 8
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from examples import demo, fashion_mnist
from paralleltrain import ParallelWrapper


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m examples.many_machines",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds the four IDX files")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--images", type=int, help="use only so many, to train and to test")
    parser.add_argument("--workers", type=int, help="on each rank; with --ray, in all")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="save and resume here")
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="'auto' joins a cluster; 'local' starts one"
    )
    options = parser.parse_args(argv)
    try:
        name, *sets = demo.load_data(options.data, download=True)
    except fashion_mnist.UnavailableError as error:
        parser.error(f"--data: {error}")
    train, test = (TensorDataset(*(t[: options.images].clone() for t in s.tensors)) for s in sets)

    torch.manual_seed(0)
    layers = nn.Linear(train[0][0].numel(), 128), nn.ReLU(), nn.Linear(128, fashion_mnist.CLASSES)
    model = nn.Sequential(nn.Flatten(), *layers)
    builder = (
        ParallelWrapper.Builder(model)
        .optimizer(torch.optim.Adam(model.parameters(), lr=2e-3))
        .loss(nn.functional.cross_entropy)
        .cluster("ray" if options.ray else "auto")
    )
    if options.ray:
        import ray

        ray.init(options.ray)
    if options.workers is not None:
        builder.workers(options.workers)
    if options.checkpoints:
        builder.checkpoints(options.checkpoints, every_seconds=10)
    with builder.build() as wrapper:
        loader = DataLoader(train, 64, shuffle=True)
        result = wrapper.fit(loader, options.epochs, resume=bool(options.checkpoints))

    # Every rank's own model is trained.
    images, labels = test.tensors
    with torch.no_grad():
        accuracy = (model(images).argmax(1) == labels).double().mean()
    print(f"{name}: trained on {result.samples:,} samples; test accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
