"""`lr_scaling("auto")`: what to multiply a learning rate by, from the noise in the gradients.

AdaScale's gain says how much less noisy the workers' mean gradient is than each one's own. It
starts near 1, when all gradients point the same way, and ends near W. Used as it is, it stays well
below the best fixed factor, so ours rises faster. In return, it gives way at once to a gradient
that is larger than usual, and goes back to AdaScale's while the loss climbs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

#: So many elements of the gradients stand for all.
SAMPLE_SIZE = 1024
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
# How much faster than AdaScale's the gain rises, and in how few steps it may reach its limit.
_SLOPE, _WARM_UP_STEPS = 5, 16
# It may pass the factor of the scaling rules, to make up for its slow start.
_ALLOWANCE = 1.25
# A squared norm of so many times the usual one is taken for the start of a divergence.
_SPIKE = 3
# What is left of each after a step. A spike lasts as long as it would in an optimizer's momentum.
_SIGNAL_MEMORY, _USUAL_MEMORY, _PEAK_MEMORY = 0.9, 0.95, 0.9
# A loss that has risen by this share of its lowest value is climbing.
_CLIMB = 0.5
# What a step then leaves of our lead over AdaScale, and otherwise of what that lead has lost.
_LEAD_KEPT, _LOSS_OF_LEAD_KEPT = 0.9, 0.998
# The lowest loss is forgotten at this pace, as the data may have become harder.
_LOWEST_MEMORY = 0.995


def limit_for(workers: int, is_split: bool, is_joint: bool, is_adaptive: bool) -> float:
    """The highest gain: linear in the batch for SGD, and its root for optimizers like Adam."""
    factor: float = 1 if is_split else workers
    if is_adaptive:
        # On its own, a worker divides by its own noise, which is √W times that of the mean.
        factor = math.sqrt(factor if is_joint else factor * workers)
    return factor * _ALLOWANCE if factor > 1 else 1.0


@dataclass
class RateGain:
    """For one optimizer on one worker."""

    steps: float = 0
    #: A moving average of the share of a squared gradient that all workers have in common, and
    #: the sum of its weights.
    signal: float = 0
    signal_weight: float = 0
    #: Of this worker's squared gradient norms: a geometric moving average, and the recent largest.
    usual: float = 0
    peak: float = 0
    #: A moving average of all workers' loss, and its lowest value.
    loss: float = math.nan
    lowest_loss: float = math.inf
    #: From 0, for AdaScale's gain, to 1, for the full slope.
    lead: float = 1

    def note_gradient(self, sample: torch.Tensor) -> None:
        self.steps += 1
        if 0 < (square := sample.square().sum().item()) < math.inf:
            self.usual = (self.usual or square) ** _USUAL_MEMORY * square ** (1 - _USUAL_MEMORY)
            self.peak = max(square, self.peak * _PEAK_MEMORY)

    def note_round(self, samples: Sequence[torch.Tensor], steps: int) -> None:
        """`samples` are of the workers' first gradients, which they took at the same weights."""
        if (count := len(samples)) < 2:
            return
        stacked = torch.stack(list(samples)).double()
        if 0 < (square := stacked.square().sum().item() / count) < math.inf:
            common = (count * stacked.mean(0).square().sum().item() / square - 1) / (count - 1)
            kept = _SIGNAL_MEMORY**steps
            self.signal = kept * self.signal + (1 - kept) * common
            self.signal_weight = kept * self.signal_weight + 1 - kept

    def note_loss(self, loss: float, steps: int) -> None:
        """The mean over a round."""
        if not math.isfinite(loss):
            return
        kept = _SIGNAL_MEMORY**steps
        self.loss = loss if math.isnan(self.loss) else kept * self.loss + (1 - kept) * loss
        rise = max(self.loss - self.lowest_loss, 0)
        if rise > _CLIMB * abs(self.lowest_loss):
            self.lead *= _LEAD_KEPT**steps
        else:
            self.lead = 1 - (1 - self.lead) * _LOSS_OF_LEAD_KEPT**steps
        self.lowest_loss = self.loss - rise * _LOWEST_MEMORY**steps

    def value(self, workers: int, limit: float) -> float:
        common = max(self.signal / self.signal_weight, 0) if self.signal_weight else 1
        adascale = 1 / (common + (1 - common) / workers)
        warming_up = 1 + limit * (self.steps - 1) / _WARM_UP_STEPS
        bold = min(1 + _SLOPE * (adascale - 1), limit)
        gain = min(bold - (1 - self.lead) * max(bold - adascale, 0), warming_up)
        if self.peak > _SPIKE * self.usual:
            gain *= _SPIKE * self.usual / self.peak
        return max(gain, 1.0)


class GradientSampler:
    """Reads the same elements in each step and on each worker, evenly spread over the weights."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        fractions = torch.arange(SAMPLE_SIZE, dtype=torch.float64) * _GOLDEN_RATIO % 1
        positions = (fractions.sort().values * sum(each.numel() for each in weights)).long()
        self._parts: list[tuple[torch.Tensor, torch.Tensor]] = []
        for weight in weights:
            if len(own := positions[(positions >= 0) & (positions < weight.numel())]):
                self._parts.append((weight, own.to(weight.device)))
            positions = positions - weight.numel()

    def __call__(self) -> torch.Tensor:
        """In float64 on the host. A missing gradient counts as zeros."""
        if not self._parts:
            return torch.zeros(SAMPLE_SIZE, dtype=torch.float64)
        parts = [
            _elements(weight.grad, positions).real.float() for weight, positions in self._parts
        ]
        return torch.cat([each.to(parts[0].device) for each in parts]).cpu().double()


def _elements(gradient: torch.Tensor | None, positions: torch.Tensor) -> torch.Tensor:
    if gradient is None:
        return torch.zeros_like(positions)
    if not gradient.is_sparse:
        return gradient.detach().take(positions)
    width = gradient.numel() // len(gradient)
    rows = gradient.detach().index_select(0, positions // width).to_dense().view(-1, width)
    return rows.gather(1, (positions % width)[:, None]).view(-1)
