"""How far training has come."""

import math
from dataclasses import dataclass, field
from typing import Any

from paralleltrain.metrics.accumulator import MetricAccumulator


@dataclass
class Counters:
    """Rounds, and whole epochs, so far. Checkpoints hold these fields by name."""

    total: MetricAccumulator = field(default_factory=MetricAccumulator)
    rounds: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    #: Those trained before the last `restart`.
    earlier_batches: int = 0
    #: What `fit` calls the first epoch of the history.
    first_epoch: int = 0

    @property
    def all_batches(self) -> int:
        return self.earlier_batches + self.total.batches

    def restart(self) -> None:
        self.earlier_batches = self.all_batches
        self.total, self.rounds, self.history = MetricAccumulator(), 0, []
        self.first_epoch = 0

    def add_round(self, totals: MetricAccumulator) -> None:
        self.total.add(totals)
        self.rounds += bool(totals.batches)

    def add_epoch(self, figures: dict[str, float]) -> None:
        self.history.append({"epoch": len(self.history), **figures})

    def infer_steps(self, batches_per_step: int) -> None:
        """For a checkpoint that has not counted them."""
        epochs = [int(each["batches"]) for each in self.history]
        whole = sum(math.ceil(each / batches_per_step) for each in epochs)
        self.total.steps = whole + (self.total.batches - sum(epochs)) // batches_per_step

    def state_dict(self) -> dict[str, Any]:
        return {**vars(self), "total": vars(self.total)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, total=MetricAccumulator(**state["total"]))
