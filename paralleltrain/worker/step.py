"""A worker's training step: accumulation, mixed precision, clipping and the update."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paralleltrain.diagnostics.timing import Phase, PhaseTimer
from paralleltrain.job import steps
from paralleltrain.job.job import Job
from paralleltrain.job.precision import autocast, outside_autocast
from paralleltrain.job.side_effects import watching_for_backward
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.optim.groups import optimizers_in, parameters_in
from paralleltrain.serialization.tensors import count_not_finite
from paralleltrain.sync.stepping import Stepper
from paralleltrain.worker.inputs import StepInputs

_BeforeStep = Callable[[Optimizer], None]


class BuiltInStep:
    """The step of a plain loop.

    Args:
        announce: Is told the step's weight, before any optimizer steps.
        before_step: Is given each optimizer that is about to step, with its gradients clipped.
    """

    warnings: Sequence[str] = ()

    def __init__(
        self,
        job: Job,
        optimizer: Any,
        device: torch.device,
        timer: PhaseTimer,
        announce: Callable[[float], None],
        before_step: _BeforeStep | None = None,
    ) -> None:
        self._job = job
        self._update = _Update(job, optimizers_in(optimizer), before_step)
        self._autocast = autocast(job.precision, device)
        self._statistics = _RunningStatistics(job.modules() if job.scaler else ())
        self._timer = timer
        self._announce = announce

    @property
    def saw_all_finite(self) -> bool:
        """Whether the last step has already checked every weight."""
        return all(each.saw_all_finite for each in self._update.steppers)

    def __call__(self, inputs: StepInputs, totals: MetricAccumulator) -> float:
        """Train on the batches, and return the weight that the step has in the replicas' mean."""
        job, timer, scaler = self._job, self._timer, self._job.scaler
        weights = [steps.weight_of(job, batch, samples) for batch, samples in inputs]
        total = sum(weights)
        timer.count_step(inputs.counted_batches, total)
        if not total:
            return 0.0
        self._announce(total)
        timer.switch(Phase.FORWARD)
        for stepper in self._update.steppers:
            stepper.zero_grad()
        self._statistics.remember()
        for (batch, _), weight in zip(inputs, weights, strict=True):
            if weight:
                self._add_gradients(batch, weight, weight / total, totals)
        timer.switch(Phase.OPTIMIZER)
        if scaler is None:
            self._update.step()
            return total
        has_stepped = scaler.step(self._update)  # type: ignore[arg-type]
        scaler.update()
        if not has_stepped:
            self._statistics.undo_overflow()
        return total if has_stepped else 0.0

    def _add_gradients(
        self, batch: Any, weight: float, share: float, totals: MetricAccumulator
    ) -> None:
        job = self._job
        self._timer.switch(Phase.FORWARD)
        with self._autocast():
            loss = steps.loss_of(job, *steps.forward(job, batch, "train_step"), "train_step")
        loss, means = steps.measured(loss)
        totals.record_means(means, weight)
        self._timer.switch(Phase.BACKWARD)
        if share != 1:
            loss = loss * share
        (loss if job.scaler is None else job.scaler.scale(loss)).backward()


class UsersStep:
    """A train_step. It runs under autocast, and each `optimizer.step()` in it clips first."""

    saw_all_finite = False

    def __init__(
        self,
        job: Job,
        optimizer: Any,
        device: torch.device,
        timer: PhaseTimer,
        announce: Callable[[float], None],
        before_step: _BeforeStep | None = None,
    ) -> None:
        assert job.train_step is not None
        self._job = job
        self._step = job.train_step
        self._optimizer = optimizer
        self._optimizers = optimizers_in(optimizer)
        # A cached copy of a weight would be stale after a step's first update.
        self._autocast = autocast(job.precision, device, cache=False)
        self._timer = timer
        self._announce = announce
        self._is_first = True
        self.warnings: Sequence[str] = ()
        places = _places_in(job.model)
        for each in self._optimizers:
            if before_step is not None:
                _precede_step(each, functools.partial(before_step, each))
            if job.max_grad_norm is not None:
                _precede_step(each, functools.partial(_clip_own, places, each, job.max_grad_norm))
            if job.precision != "fp32":
                vars(each)["step"] = outside_autocast(each.step, device)

    def __call__(self, inputs: StepInputs, totals: MetricAccumulator) -> float:
        job, timer = self._job, self._timer
        ((batch, samples),) = inputs
        weight = steps.weight_of(job, batch, samples)
        self._announce(weight)
        timer.switch(Phase.FORWARD)
        timed = timer.inside_users_step(self._optimizers) if timer.is_on else None
        with timed or contextlib.nullcontext(), self._autocast():
            step = self._watched_step if self._is_first else self._step
            result = step(job.model, batch, self._optimizer)
        weight = steps.record(result, "train_step", weight, totals)
        timer.count_step(inputs.counted_batches, weight)
        return weight

    def _watched_step(self, *arguments: Any) -> Any:
        self._is_first = False
        with watching_for_backward(parameters_in(*self._optimizers)) as reached:
            result = self._step(*arguments)
        if not reached and getattr(getattr(result, "loss", result), "grad_fn", None) is not None:
            self.warnings = [
                "Your train_step has returned a loss without calling backward, which trains "
                "nothing. It must call optimizer.zero_grad(), loss.backward() and optimizer.step()."
            ]
        return result


class _Update:
    """All optimizers as one, so that they clip by one norm and an overflow skips them all."""

    def __init__(
        self, job: Job, optimizers: Sequence[Optimizer], before_step: _BeforeStep | None
    ) -> None:
        self._optimizers, self._before_step = optimizers, before_step
        self._parameters = _in_order(_places_in(job.model), *optimizers)
        self.steppers = list(map(Stepper, optimizers))
        self._max_norm = job.max_grad_norm
        #: Where a GradScaler looks for gradients.
        self.param_groups = [{"params": self._parameters}]

    def step(self) -> bool:
        if self._max_norm is not None:
            _clip(self._parameters, self._max_norm)
        for optimizer, stepper in zip(self._optimizers, self.steppers, strict=True):
            if self._before_step is not None:
                self._before_step(optimizer)
            stepper.step()
        return True


class _RunningStatistics:
    """Normalisation layers' statistics, which an overflow in a forward pass would ruin for good."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        modules = (module for root in roots for module in root.modules())
        found = (m._buffers.get(name) for m in modules for name in ("running_mean", "running_var"))
        self._live = [each for each in found if each is not None]
        self._kept = [each.clone() for each in self._live]

    def remember(self) -> None:
        if self._live:
            torch._foreach_copy_(self._kept, self._live)

    def undo_overflow(self) -> None:
        if any(map(count_not_finite, self._live)):
            torch._foreach_copy_(self._live, self._kept)


def _precede_step(optimizer: Optimizer, action: Callable[[], None]) -> None:
    """Have `action` run whenever the gradients for a step are there."""
    step = optimizer.step

    def followed(closure: Callable[[], Any]) -> Any:
        loss = closure()
        action()
        return loss

    def act_and_step(closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        if closure is not None:
            return step(functools.partial(followed, closure), **options)
        action()
        return step(**options)

    vars(optimizer)["step"] = act_and_step


def _clip_own(places: Mapping[int, int], optimizer: Optimizer, max_norm: float) -> None:
    # A GradScaler leaves it to a fused optimizer to divide by the scale.
    scale = getattr(optimizer, "grad_scale", None)
    _clip(_in_order(places, optimizer), max_norm * (1 if scale is None else float(scale)))


def _clip(parameters: Sequence[torch.Tensor], max_norm: float) -> None:
    """`clip_grad_norm_`, which itself refuses sparse gradients."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            gradients.append(parameter.grad._values())
        elif parameter.grad is not None:
            gradients.append(parameter.grad)
    if gradients:
        factor = (max_norm / (nn.utils.get_total_norm(gradients) + 1e-6)).clamp(max=1.0)
        torch._foreach_mul_(gradients, factor)


def _places_in(model: nn.Module) -> dict[int, int]:
    return {id(each): place for place, each in enumerate(model.parameters())}


def _in_order(places: Mapping[int, int], *optimizers: Optimizer) -> list[torch.Tensor]:
    """In the model's order, in which a plain loop sums their norm. Another changes its last bit."""
    held = {id(each): each for each in parameters_in(*optimizers)}
    return [held[key] for key in sorted(held, key=lambda key: places.get(key, len(places)))]
