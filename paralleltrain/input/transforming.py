"""The Builder's `transform_batch`, and joining a batch's parts so that it sees them all."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from paralleltrain.checks import describe
from paralleltrain.errors import DataError
from paralleltrain.input.batches import count_samples, parts_of, rebuild


def transformed(transform: Callable[[Any], Any], batch: Any, samples: int) -> Any:
    if batch is None:  # A collate_fn has dropped it.
        return None
    result = transform(batch)
    if result is None:
        raise DataError("transform_batch has returned None. It must return the batch to train on.")
    if (count := count_samples(result, samples)) != samples:
        raise DataError(
            f"transform_batch has made {describe(result)}, with {count} samples, of a batch of "
            f"{samples}. It must keep their number. Add or drop samples in a collate_fn."
        )
    return result


def joined(part: Any, has_rows: bool, gather: Callable[[Any], list[Any]]) -> Any:
    """The batch of which each worker has collated some rows in torch's default way.

    Args:
        gather: Takes this worker's value, and gives every worker's by rank.
    """
    own: list[Any] = []
    _map_columns(own.append, part)
    received = gather([c if torch.is_tensor(c) else list(c) for c in own] if has_rows else None)
    columns = zip(*(each for each in received if each is not None), strict=True)

    def join(like: Any) -> Any:
        pieces = next(columns)
        return torch.cat(pieces) if torch.is_tensor(like) else type(like)(itertools.chain(*pieces))

    return _map_columns(join, part)


def _map_columns(function: Callable[[Any], Any], value: Any) -> Any:
    """A column is a tensor, or a sequence with a string for each sample."""
    is_text = isinstance(value, list | tuple) and value and isinstance(value[0], str | bytes)
    if is_text or (parts := parts_of(value)) is None:
        return function(value)
    return rebuild(value, {key: _map_columns(function, each) for key, each in parts.items()})
