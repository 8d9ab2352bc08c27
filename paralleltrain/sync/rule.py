"""What a sync rule is, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from paralleltrain.sync.group import Group, broadcast, is_same_everywhere


@dataclass(kw_only=True)
class Round:
    """One worker's view of a round's end. Change its tensors in place.

    The tensors hold the trained parameters end to end, with zeros between them, as float32 or
    float64 on the CPU. A model with several dtypes has a Round for each.

    Attributes:
        group: The workers.
        local: This worker's replica, which it goes on training.
        agreed: The weights that the driver's model gets. They must be the same on every worker.
        state: The rule's `buffers`, and any small values that it stores. It lasts across rounds,
            fits and failures; attributes of the rule itself do not.
        parameters: Where each parameter lies in the tensors, in order.
        rows: Into how many rows each parameter is cut, as the matrix of a linear map. It is 1 for
            an embedding table, which is no such map.
        steps: The most steps that a worker has taken in this round.
        density, threshold: The rule may set these, for listeners to see.
    """

    group: Group
    local: torch.Tensor
    agreed: torch.Tensor
    state: dict[str, Any]
    parameters: Sequence[slice] = ()
    rows: Sequence[int] = ()
    steps: int = 1
    density: float | None = None
    threshold: float | None = None


class SyncRule(ABC):
    """Keeps the trained parameters in step. Each worker has one, and all else is averaged."""

    #: Names of tensors like `Round.local` to keep in `Round.state`. They begin as zeros.
    buffers: tuple[str, ...] = ()

    @abstractmethod
    def exchange(self, round: Round) -> None:
        """Share what was trained. Called on every worker, also one that had no batch."""

    def flush(self, round: Round) -> None:  # noqa: B027
        """Bring what was held back into `agreed`. Called when an epoch or a fit ends."""

    def regroup(
        self, states: Sequence[dict[str, torch.Tensor]], workers: int
    ) -> list[dict[str, torch.Tensor]]:
        """From each worker's `buffers` for one parameter, make those of another number of workers.

        Called in the driver's process. By default they are residuals, whose sum is kept.
        """
        return [
            {
                name: sum((each[name] for each in states[rank::workers]), torch.zeros_like(like))
                for name, like in states[0].items()
            }
            for rank in range(workers)
        ]


class GradientRule(SyncRule):
    """Combines gradients inside each `optimizer.step()`, so that all workers take the same step."""

    @abstractmethod
    def combine(
        self,
        gradients: Sequence[torch.Tensor],
        states: Sequence[dict[str, torch.Tensor]],
        group: Group,
    ) -> None:
        """Give each gradient, in place, the same value on every worker.

        `states[i]` holds the part of each of the `buffers` that belongs to `gradients[i]`.
        """

    def exchange(self, round: Round) -> None:
        round.agreed.copy_(round.local)

    def flush(self, round: Round) -> None:
        # A step may also change weights by other means than the optimizer.
        if not is_same_everywhere(round.local, round.group):
            # Taken as differences, so that what has not drifted keeps its bits.
            broadcast(round.agreed.copy_(round.local), 0, round.group)
            drift = (round.local - round.agreed).div_(round.group.workers)
            round.group.all_reduce(drift)
            round.local.copy_(round.agreed.add_(drift))


class OverlappingRule(SyncRule):
    """A rule whose traffic travels while the workers take their next steps."""

    @abstractmethod
    def transfer(self, state: dict[str, Any], group: Group) -> None:
        """Runs on another thread, at least once between two calls of `exchange` or `flush`."""
