"""Dropout that draws a byte for each element. torch's takes ten times as long, on one thread."""

import numpy as np
import torch

from paralleltrain.compat.dispatcher import is_transformed

_LEAST_ELEMENTS = 1 << 13


def dropout(input: torch.Tensor, p: float, train: bool) -> torch.Tensor | None:
    if not (train and 0 < p < 1 and torch.backends.mkldnn.enabled) or is_transformed():
        return None
    # Checkpointing may recompute with a plain tensor in a parameter's place.
    if type(input) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if input.layout is not torch.strided or not input.is_floating_point():
        return None
    if input.numel() < _LEAST_ELEMENTS:
        return None
    kept = torch.from_numpy(bernoulli(input.numel(), 1 - p).view(np.uint8))
    return input * torch.empty_like(input).copy_(kept.view(input.shape)).div_(1 - p)


def bernoulli(count: int, probability: float) -> np.ndarray:
    """Seeded by torch's generator, so that activation checkpointing can draw the same again."""
    seed = torch.empty(2, dtype=torch.int64, device="cpu").random_().tolist()
    generator = np.random.Generator(np.random.SFC64(seed))
    draws = generator.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]
    whole, fraction = divmod(256 * probability, 1)
    result = draws < int(whole)
    if fraction:  # One value of a byte lies on the boundary, and a second draw settles it.
        (ties,) = (draws == int(whole)).nonzero()
        result[ties] = generator.random(len(ties)) < fraction
    return result
