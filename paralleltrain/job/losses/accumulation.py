"""Weighing the batches of a step, so that their gradients add up to those of the joined batch."""

import math
from typing import Any

from paralleltrain.job.losses.reduction import LateMean, Reduction, Term, count_in
from paralleltrain.metrics.late import Late, later, now


class Accumulation:
    """What a batch's loss is a mean over is known only after its forward pass.

    So each batch is weighed against the first, and the sum is corrected at the end. Where counts go
    with the samples, as they mostly do, each factor is the batch's share and nothing is corrected.

    A count on a device is not waited for before the backward pass, if the factor can do without it.

    Args:
        total: The sum of the batches' weights: their samples, or their `batch_weight`.
        is_weighed: A `batch_weight` has the last word.
    """

    def __init__(self, total: float, is_weighed: bool, batches: int = 1) -> None:
        self._total, self._is_weighed = total, is_weighed
        self._batches, self._has_begun = batches, False
        #: The count and the weight of the first mean.
        self._unit: tuple[float, float] | None = None
        self._shares = 0.0
        #: Each batch's means, with its factor, and the batches whose counts have yet to be read.
        self._losses: list[tuple[Any, float]] = []
        self._unread: list[tuple[Any, Late, float]] = []
        self._is_even = True
        #: What the step counts for beside other workers' steps. It may be `Late`.
        self.count: Any = 0.0
        self.has_gradients = False

    def begin_batch(self) -> tuple[float, int, bool]:
        """The step's total weight, its number of batches, and whether this is the first."""
        is_first, self._has_begun = not self._has_begun, True
        return self._total, self._batches, is_first

    def skip(self) -> None:
        self._is_even = False

    def add(self, means: Any, term: Term | None, weight: float) -> tuple[Any, Any]:
        """The factor for this loss, or None to leave it out, and what its batch counts for."""
        if self._is_weighed:
            return self._book(means, None, weight)
        if not isinstance(term, Late):
            return self._book(means, term, weight)
        factor: Any = 1.0
        count = later(count_in, term, weight)
        if weight == self._total and not term.has_divisor:
            self.count, self.has_gradients = count, True
            self._losses.append((means, factor))
            return factor, count
        if weight != self._total:
            if not (isinstance(term, LateMean) and term.size):
                return self._book(means, term.result(), weight)
            unit = self._unit = self._unit or (term.size, weight)
            factor = term.count.double() * (unit[1] / (unit[0] * self._total))
        self._unread.append((means, term, weight))
        return factor, count

    def finish(self) -> float:
        """What to multiply the summed gradients by. The device has the backward pass to do."""
        while self._unread:
            means, term, weight = self._unread.pop(0)
            self._book(means, term.result(), weight)
        return 1.0 if self._is_even or not self._shares else 1 / self._shares

    @property
    def loss(self) -> float:
        """The joined batch's."""
        correction, loss = self.finish(), 0.0
        for means, factor in self._losses:
            loss += now(means)["loss"] * factor
        return loss * correction if now(self.count) else math.nan

    def _book(
        self, means: Any, reduction: Reduction | None, weight: float
    ) -> tuple[float | None, float]:
        factor, count = weight / self._total, weight
        if reduction is None:
            self._shares += factor
        elif reduction.is_sum:
            factor = 1.0
        elif reduction.denominator == 0:
            self._is_even = False
            if reduction.has_no_gradient:
                return None, 0
            # As in a plain loop, the optimizer steps on what gradients there are.
            self.has_gradients = True
            return float(factor == 1), 0
        else:
            count = reduction.denominator or weight
            unit = self._unit = self._unit or (count, weight)
            if count * unit[1] != unit[0] * weight:
                factor, self._is_even = count * unit[1] / (unit[0] * self._total), False
            self._shares += factor
        self.count += count
        self._losses.append((means, factor))
        self.has_gradients = True
        return factor, count
