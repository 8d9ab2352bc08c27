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
    if _is_table_of_samples(loader):
        logger.warning(
            "%s takes each row of this data set for a batch, but its rows look like samples. "
            "Pass DataLoader(dataset.with_format('torch'), batch_size=32).",
            call,
        )
    if not isinstance(loader, torch_data.DataLoader):
        return
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, torch_data.DistributedSampler) and sampler.num_replicas > 1:
        logger.warning(
            "The DistributedSampler gives %s only 1/%d of the data. Remove it: the wrapper gives "
            "the batches to its workers itself.",
            call,
            sampler.num_replicas,
        )
    if call == "predict" and isinstance(sampler, _SHUFFLING):
        logger.warning("The loader shuffles, and so will the predictions. Use shuffle=False.")
    if call != "fit" and loader.drop_last:
        logger.warning("With drop_last=True, %s never sees a last, smaller batch.", call)


def _is_table_of_samples(data: Any) -> bool:
    """Whether it is a Hugging Face data set with a column of single values."""
    if type(data).__module__.partition(".")[0] != "datasets":
        return False
    columns = (getattr(data, "features", None) or {}).values()
    return any(type(each).__name__ in ("Value", "ClassLabel") for each in columns)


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


def on_failure_in_channels_last(message: str) -> None:
    if "view size is not compatible" in message:
        logger.warning(
            "channels_last has converted your model, which takes a .view that this layout does "
            "not allow. Use .reshape there, or leave the setting out and go back with "
            "model.to(memory_format=torch.contiguous_format) and a new optimizer."
        )
