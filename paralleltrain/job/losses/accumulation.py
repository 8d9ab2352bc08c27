"""Weighing the batches of a step, so that their gradients add up to those of the joined batch."""

import math

from paralleltrain.job.losses.reduction import Reduction


class Accumulation:
    """What a batch's loss is a mean over is known only after its forward pass.

    So each batch is weighed against the first, and the sum is corrected at the end. Where counts go
    with the samples, as they mostly do, each factor is the batch's share and nothing is corrected.

    Args:
        total: The sum of the batches' weights: their samples, or their `batch_weight`.
        is_weighed: A `batch_weight` has the last word.
    """

    def __init__(self, total: float, is_weighed: bool) -> None:
        self._total, self._is_weighed = total, is_weighed
        #: The count and the weight of the first mean.
        self._unit: tuple[float, float] | None = None
        self._shares = self._loss = 0.0
        self._is_even = True
        #: What the step counts for beside other workers' steps.
        self.count = 0.0
        self.has_gradients = False

    def add(
        self, loss: float, reduction: Reduction | None, weight: float
    ) -> tuple[float | None, float]:
        """The factor for this loss, or None to leave it out, and what its batch counts for."""
        factor, count = weight / self._total, weight
        if reduction is None or self._is_weighed:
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
        self._loss += loss * factor
        self.has_gradients = True
        return factor, count

    @property
    def correction(self) -> float:
        """What to multiply the summed gradients by."""
        return 1.0 if self._is_even or not self._shares else 1 / self._shares

    @property
    def loss(self) -> float:
        """The joined batch's."""
        return self._loss * self.correction if self.count else math.nan
