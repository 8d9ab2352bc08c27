"""Threshold sharing in which what is not yet sent stays applied to the sender's replica."""

from dataclasses import dataclass

from paralleltrain import checks
from paralleltrain.sync.codecs import eight_bit, ternary
from paralleltrain.sync.rule import Round, SyncRule


@dataclass(frozen=True)
class TopKAccumulator(SyncRule):
    """Workers send the signs of their largest unsent changes, and keep all of the rest.

    Args:
        density: The share of the weights that each worker sends in a round.
        flush_every: Also flush after so many rounds, and not only when an epoch or a fit ends.
    """

    density: float = 0.0015
    flush_every: int | None = None

    def __post_init__(self) -> None:
        checks.number("density", self.density, above=0, at_most=1)
        checks.count_or_none("flush_every", self.flush_every)

    def exchange(self, round: Round) -> None:
        local, agreed, group = round.local, round.agreed, round.group
        if group.workers == 1:
            agreed.copy_(local)
            return
        own, round.threshold = ternary.largest(local, agreed, self.density)
        round.density = len(own.indices) / len(local)
        messages = group.all_gather(ternary.encode(own, len(local)))
        for rank, message in enumerate(messages):
            if rank == group.rank:
                own.add_to(agreed)
            else:
                ternary.decode(message, len(local), local.device).add_to(agreed, local)
        if self.flush_every is not None:
            round.state["unflushed"] = round.state.get("unflushed", 0) + 1
            if round.state["unflushed"] >= self.flush_every:
                self.flush(round)

    def flush(self, round: Round) -> None:
        round.state.pop("unflushed", None)
        if round.group.workers > 1:
            share_residuals(round)


def share_residuals(round: Round) -> None:
    """Add their mean to the agreed weights, and leave only its rounding errors in the replicas."""
    # The mean, not the sum: each worker has been making the whole correction by itself.
    unsent = (round.local - round.agreed).div_(round.group.workers)
    round.agreed.add_(eight_bit.all_reduce(unsent, round.group))
    round.local.copy_(unsent.add_(round.agreed))
