"""What a session trains: the model, its criterion, and optimizers with their schedules."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Optimizer

from paralleltrain import checks
from paralleltrain.job.steps import StepResult
from paralleltrain.listeners.base import check_listeners
from paralleltrain.session.schedules import MOMENTUM, RATE, as_schedule
from paralleltrain.wrapper import Builder

METRIC = "metric"


class Learner:
    """A torch optimizer, all of whose groups follow these schedules.

    Args:
        lr, momentum: Schedules, or what they are made from. None leaves the optimizer's own.
            For Adam and its kin, the momentum is the first of the `betas`.
        unit_gain: For SGD, also multiply each gradient by 1 - momentum.

    Attributes:
        optimizer: The one that was given.
    """

    def __init__(
        self, optimizer: Optimizer, lr: Any = None, momentum: Any = None, unit_gain: bool = False
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                "A learner is a torch optimizer, a Learner around one, or momentum_sgd(...), "
                f"not a {type(optimizer).__name__}."
            )
        self.optimizer = optimizer
        self._lr = None if lr is None else as_schedule("lr", lr, RATE)
        self._momentum = None if momentum is None else as_schedule("momentum", momentum, MOMENTUM)
        if momentum is not None and not {"momentum", "betas"} & optimizer.defaults.keys():
            raise ValueError(f"{type(optimizer).__name__} has no momentum. Leave that out.")
        self._unit_gain = checks.flag("unit_gain", unit_gain)
        if unit_gain and (momentum is None or not isinstance(optimizer, SGD)):
            raise ValueError("unit_gain is for SGD with a momentum schedule. Leave it out.")

    def _prepare(self, samples_before: int, sweep: int) -> None:
        # The workers lay out the optimizer's state by whether it has momentum.
        self._set_momentum(samples_before, sweep, 1)
        # torch would begin with the whole first gradient, whatever the dampening.
        for group in self.optimizer.param_groups if self._unit_gain else ():
            for parameter in (each for each in group["params"] if each.requires_grad):
                state = self.optimizer.state[parameter]
                state.setdefault("momentum_buffer", torch.zeros_like(parameter))

    def _set(self, samples_before: int, sweep: int, samples: int) -> None:
        if self._lr is not None:
            for group in self.optimizer.param_groups:
                group["lr"] = self._lr.at(samples_before, sweep, samples)
        self._set_momentum(samples_before, sweep, samples)

    def _set_momentum(self, samples_before: int, sweep: int, samples: int) -> None:
        if self._momentum is None:
            return
        momentum = self._momentum.at(samples_before, sweep, samples)
        for group in self.optimizer.param_groups:
            if "betas" in group:
                group["betas"] = (momentum, *group["betas"][1:])
            else:
                group["momentum"] = momentum
            if self._unit_gain:
                group["dampening"] = momentum


def momentum_sgd(
    parameters: Iterable[Any],
    lr: Any,
    momentum: Any,
    unit_gain: bool = True,
    weight_decay: float = 0.0,
) -> Learner:
    """A Learner around torch's SGD. As in CNTK, it has unit gain by default."""
    if lr is None or momentum is None:
        raise TypeError("momentum_sgd takes numbers or schedules for lr and momentum, not None.")
    return Learner(SGD(parameters, weight_decay=weight_decay), lr, momentum, unit_gain)


class Trainer:
    """What `training_session` trains. Your own model holds the result.

    Args:
        criterion: `loss` or `(loss, metric)`, each `f(output, labels)` and a mean over samples.
        parameter_learners: An optimizer or Learner, or a list of them.
        progress_writers: Any listeners. Their epochs are those of `progress_frequency`.
        configure: `f(builder)` makes the wrapper's other settings, such as `workers`.

    Attributes:
        model, progress_writers: Those that were given.
        total_number_of_samples_seen, sweeps_begun: Over all its sessions, restored ones included.
    """

    def __init__(
        self,
        model: nn.Module,
        criterion: Any,
        parameter_learners: Any,
        progress_writers: Any = (),
        configure: Callable[[Builder], Any] | None = None,
    ) -> None:
        self.model = checks.model(model)
        loss, metric, *others = (*_listed(criterion), None, None)
        if any(each is not None for each in others):
            raise ValueError("criterion takes a loss, or (loss, metric), and nothing more.")
        self._criterion = checks.function("The loss", loss, "f(output, labels)")
        if metric is not None:
            metric = checks.function("The metric", metric, "f(output, labels)")
            kind = _ModuleCriterion if isinstance(loss, nn.Module) else _Criterion
            self._criterion = kind(loss, metric)
        self._learners = [
            each if isinstance(each, Learner) else Learner(each)
            for each in _listed(parameter_learners) or [None]
        ]
        self.progress_writers = check_listeners(tuple(_listed(progress_writers or ())))
        self._configure = configure and checks.function("configure", configure, "f(builder)")
        self.total_number_of_samples_seen = self.sweeps_begun = 0


def builder_for(
    trainer: Trainer, listeners: list[Any], position: Callable[[int], tuple[int, int]]
) -> Builder:
    """`position` turns the samples of this run into the trainer's samples and its sweep."""
    learners = trainer._learners

    def follow_schedules(_: Any, samples_before: int, samples: int) -> None:
        for learner in learners:
            learner._set(*position(samples_before), samples)

    builder = Builder(trainer.model).loss(trainer._criterion).full_batch(True).progress(False)
    optimizers = {str(number): each.optimizer for number, each in enumerate(learners)}
    builder.optimizer(optimizers if len(learners) > 1 else learners[0].optimizer)
    builder.listeners(*listeners)
    if trainer._configure:
        trainer._configure(builder)
    if any(each._lr or each._momentum for each in learners):
        if builder.config.scheduler is not None:
            raise ValueError(
                "configure sets a scheduler, and a learner has schedules of its own. Give the "
                "Trainer a plain optimizer, or leave the scheduler out."
            )
        builder.scheduler(follow_schedules, interval="sample")
    for learner in learners:
        learner._prepare(*position(0))
    return builder


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class _Criterion:
    def __init__(self, loss: Callable[..., Any], metric: Callable[..., Any]) -> None:
        super().__init__()
        self.loss, self.metric = loss, metric

    def __call__(self, output: Any, labels: Any) -> StepResult:
        values = self.metric(output.detach() if torch.is_tensor(output) else output, labels)
        if torch.is_tensor(values) and values.ndim:
            values = values.float().mean()
        return StepResult(self.loss(output, labels), metrics={METRIC: values})


class _ModuleCriterion(_Criterion, nn.Module):
    """A loss's own weights and buffers are trained, moved and saved only within a module."""
