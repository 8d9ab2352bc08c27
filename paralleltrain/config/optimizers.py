"""Optimizers and schedulers, made from the forms in which the Builder takes them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import SGD, Optimizer

from paralleltrain import checks
from paralleltrain.config.schedulers import runs_out, sort
from paralleltrain.diagnostics import advice
from paralleltrain.errors import ParallelTrainError
from paralleltrain.job.job import Job
from paralleltrain.metrics import roc
from paralleltrain.metrics.functions import NAMED_METRICS
from paralleltrain.optim.groups import optimizers_in, with_inner
from paralleltrain.state.hyperparameters import step_scheduler

_OPTIMIZER_FORMS = (
    "an optimizer such as torch.optim.Adam(model.parameters()), a factory f(model), "
    "or a dict of either"
)
_SCHEDULER_FORMS = "a scheduler, a factory f(optimizer), or a dict of either"


def make_optimizer(given: Any, model: nn.Module) -> Any:
    """The optimizer, or a dict of them."""
    return _make("optimizer", _OPTIMIZER_FORMS, given, _is_optimizer, lambda _: model)


def idle_optimizer(model: nn.Module) -> Optimizer:
    """For a wrapper that only evaluates or predicts, as `build` needs an optimizer even then."""
    return SGD([{"params": list(model.parameters())}], lr=0.0)


@dataclass(frozen=True)
class Scheduling:
    """The schedulers, sorted by when they step."""

    #: In the form given: None, a scheduler, or a dict of them.
    scheduler: Any = None
    per_step: tuple[Any, ...] = ()
    per_epoch: tuple[Any, ...] = ()
    on_plateau: tuple[Any, ...] = ()
    monitor: str | None = None
    #: Gets the samples before a step, and those in it.
    by_samples: Callable[[int, int], None] | None = None
    #: Those that step after each step only because no interval was named.
    unconfirmed: tuple[Any, ...] = ()

    @classmethod
    def make(
        cls, given: Any, interval: str | None, monitor: str | None, optimizer: Any, job: Job
    ) -> "Scheduling":
        if interval == "sample":
            if monitor is not None or _is_scheduler(given):
                raise ValueError(
                    "interval='sample' takes a function f(optimizer, samples_before, samples), "
                    "and no monitor. Give a scheduler interval='step' or 'epoch'."
                )
            checks.function("scheduler", given, "f(optimizer, samples_before, samples)")
            return cls(given, by_samples=functools.partial(given, optimizer))

        def optimizer_for(name: Any) -> Any:
            return optimizer.get(name, optimizer) if isinstance(optimizer, Mapping) else optimizer

        made = _make("scheduler", _SCHEDULER_FORMS, given, _is_scheduler, optimizer_for)
        schedulers = list(made.values()) if isinstance(made, Mapping) else [made]
        for each in schedulers:
            if not any(each.optimizer is own for own in with_inner(optimizers_in(optimizer))):
                raise ValueError(
                    f"The {type(each).__name__} scheduler belongs to another optimizer. Create it "
                    "from the one given to optimizer(), or pass a factory f(optimizer)."
                )
        pairs = [pair for each in schedulers for pair in sort(each, interval)]
        per_step, per_epoch, on_plateau = (
            tuple(each for each, when in pairs if when == wanted)
            for wanted in ("step", "epoch", "plateau")
        )
        if monitor is not None and not on_plateau:
            raise ValueError("monitor is only for ReduceLROnPlateau. Leave it out.")
        built_in = list(dict.fromkeys(["loss", *NAMED_METRICS, *job.metrics]))
        is_built_in = (monitor or "loss").removeprefix("val_") in built_in
        if not (is_built_in or job.train_step or job.eval_step):
            raise ValueError(
                f"Nothing measures {monitor!r}. Monitor 'loss' or one of "
                f"{[f'val_{name}' for name in built_in]}, or return it from an eval_step."
            )
        advice.on_plateau(on_plateau, monitor)
        unconfirmed = per_step if interval is None else ()
        return cls(made, per_step, per_epoch, on_plateau, monitor, unconfirmed=unconfirmed)

    @property
    def schedulers(self) -> tuple[Any, ...]:
        return (*self.per_step, *self.per_epoch, *self.on_plateau)

    @property
    def moves_rates_freely(self) -> bool:
        """Whether nothing tells the rates that the optimizer was built with."""
        return bool(self.on_plateau or self.by_samples)

    def check_course(self, steps: int | None, epochs: float) -> None:
        """For a run of several epochs, each of so many steps if that is known."""
        for each in (each for each in self.unconfirmed if runs_out(each, steps, epochs)):
            raise ValueError(
                f"The {type(each).__name__} steps after every batch, and so runs its course within "
                "the first epoch. If it counts epochs, pass scheduler(..., interval='epoch'), and "
                "if this is what you mean, interval='step'."
            )

    def validation_metrics(self, job: Job, has_validation: bool) -> list[str]:
        """What validation must measure beside the loss, for the monitor."""
        monitor = self.monitor or "loss"
        name = monitor.removeprefix("val_")
        from_training = name == monitor and (name in ("loss", *job.metrics) or bool(job.train_step))
        if not from_training and not has_validation:
            raise ValueError(f"The scheduler monitors {monitor!r}, so fit needs validation=...")
        if from_training and name in roc.METRICS:
            return []  # The train_step's own, for a model whose output may not be a score.
        return [name] if name in NAMED_METRICS else []

    def end_epoch(self, figures: Mapping[str, float]) -> None:
        for scheduler in self.per_epoch:
            step_scheduler(scheduler)
        for scheduler in self.on_plateau:
            step_scheduler(scheduler, self._monitored(figures))

    def _monitored(self, figures: Mapping[str, float]) -> float:
        names = [self.monitor, f"val_{self.monitor}"] if self.monitor else ["val_loss", "loss"]
        for name in names:
            if name in figures:
                return figures[name]
        raise ParallelTrainError(
            f"The scheduler monitors {names[0]!r}, but the epoch measured {sorted(figures)}. "
            "Monitor one of those, or pass validation=... to fit."
        )


def _is_optimizer(value: Any) -> bool:
    """A wrapper need not be a subclass."""
    return all(hasattr(value, name) for name in ("param_groups", "state", "step", "zero_grad"))


def _is_scheduler(value: Any) -> bool:
    needed = ("optimizer", "step", "state_dict", "load_state_dict")
    return all(hasattr(value, name) for name in needed)


def _make(
    setting: str,
    forms: str,
    given: Any,
    is_made: Callable[[Any], bool],
    argument_for: Callable[[Any], Any],
) -> Any:
    def make_one(value: Any, name: Any = None) -> Any:
        if isinstance(value, type):
            raise TypeError(f"{setting} takes {forms}, not the class {value.__name__}.")
        return value(argument_for(name)) if callable(value) and not is_made(value) else value

    made = make_one(given)
    if isinstance(made, Mapping):
        made = {name: make_one(value, name) for name, value in made.items()}
    parts = list(made.values()) if isinstance(made, Mapping) else [made]
    for part in parts or [made]:
        if not is_made(part):
            raise TypeError(f"{setting} takes {forms}, but got {type(part).__name__}.")
    if len({id(part) for part in parts}) < len(parts):
        raise ValueError(f"The same {setting} is given twice, and would step twice. Give it once.")
    return made
