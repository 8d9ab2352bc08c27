"""Strategies that multiply each step's learning rates by a `RateGain`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import SGD, Optimizer

from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.optim.groups import parameters_in
from paralleltrain.optim.rate_gain import SAMPLE_SIZE, GradientSampler, RateGain, limit_for
from paralleltrain.state.model_state import STRATEGY, Key
from paralleltrain.state.strategy_state import AVERAGING, decode_notes, encode_notes
from paralleltrain.worker.strategies.averaging import Averaging
from paralleltrain.worker.strategies.base import Context, RoundEnd
from paralleltrain.worker.strategies.joint_steps import JointSteps

_LOSS: Key = (STRATEGY, "round's loss")


class _Scaling:
    """An optimizer's gain, and the sample of its first gradient in this round, or else zeros."""

    def __init__(self, sampler: GradientSampler, limit: float, saved: torch.Tensor | None) -> None:
        self.sampler, self.limit = sampler, limit
        values = {} if saved is None else decode_notes(saved)
        self.first = values.pop("first", torch.zeros(SAMPLE_SIZE)).clone()
        self.gain = RateGain(**values)

    def saved(self) -> torch.Tensor:
        return encode_notes({"first": self.first, **dataclasses.asdict(self.gain)})


class AutoScaled(Averaging):
    """`is_split` says that workers share each batch."""

    def __init__(self, *arguments: Any, is_split: bool) -> None:
        super().__init__(*arguments)
        self._is_split = is_split

    def setup(self, context: Context, state: Mapping[Key, torch.Tensor]) -> None:
        super().setup(context, state)
        workers, is_joint = context.collective.size, isinstance(self, JointSteps)
        self._scalings = [
            _Scaling(
                GradientSampler([each for each in parameters_in(optimizer) if each.requires_grad]),
                limit_for(workers, self._is_split, is_joint, not isinstance(optimizer, SGD)),
                state.get(_key(number)),
            )
            for number, optimizer in enumerate(context.optimizers)
        ]
        #: Its weighted sum, and its weight.
        self._loss = torch.zeros(2, dtype=torch.float64)
        if _LOSS in state:
            self._loss += decode_notes(state[_LOSS])["sums"]

    def state_dict(self) -> dict[Key, torch.Tensor]:
        own = {_key(number): each.saved() for number, each in enumerate(self._scalings)}
        return super().state_dict() | own | {_LOSS: encode_notes({"sums": self._loss})}

    def after_backward(self, optimizer: Optimizer) -> None:
        super().after_backward(optimizer)
        scaling = self._scalings[self.context.optimizers.index(optimizer)]
        # A GradScaler leaves it to a fused optimizer to divide by the scale.
        sample = scaling.sampler() / float(getattr(optimizer, "grad_scale", None) or 1)
        scaling.gain.note_gradient(sample)
        if not scaling.first.any():
            scaling.first = sample.float()

    def optimizer_step(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        scaling = self._scalings[self.context.optimizers.index(optimizer)]
        gain = scaling.gain.value(self.context.collective.size, scaling.limit)
        rates = [
            (each, each["lr"]) for each in optimizer.param_groups if each.get("lr") is not None
        ]
        for group, rate in rates:
            group["lr"] = rate * gain
        try:
            return super().optimizer_step(optimizer, step, closure)
        finally:
            for group, rate in rates:  # The step itself may have changed it.
                group["lr"] = rate if group["lr"] == rate * gain else group["lr"] / gain

    def note_totals(self, totals: MetricAccumulator) -> None:
        self._loss += self._loss.new_tensor(totals.sums.get("loss", [0, 0]))

    def end_round(self, round: RoundEnd) -> None:
        super().end_round(round)
        if not (steps := max(each.steps for each in round.contributions)):
            return
        own = [self._loss, *(each.first for each in self._scalings)]
        losses, *firsts = zip(*round.group.all_gather(own), strict=True)
        total, weight = torch.stack(losses).sum(0)
        self._loss.zero_()
        for scaling, samples in zip(self._scalings, firsts, strict=True):
            scaling.gain.note_round([each for each in samples if each.any()], steps)
            scaling.gain.note_loss((total / weight).item(), steps)
            scaling.first.zero_()


class AutoScaledAveraging(AutoScaled):
    @property
    def name(self) -> str:
        return AVERAGING


class AutoScaledJointSteps(AutoScaled, JointSteps):
    """A joint step has the gain of the worker whose learning rate it uses."""


def _key(number: int) -> Key:
    return STRATEGY, f"rate gain {number}"
