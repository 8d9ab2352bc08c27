"""Making one optimizer step of several calls of a train_step, which is written for one batch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from paralleltrain.compat.tensor_internals import write_count
from paralleltrain.job.losses.accumulation import Accumulation
from paralleltrain.job.losses.reduction import Reduction, Source, Term
from paralleltrain.metrics.late import now

_LEFT_OUT = Reduction(Source.OTHER, 0, has_no_gradient=True)
_FIX = "Or leave accumulate out, and give the train_step larger batches to go through in parts."


@dataclass
class _Sum:
    """Of the backward passes that add up within a call, over all calls. A GAN's step has two."""

    accumulation: Accumulation
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    #: Those that step on it.
    optimizers: list[Optimizer] = field(default_factory=list)
    #: A call makes several passes, so the first one's loss does not tell what its batch counts for.
    has_several: bool = False
    #: For the current batch's gradients. None leaves them out.
    factor: Any = None


class HeldGradients:
    """Keeps the gradients out of the step's reach, as that clears and clips them for each batch.

    Until the last batch, the step sees each batch's own gradients, and its updates are left out.
    The last batch's backward pass leaves the gradients of all.

    Args:
        weights: Each batch's samples, or if it `is_weighed`, its `batch_weight`.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        scalers: Sequence[Any],
        weights: Sequence[float],
        is_weighed: bool,
    ) -> None:
        self._parameters = parameters
        self._scalers = [(each, each.state_dict()) for each in scalers if each.is_enabled()]
        self._weights = weights if any(weights) else [1.0] * len(weights)
        self._is_weighed = is_weighed
        self._sums: list[_Sum] = []
        self._has_skipped = self._is_in_backward = self.is_last = False
        #: Of the current call: its batch's weight, and the sums that it has begun.
        self._weight, self._begun = 0.0, 0
        #: The gradients as its last backward pass left them, unless an update has followed.
        self._left: list[Any] | None = None

    @property
    def count(self) -> Any:
        """What the step counts for, once the last batch has had its backward pass."""
        return self._sums[0].accumulation.count

    @contextlib.contextmanager
    def batch(self, number: int) -> Iterator[None]:
        """Around a call of the train_step."""
        self._weight, self.is_last = self._weights[number], number == len(self._weights) - 1
        self._begun, self._left, known = 0, None, len(self._sums)
        yield
        self._has_skipped |= not self._begun
        if self._begun and known and self._begun != known:
            raise ValueError(
                "Under accumulate, the train_step must call backward and the optimizers in the "
                f"same way for each batch of a step. Decide that by steps, not by batches. {_FIX}"
            )
        # After an overflow, a GradScaler calls no optimizer.
        if self._begun and not (self._scalers or any(each.optimizers for each in self._sums)):
            raise ValueError(
                "Under accumulate, the train_step must call optimizer.step() for every batch. All "
                f"but a step's last call of that do nothing. {_FIX}"
            )
        for scaler, state in () if self.is_last and self._begun else self._scalers:
            scaler.load_state_dict(state)  # All of a step's gradients must have one scale.
        if self.is_last and not self._begun:
            self._step_without_last_batch()

    def backward(self, run: Callable[[], None], reduction: Callable[[], Term | None]) -> None:
        """`run` makes a backward pass, from a loss of that `reduction`."""
        if self._is_in_backward:  # As in activation checkpointing.
            return run()
        own = self._next_sum(reduction)
        before = [each.grad for each in self._parameters]
        for each in self._parameters:
            each.grad = None
        self._is_in_backward = True
        try:
            run()
        finally:
            self._is_in_backward = False
        with torch.no_grad():
            self._add_to(own)
            if self.is_last:
                self._release(own)
            for parameter, earlier in zip(self._parameters, before, strict=True):
                if earlier is not None:
                    parameter.grad = _added(earlier, parameter.grad)
        self._left = self._versions()
        return None

    def note_update(self, optimizer: Optimizer) -> None:
        """The train_step has called this optimizer."""
        if not self._begun or self._is_in_backward:
            raise ValueError(
                "Under accumulate, the train_step must get its gradients from backward(), and call "
                f"optimizer.step() after that. {_FIX}"
            )
        self._left, own = None, self._sums[self._begun - 1]
        own.optimizers += [] if optimizer in own.optimizers else [optimizer]

    def _next_sum(self, reduction: Callable[[], Term | None]) -> _Sum:
        if self._left is not None and self._left == self._versions():
            own = self._sums[self._begun - 1]
            own.has_several = True
            return own
        if self._begun == len(self._sums):
            self._sums.append(_Sum(Accumulation(sum(self._weights), self._is_weighed)))
        own, self._begun = self._sums[self._begun], self._begun + 1
        term = None if self._is_weighed else reduction()
        if own.has_several and not getattr(now(term), "is_sum", False):
            term = None
        own.factor, _ = own.accumulation.add({}, term, self._weight)
        return own

    def _add_to(self, own: _Sum) -> None:
        is_left_out = not torch.is_tensor(own.factor) and not own.factor
        for number, parameter in enumerate(self._parameters):
            if (gradient := parameter.grad) is not None and not is_left_out:
                scaled = gradient.mul_(own.factor) if self.is_last else gradient * own.factor
                own.gradients[number] = _added(scaled, own.gradients.get(number))

    def _release(self, own: _Sum) -> None:
        """Move what has been summed into the parameters' `grad`."""
        if self._has_skipped:
            own.accumulation.add({}, _LEFT_OUT, 0)
        correction = own.accumulation.finish()
        for number, parameter in enumerate(self._parameters):
            gradient = parameter.grad = own.gradients.pop(number, None)
            if gradient is not None and correction != 1:
                gradient.mul_(correction)

    def _step_without_last_batch(self) -> None:
        for own in self._sums:
            self._begun += 1
            self._release(own)
            for optimizer in own.optimizers:
                self._scalers[0][0].step(optimizer) if self._scalers else optimizer.step()
        if self._scalers and any(each.optimizers for each in self._sums):
            self._scalers[0][0].update()
        for each in self._parameters if self._sums else ():
            each.grad = None

    def _versions(self) -> list[Any]:
        gradients = (each.grad for each in self._parameters)
        return [each is not None and (id(each), write_count(each)) for each in gradients]


def _added(total: torch.Tensor, other: torch.Tensor | None) -> torch.Tensor:
    """In place, unless only the other is dense."""
    if other is None:
        return total
    return other.add_(total) if total.is_sparse and not other.is_sparse else total.add_(other)
