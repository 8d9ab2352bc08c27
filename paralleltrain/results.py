"""What a call to `fit` returns."""

import os
from dataclasses import dataclass, field
from typing import Any

from paralleltrain.diagnostics import plotting

_COUNTS = ("epoch", "samples", "batches", "seconds")


@dataclass(frozen=True, kw_only=True)
class FitResult:
    """What one call to `fit` did, over all workers.

    Attributes:
        samples, batches, steps, rounds: Those that it trained.
        loss: The mean training loss over what it trained of its last epoch.
        seconds: The whole call's duration, start-up and validation included.
        bytes_sent: All that left all workers to keep them in step.
        worker_failures: The deaths and timeouts of workers that it went on after.
        cache_hit_rate: Of the distinct ids of all lookups, the part that workers' caches held;
            None without a `vocab_cache_size`.
        history: For each epoch that it completed: `epoch`, `loss`, `samples`, `batches`,
            `seconds` of training, the train_step's metrics, and validation's as `val_<name>`.
            With `resume=True`, the run's earlier epochs come first.
        validations: For each that `validate_every_steps` added in this call: `epoch`, `steps`,
            and its figures as `val_<name>`.
        fallback: Why the job could not be split among workers, and trained in your own process
            instead; None if nothing stood in the way.
    """

    samples: int
    batches: int
    steps: int = 0
    rounds: int
    loss: float
    seconds: float
    bytes_sent: int
    worker_failures: int
    history: list[dict[str, float]]
    validations: list[dict[str, float]] = field(default_factory=list)
    cache_hit_rate: float | None = None
    fallback: str | None = None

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
