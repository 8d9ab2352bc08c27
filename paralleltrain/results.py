"""What fits have done: one call's result, and a wrapper's running record."""

import os
from dataclasses import dataclass, field
from typing import Any

from paralleltrain.diagnostics import plotting
from paralleltrain.metrics.accumulator import MetricAccumulator

_COUNTS = ("epoch", "samples", "batches", "seconds")


@dataclass(frozen=True, kw_only=True)
class FitResult:
    """What one call to `fit` did, over all workers.

    Attributes:
        samples, batches, rounds: Those that it trained.
        loss: The mean training loss over what it trained of its last epoch.
        seconds: The whole call's duration, start-up and validation included.
        bytes_sent: All that left all workers to keep them in step.
        worker_failures: The deaths and timeouts of workers that it went on after.
        cache_hit_rate: Of the distinct ids of all lookups, the part that workers' caches held;
            None without a `vocab_cache_size`.
        history: For each epoch that it completed: `epoch`, `loss`, `samples`, `batches`,
            `seconds` of training, the train_step's metrics, and validation's as `val_<name>`.
            With `resume=True`, the run's earlier epochs come first.
    """

    samples: int
    batches: int
    rounds: int
    loss: float
    seconds: float
    bytes_sent: int
    worker_failures: int
    history: list[dict[str, float]]
    cache_hit_rate: float | None = None

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib Figure of each figure in `history` by epoch, also saved to `path`."""
        panels: dict[str, plotting.Curves] = {}
        for epoch in self.history:
            for name, value in epoch.items():
                if name not in _COUNTS:
                    curves = panels.setdefault(name.removeprefix("val_"), {})
                    label = "validation" if name.startswith("val_") else "training"
                    curves.setdefault(label, {})[int(epoch["epoch"])] = value
        return plotting.draw(panels, path)


@dataclass
class Record:
    """Rounds, and whole epochs, so far."""

    total: MetricAccumulator = field(default_factory=MetricAccumulator)
    rounds: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    #: Those trained before the last `restart`.
    earlier_batches: int = 0

    def restart(self) -> None:
        self.earlier_batches += self.total.batches
        self.total, self.rounds, self.history = MetricAccumulator(), 0, []

    def add_round(self, totals: MetricAccumulator) -> None:
        self.total.add(totals)
        self.rounds += bool(totals.batches)

    def add_epoch(self, figures: dict[str, float]) -> None:
        self.history.append({"epoch": len(self.history), **figures})

    def state_dict(self) -> dict[str, Any]:
        return {**vars(self), "total": vars(self.total)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total = MetricAccumulator(**state["total"])
        self.rounds, self.history = state["rounds"], state["history"]
        self.earlier_batches = state["earlier_batches"]
