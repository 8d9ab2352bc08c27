"""Schedulers that are told the time, and schedules in epochs that would be given steps."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

from torch.optim import lr_scheduler as kinds

from paralleltrain.compat.optimizer_steps import stages_of

# No schedule that counts steps is meant to lose so much of its rate within one epoch of several.
_VANISHED = 1e-2
# For data without a length. Its first epoch is checked again once that is over.
_SHORT_EPOCH = 6


class Numbered:
    """Gives a scheduler's method the number of epochs or steps done, as timm's take it."""

    def __init__(self, scheduler: Any, method: str) -> None:
        self.scheduler, self.optimizer, self._method = scheduler, scheduler.optimizer, method
        # On the scheduler, so that another wrapper goes on from there.
        self._counter = f"calls_of_{method}"

    def step(self, *metric: float) -> None:
        done = getattr(self.scheduler, self._counter, 0) + 1
        getattr(self.scheduler, self._method)(done, *metric)
        setattr(self.scheduler, self._counter, done)

    def state_dict(self) -> dict[str, Any]:
        done = getattr(self.scheduler, self._counter, 0)
        return {"done": done, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state["scheduler"])
        setattr(self.scheduler, self._counter, state["done"])


def sort(scheduler: Any, interval: str | None) -> list[tuple[Any, str]]:
    """What to step, and when: "step", "epoch" or "plateau"."""
    if isinstance(scheduler, kinds.ReduceLROnPlateau):
        return [(scheduler, "plateau")]
    first = next(iter(inspect.signature(scheduler.step).parameters.values()), None)
    if first is None or first.default is not first.empty or first.kind is first.VAR_POSITIONAL:
        return [(scheduler, interval or "step")]
    if "metric" in first.name or "loss" in first.name:
        return [(scheduler, "plateau")]
    if any(isinstance(each, kinds.ReduceLROnPlateau) for each in vars(scheduler).values()):
        return [(Numbered(scheduler, "step"), "plateau")]
    counts_epochs = getattr(scheduler, "t_in_epochs", None)
    if counts_epochs is False and interval == "epoch":
        raise ValueError(
            f"The {type(scheduler).__name__} has t_in_epochs=False, so it counts steps. Leave "
            "interval='epoch' out."
        )
    if not hasattr(scheduler, "step_update") or counts_epochs:
        usual = "epoch" if "epoch" in first.name else "step"
        return [(Numbered(scheduler, "step"), interval or usual)]
    # Each kind of scheduler heeds the call that it needs, so timm's loop makes both.
    return [(Numbered(scheduler, "step_update"), "step"), (Numbered(scheduler, "step"), "epoch")]


def runs_out(scheduler: Any, steps: int | None, epochs: float) -> bool:
    """Whether it runs its course within an epoch of so many steps, or of an unknown number."""
    horizon = (epochs + 1 if epochs < math.inf else 0) if steps is None else steps
    return any(
        _ends_before(each, horizon - start) or _vanishes(each, (steps or _SHORT_EPOCH) - start)
        for each, start in _last_stages(scheduler, 0)
    )


def _last_stages(scheduler: Any, start: int) -> Iterator[tuple[Any, int]]:
    """Those that are in force in the end, each with the step at which it starts."""
    stages = stages_of(scheduler)
    if not stages:
        yield scheduler, start
    for each, delay in stages[-1:] if isinstance(scheduler, kinds.SequentialLR) else stages:
        yield from _last_stages(each, start + delay)


def _ends_before(scheduler: Any, steps: float) -> bool:
    """A warm-up may well end early, so only a decay counts."""
    if isinstance(scheduler, kinds.CosineAnnealingLR):
        return scheduler.T_max < steps
    if isinstance(scheduler, kinds.OneCycleLR):
        return scheduler.total_steps < steps
    if isinstance(scheduler, kinds.MultiStepLR):
        return scheduler.gamma < 1 and 2 * max(scheduler.milestones, default=math.inf) < steps
    if isinstance(scheduler, kinds.LinearLR):
        return scheduler.end_factor < scheduler.start_factor and scheduler.total_iters < steps
    return isinstance(scheduler, kinds.PolynomialLR) and scheduler.total_iters < steps


def _vanishes(scheduler: Any, steps: int) -> bool:
    if steps < 2:
        return False
    if isinstance(scheduler, kinds.StepLR | kinds.ExponentialLR):
        decays = steps // getattr(scheduler, "step_size", 1)
        return min(scheduler.gamma, 1.0) ** decays < _VANISHED
    if isinstance(scheduler, kinds.LambdaLR):
        return all(_function_vanishes(each, steps) for each in scheduler.lr_lambdas)
    return False


def _function_vanishes(factor: Any, steps: int) -> bool:
    """For good, and faster than a power of the step, which is how schedules of steps decay."""
    try:
        peak = max(factor(0), *(factor(1 << n) for n in range(steps.bit_length())))
        later = [factor(steps + steps * n // 4) for n in range(4)]
    except Exception:  # It is not defined so far on.
        return False
    return max(later) < min(_VANISHED, 0.1 / steps) * peak
