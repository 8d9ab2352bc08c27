"""What an `input_fn` returns, made ready for the wrapper, and its first batch."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from paralleltrain.checks import check_batches, describe
from paralleltrain.errors import DataError
from paralleltrain.estimator.arguments import ModeKeys, UserFunction, seeded
from paralleltrain.input import positions, probing
from paralleltrain.input.batches import map_leaves
from paralleltrain.input.loaders import OnlyRank
from paralleltrain.input.references import References, Snapshot
from paralleltrain.input.seeds import PrivateRandom


class _Reiterable:
    """An iterator's batches. Each pass after the first calls `input_fn` again."""

    def __init__(self, first: Iterator[Any], make: Callable[[], Any]) -> None:
        self._ready: Iterator[Any] | None = first
        self._make = make

    def __iter__(self) -> Iterator[Any]:
        ready, self._ready = self._ready, None
        return iter(self._make()) if ready is None else ready

    def peek(self, seed: int | None) -> Any:
        iterator = iter(self)
        with PrivateRandom(0):
            untouched = _draws()
        with PrivateRandom(0), OnlyRank(iterator):
            batch = _first(iterator)
            has_drawn = _draws() != untouched
        # One that shuffles must do so under the fit's seed. Any other may be a stream, which would
        # not give this batch again.
        with seeded(seed):
            again = self._make() if has_drawn else iterator
        self._ready = itertools.chain([batch], iterator) if again is iterator else iter(again)
        return batch


def batches_from(make: Callable[[], Any], seed: int | None) -> Iterable[Any]:
    """What `make` returns, untouched unless it can be read only once."""
    with seeded(seed):
        data = make()
    check_batches(data, "input_fn's result")
    if type(data) is tuple and len(data) == 2 and _is_features(data[0], data[1]):
        raise TypeError(
            "input_fn returned one (features, labels) pair, as in TensorFlow 1. Return an "
            "iterable of such batches: a DataLoader, a generator or a list."
        )
    return _Reiterable(data, make) if isinstance(data, Iterator) else data


def first_batch(data: Iterable[Any], seed: int | None) -> tuple[Any, Iterable[Any]]:
    """And the data to read from then on, which still begins with that batch."""
    if isinstance(data, _Reiterable):
        return data.peek(seed), data
    before = Snapshot(
        (references := References({"data": data})).objects.values(), references.variables.values()
    )
    first, _ = _begin(data)
    has_moved = probing.holds_stream(references) or not all(
        is_fill for _, is_fill in before.changes()
    )
    if length_of(data) is not None and not has_moved:
        return first, data
    checksum, first = positions.batch_checksum(first), map_leaves(copied, first)
    second, rest = _begin(data)
    if positions.batch_checksum(second) == checksum:
        return first, data
    # It has a position of its own, and would not give those two again.
    whole = itertools.islice(itertools.chain([first, second], rest), length_of(data))
    return first, _Reiterable(whole, lambda: data)


def copied(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _begin(data: Iterable[Any]) -> tuple[Any, Iterator[Any]]:
    """The first batch and the iterator. The data's generators and counters stay as they were."""
    order = positions.order_state(data)
    try:
        with PrivateRandom(0), OnlyRank(data):
            return _first(iterator := iter(data)), iterator
    finally:
        positions.set_order_state(data, order)


def check_input_fn(input_fn: Any) -> UserFunction:
    return UserFunction("input_fn", input_fn, ("mode", "params", "config"))


def at_most(data: Iterable[Any], count: int | None) -> Iterable[Any]:
    def head() -> Iterator[Any]:  # A generator, so that any shuffling is under the call's seed.
        yield from itertools.islice(data, count)

    with OnlyRank(data):
        length = length_of(data)
    # Workers load a DataLoader's batches themselves, but only if they get it whole.
    return data if count is None or (length is not None and length <= count) else head()


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def features_and_labels(batch: Any, mode: str) -> tuple[Any, Any]:
    is_sequence = isinstance(batch, list | tuple)
    if mode == ModeKeys.PREDICT and not is_sequence:
        return batch, None
    if mode == ModeKeys.PREDICT and len(batch) in (1, 2):
        return batch[0], None
    if not is_sequence or len(batch) != 2:
        raise DataError(
            f"input_fn must give batches of (features, labels), but one is {describe(batch)}. "
            "Put several features in a dict or a tuple."
        )
    return batch[0], batch[1]


def no_input() -> DataError:
    return DataError("input_fn gave no batches. Check that its data set holds samples.")


def _first(iterator: Iterator[Any]) -> Any:
    for batch in iterator:
        return batch
    raise no_input()


def _is_features(first: Any, second: Any) -> bool:
    """Whether they cannot be two batches of the same kind."""
    arrays = torch.Tensor | np.ndarray
    if isinstance(first, arrays) and isinstance(second, arrays):
        return first.shape[1:] != second.shape[1:]
    return isinstance(first, dict) and isinstance(second, arrays)


def _draws() -> tuple[float, ...]:
    return torch.rand((), dtype=torch.float64).item(), np.random.random(), random.random()
