"""`Estimator.predict`: the workers' step, and cutting its results into examples."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from paralleltrain.checks import describe
from paralleltrain.estimator.arguments import ModeKeys, listed
from paralleltrain.estimator.inputs import copied, features_and_labels, length_of, no_input
from paralleltrain.input.batches import map_leaves
from paralleltrain.input.loaders import OnlyRank
from paralleltrain.input.seeds import PrivateRandom, ambient_seed, derive_seed
from paralleltrain.job.job import Job
from paralleltrain.job.steps import predict_on

#: Each call sends the workers the model, so a stream is not predicted batch by batch.
_BATCHES_PER_CALL = 64


def check_keys(given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    if not (keys := listed("predict_keys", [given] if isinstance(given, str) else given)):
        raise ValueError("predict_keys is empty. Name a prediction, or leave it out.")
    return keys


def predict_step(predictions: Any, keys: Sequence[str] | None, model: nn.Module, batch: Any) -> Any:
    features, _ = features_and_labels(batch, ModeKeys.PREDICT)
    found = predictions(predict_on(Job(model), (features,)))
    # The caller picks again, so that wrong keys are its own error, and cost no workers.
    with contextlib.suppress(ValueError):
        return picked(found, keys)
    return found


def picked(found: Any, keys: Sequence[str] | None) -> Any:
    if keys is None:
        return found
    if not isinstance(found, Mapping):
        raise ValueError(
            f"predict_keys picks from a dict, but predictions gave {describe(found)}. Leave it out."
        )
    if unknown := [key for key in keys if key not in found]:
        raise ValueError(f"predict_keys names {unknown}, but predictions gave only {list(found)}.")
    return {key: found[key] for key in keys}


def chunks(data: Iterable[Any], seed: int | None) -> Iterator[Iterable[Any]]:
    """Data of a known length whole; a stream, which may be endless, a part at a time."""
    if length_of(data) is not None:
        yield data
        return
    private = PrivateRandom(derive_seed(ambient_seed() if seed is None else seed, "predict"))
    only_rank = OnlyRank(data)
    with private, only_rank:
        batches = iter(data)
    for number in itertools.count():
        with private, only_rank:
            # Copied, as an iterable may fill the same tensor again for its next batch.
            chunk = [map_leaves(copied, b) for b in itertools.islice(batches, _BATCHES_PER_CALL)]
        if not chunk and not number:
            raise no_input()
        if not chunk:
            return
        yield chunk


def examples_in(batch: Any) -> Iterator[Any]:
    parts = dict(batch) if isinstance(batch, Mapping) else {None: batch}
    lengths = {_rows(part) for part in parts.values()}
    if len(lengths) != 1 or None in lengths:
        found = ", ".join(map(describe, parts.values())) or "an empty dict"
        raise ValueError(
            f"To be cut into examples, all predictions need a row for each, but they are {found}. "
            "Return a tensor or a dict of them, or pass yield_single_examples=False."
        )
    if not isinstance(batch, Mapping):
        return iter(batch)
    return (dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True))


def _rows(part: Any) -> int | None:
    is_array = isinstance(part, torch.Tensor | np.ndarray)
    return len(part) if (is_array and part.ndim) or isinstance(part, list) else None
