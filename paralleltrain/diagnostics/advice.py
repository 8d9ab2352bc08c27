"""Warnings about what is allowed, but is far more often a mistake."""

import difflib
import logging
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import (
    CosineAnnealingLR,
    ExponentialLR,
    MultiStepLR,
    StepLR,
)
from torch.utils import data as torch_data

logger = logging.getLogger("paralleltrain")

_VANISHED = 1e-4
_CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel")
_warned_of_tokens: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_SHUFFLING = (
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
)


def on_loader(loader: Any, call: str) -> None:
    if not isinstance(loader, torch_data.DataLoader):
        return
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if call == "predict" and isinstance(sampler, _SHUFFLING):
        logger.warning("The loader shuffles, and so will the predictions. Use shuffle=False.")
    if loader.drop_last:
        logger.warning("With drop_last=True, %s never sees a last, smaller batch.", call)


def on_token_scores(model: nn.Module) -> None:
    """For a metric that compares each position's output with the same position's label."""
    kinds = (type(module).__name__ for module in model.modules())
    if model not in _warned_of_tokens and any(k.endswith(_CAUSAL_ENDINGS) for k in kinds):
        _warned_of_tokens.add(model)
        logger.warning(
            "A causal language model's output at each position is for the next label, and metrics "
            "do not shift them. Score it by its loss, or pass a function f(output, labels) that "
            "compares output.logits[:, :-1] with labels[:, 1:]."
        )


def on_listeners(listeners: Iterable[Any], hooks: Sequence[str]) -> None:
    for listener in listeners:
        for name in dir(listener):
            if name.startswith("on_") and name not in hooks:
                (closest,) = difflib.get_close_matches(name, hooks, 1, 0)
                owner = type(listener).__name__
                logger.warning("%s.%s is never called. Did you mean %s?", owner, name, closest)


def on_step_schedulers(schedulers: Iterable[Any]) -> None:
    """After an epoch. These kinds are most often written in epochs."""
    for each in schedulers:
        if isinstance(each, StepLR | ExponentialLR | MultiStepLR):
            rates = zip(each.get_last_lr(), each.base_lrs, strict=True)
            has_run_out = all(now < _VANISHED * first for now, first in rates)
            last_change = max(getattr(each, "milestones", ()), default=math.inf)
            has_run_out |= each.last_epoch > 2 * last_change
        else:
            has_run_out = type(each) is CosineAnnealingLR and each.last_epoch > 2 * each.T_max
        if has_run_out:
            logger.warning(
                "The %s has run its course within the first epoch, as it steps after every batch. "
                "If it counts epochs, pass scheduler(..., interval='epoch').",
                type(each).__name__,
            )


def on_plateau(schedulers: Iterable[Any], monitor: str | None) -> None:
    is_rising = (monitor or "").endswith(("accuracy", "auc", "auprc"))
    if is_rising and any(each.mode == "min" for each in schedulers):
        logger.warning(
            "ReduceLROnPlateau has mode='min', so it takes a rising %s for a plateau. "
            "Create it with mode='max'.",
            monitor,
        )


def on_failure_in_channels_last(message: str) -> None:
    if "view size is not compatible" in message:
        logger.warning(
            "channels_last has converted your model, which takes a .view that this layout does "
            "not allow. Use .reshape there, or leave the setting out and go back with "
            "model.to(memory_format=torch.contiguous_format) and a new optimizer."
        )
