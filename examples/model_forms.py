"""One model with two inputs, two outputs and unusual layers, trained from data in many forms."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, default_collate

from paralleltrain import ParallelWrapper


class TwoTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.left = nn.LazyLinear(16)  # It takes its shape from the first batch.
        self.right = nn.utils.parametrizations.weight_norm(nn.Linear(3, 16))
        self.head = nn.Linear(16, 3)
        self.head.register_forward_pre_hook(lambda _, inputs: inputs[0].relu())

    def forward(self, left: torch.Tensor, right: torch.Tensor) -> tuple[torch.Tensor, ...]:
        output = self.head(self.left(left) + self.right(right))
        return output[:, :2], output[:, 2]


def both_losses(outputs: tuple, targets: tuple) -> torch.Tensor:
    (scores, guess), (sign, amount) = outputs, targets
    return nn.functional.cross_entropy(scores, sign) + nn.functional.mse_loss(guess, amount)


def make_rows(count: int) -> list[dict]:
    left, right = torch.randn(count, 5), torch.randn(count, 3)
    amounts = left[:, 0] - right[:, 0]
    return [
        {"left": a, "right": b, "labels": ((amount > 0).long(), amount)}
        for a, b, amount in zip(left, right, amounts, strict=True)
    ]


@dataclass
class Batch:
    left: torch.Tensor
    right: torch.Tensor
    labels: list


class Stream(IterableDataset):
    def __iter__(self):
        return iter(make_rows(640))


def numpy_batches():
    for batch in DataLoader(make_rows(640), 32):
        inputs = np.asarray(batch["left"]), np.asarray(batch["right"])
        yield inputs, [np.asarray(each) for each in batch["labels"]]


def main() -> None:
    torch.manual_seed(0)
    rows, model = make_rows(640), TwoTowers()
    sources = {
        "mappings": DataLoader(rows, 32, shuffle=True),
        "dataclasses": DataLoader(rows, 32, collate_fn=lambda some: Batch(**default_collate(some))),
        "NumPy tuples": numpy_batches(),
        "an IterableDataset": DataLoader(Stream(), 32),
        "a sampler": DataLoader(rows, 32, sampler=WeightedRandomSampler(torch.ones(640), 640)),
        "loader processes": DataLoader(rows, 32, num_workers=1),
    }
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    builder = ParallelWrapper.Builder(model).optimizer(optimizer).loss(both_losses).workers(2)
    with builder.progress(False).build() as wrapper:
        for name, data in sources.items():
            print(f"Loss on {name}: {wrapper.fit(data).loss:.3f}")


if __name__ == "__main__":
    main()
