"""Warnings about what is allowed, but is far more often a mistake."""

import difflib
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from torch.utils import data as torch_data

logger = logging.getLogger("paralleltrain")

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


def on_listeners(listeners: Iterable[Any], hooks: Sequence[str]) -> None:
    for listener in listeners:
        for name in dir(listener):
            if name.startswith("on_") and name not in hooks:
                (closest,) = difflib.get_close_matches(name, hooks, 1, 0)
                owner = type(listener).__name__
                logger.warning("%s.%s is never called. Did you mean %s?", owner, name, closest)


def on_plateau(schedulers: Iterable[Any], monitor: str | None) -> None:
    is_rising = (monitor or "").endswith(("accuracy", "auc", "auprc"))
    if is_rising and any(getattr(each, "mode", None) == "min" for each in schedulers):
        logger.warning(
            "ReduceLROnPlateau has mode='min', so it takes a rising %s for a plateau. "
            "Create it with mode='max'.",
            monitor,
        )


def on_steps_left(taken: int, most: float) -> None:
    logger.warning(
        "The fit has ended with its one epoch, after %d of its max_steps=%d. With epochs=None, "
        "it would take them all.",
        taken,
        most,
    )


def on_failure_in_channels_last(message: str) -> None:
    if "view size is not compatible" in message:
        logger.warning(
            "channels_last has converted your model, which takes a .view that this layout does "
            "not allow. Use .reshape there, or leave the setting out and go back with "
            "model.to(memory_format=torch.contiguous_format) and a new optimizer."
        )
