"""Writes the minibatch fixtures of a new format version: `python -m tests.formats.minibatches`."""

from pathlib import Path

import numpy as np
import torch

from paralleltrain.data import minibatch, save_minibatches

BATCH = (
    {"half": torch.tensor([[1.5, -2.0]], dtype=torch.bfloat16), "array": np.arange(3, dtype="<i2")},
    [torch.tensor([7]), "naïve", None, 0.25],
)

if __name__ == "__main__":
    for name in minibatch.FORMATS:
        folder = Path(__file__).parent / f"minibatches-v{minibatch.VERSION}" / name
        save_minibatches([BATCH], folder, format=name)
