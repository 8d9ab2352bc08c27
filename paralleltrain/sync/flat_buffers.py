"""The flat state that the engine hands over for averaging."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch


class Kind(enum.IntEnum):
    """The treatment that a piece of state calls for."""

    #: Parameters, floating-point buffers and optimizer moments.
    CONTINUOUS = 0
    #: An optimizer's step count, which must stay a whole number.
    COUNTER = 1
    #: Integer and boolean tensors, where a blend of two values would mean nothing.
    DISCRETE = 2
    #: State that each worker keeps to itself.
    PRIVATE = 3
    #: Parameters that the strategy itself keeps in step, in place of averaging.
    OWNED = 4
    #: Embedding tables and their optimizer state, of which only changed rows are averaged.
    ROWS = 5
    #: What all workers compute alike, and is in no flat buffer but the snapshot's: the state of
    #: equal replicas on devices, and a moving average of the weights.
    STAGED = 6


class Span(NamedTuple):
    """Bytes `start:stop` of a flat buffer, and the workers that have values there.

    Optimizer state appears at a parameter's first gradient, so for one round only some may.
    """

    start: int
    stop: int
    holders: tuple[int, ...]


class FlatBuffer(NamedTuple):
    """One worker's tensors of one kind and dtype, end to end, as bytes.

    `values` and `rows` are arrays in host memory, or else tensors on the workers' devices.
    """

    kind: Kind
    dtype: torch.dtype
    values: Any
    #: Every worker's `values` as rows, if the collective shares memory.
    rows: Any
    #: Where the agreed values go. They count only once the round commits.
    snapshot: np.ndarray
    #: What to reduce. In a DISCRETE flat buffer, the tensors that this worker has changed.
    spans: Sequence[Span]

    @property
    def is_on_device(self) -> bool:
        return isinstance(self.values, torch.Tensor)


class Contribution(NamedTuple):
    """What one worker trained on since the last round."""

    steps: int
    weight: float


def shares_of(contributions: Sequence[Contribution], holders: Sequence[int]) -> list[float]:
    """Each worker's part of a mean. If no holder has any weight, those that stepped share it."""
    held = {rank: contributions[rank].weight for rank in holders}
    if not any(held.values()):
        held = dict.fromkeys([r for r in holders if contributions[r].steps] or holders, 1.0)
    total = sum(held.values())
    return [held.get(rank, 0.0) / total for rank in range(len(contributions))]
