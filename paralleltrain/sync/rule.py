"""What the engine gives a sync rule, and what it asks of it."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from paralleltrain.transport.collective import Collective


class Kind(enum.IntEnum):
    """The treatment that a piece of state calls for."""

    #: Parameters, floating-point buffers and optimizer moments.
    CONTINUOUS = 0
    #: An optimizer's step count, which must stay a whole number.
    COUNTER = 1
    #: Integer and boolean tensors, where a blend of two values would mean nothing.
    DISCRETE = 2
    #: State that each worker keeps to itself. Rules never see it.
    PRIVATE = 3


class Span(NamedTuple):
    """Bytes `start:stop` of an arena, and the workers that have values there.

    Optimizer state appears at a parameter's first gradient, so for one round only some may.
    """

    start: int
    stop: int
    holders: tuple[int, ...]


class Arena(NamedTuple):
    """One worker's tensors of one kind and dtype, end to end, as bytes."""

    kind: Kind
    dtype: torch.dtype
    values: np.ndarray
    #: Every worker's `values` as rows, if the collective shares memory.
    rows: np.ndarray | None
    #: Where the agreed values go. They count only once the round commits.
    staged: np.ndarray
    #: What to reduce. In a DISCRETE arena, the tensors that this worker has changed.
    spans: Sequence[Span]


class Contribution(NamedTuple):
    """What one worker trained on since the last round."""

    steps: int
    weight: float


class SyncRule(Protocol):
    def prepare(self, workers: int) -> None:
        """Do slow set-up, such as compiling, before the first round is timed."""

    def exchange(
        self,
        arenas: Sequence[Arena],
        contributions: Sequence[Contribution],
        collective: Collective,
    ) -> None:
        """Bring all workers' `values` into agreement, and leave the agreed values in `staged`.

        The last call must be `collective.all_reduce`, whose return commits the round.
        """
