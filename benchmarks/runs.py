"""One training run, described alike for every contender."""

import functools
import math
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from benchmarks import tasks, workloads

_WARM_UP, _FLOOR = 0.05, 0.05
_FIRST_MARK, _BETWEEN_MARKS = 0.72, 0.03


@dataclass(frozen=True)
class Run:
    """A step is one batch for each worker, or their joined batch for one process."""

    task: str
    source: tasks.Source
    workers: int
    steps: int
    #: Steps between averagings.
    period: int = workloads.AVERAGING_FREQUENCY
    seed: int = 0
    #: Adam's highest. Without one, the run is for throughput, and takes SGD at a fixed rate.
    rate: float | None = None
    #: The step at which the rate has fallen to its floor.
    horizon: int = 0
    #: With one, the run is scored now and then, off the clock, and ends once it has reached it.
    target: float | None = None

    @property
    def samples_per_step(self) -> int:
        return self.workers * tasks.batch_size(self.task)

    @property
    def marks(self) -> range:
        """The steps after which to score. Each ends a round."""
        if self.target is None:
            return range(0)
        spacing = self.period * max(round(self.horizon * _BETWEEN_MARKS / self.period), 1)
        return range(math.ceil(self.horizon * _FIRST_MARK / spacing) * spacing, self.steps, spacing)

    def optimizer(self, model: nn.Module, tuned: bool) -> torch.optim.Optimizer:
        if self.rate is None:
            return workloads.make_optimizer(model, fused=tuned)
        return torch.optim.Adam(model.parameters(), self.rate, fused=tuned or None)

    def scheduler(self, optimizer: torch.optim.Optimizer, calls_per_step: int) -> LambdaLR | None:
        if self.rate is None:
            return None
        return LambdaLR(optimizer, functools.partial(_factor, self.horizon, calls_per_step))


@dataclass
class Outcome:
    steps: int = 0
    seconds: float = 0.0
    #: [steps, seconds, score], the last of them at the run's end. Empty for throughput.
    curve: list[list[float]] = field(default_factory=list)

    @property
    def score(self) -> float:
        return self.curve[-1][2]


def _factor(horizon: int, calls_per_step: int, calls: int) -> float:
    done = (calls // calls_per_step + 1) / horizon
    return min(done / _WARM_UP, max((1 - done) / (1 - _WARM_UP), _FLOOR))
