"""Optimizers with `train()` and `eval()`, such as the schedule-free ones.

They train at one point, and `eval()` moves the weights to another, which is the one to be scored
and saved. The way back rounds, so the bits of the first are kept meanwhile.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from paralleltrain.optim.groups import parameters_in


def with_views(optimizers: Sequence[Optimizer]) -> list[Any]:
    return [o for o in optimizers if all(callable(getattr(o, n, None)) for n in ("train", "eval"))]


def begin_training(optimizers: Sequence[Optimizer]) -> None:
    for each in with_views(optimizers):
        each.train()


@contextlib.contextmanager
def training(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Around a fit. Each ends in evaluation mode, unless it was in training mode before."""
    with evaluating(optimizers) as were_training:
        others = [each for each in with_views(optimizers) if each not in were_training]
    begin_training(optimizers)
    try:
        yield
    finally:
        for each in others:
            each.eval()


@contextlib.contextmanager
def evaluating(optimizers: Sequence[Optimizer]) -> Iterator[dict[Any, list[torch.Tensor]]]:
    """Yields the weights that each one in training mode trains at. They come back afterwards."""
    kept: dict[Any, list[torch.Tensor]] = {}
    shown: dict[Any, list[torch.Tensor]] = {}
    for each in with_views(optimizers):
        if (mode := _is_training(each)) is not False:
            before = _copies(each)
            each.eval()
            shown[each] = _copies(each)
            if mode or not all(map(torch.equal, before, shown[each])):
                kept[each] = before
    try:
        yield kept
    finally:
        for each, before in kept.items():
            # What a listener has written to a weight stays.
            pairs = zip(before, shown[each], _weights(each), strict=False)
            go_on_from(each, [old if torch.equal(a, b) else None for old, a, b in pairs])


def go_on_from(optimizer: Any, weights: Sequence[torch.Tensor | None]) -> None:
    """Enter training mode, at the very weights that `evaluating` has yielded."""
    optimizer.train()
    for parameter, weight in zip(_weights(optimizer), weights, strict=False):
        if weight is not None:
            parameter.detach().copy_(weight)


def _is_training(optimizer: Any) -> bool | None:
    """None if it does not say."""
    return getattr(optimizer, "train_mode", optimizer.param_groups[0].get("train_mode"))


def _weights(optimizer: Optimizer) -> list[torch.Tensor]:
    """Those that it has stepped."""
    return [each for each in parameters_in(optimizer) if optimizer.state.get(each)]


def _copies(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each.detach().clone() for each in _weights(optimizer)]
