"""Reading and writing the settings of optimizers' parameter groups."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from paralleltrain.compat.optimizer_steps import HAS_STEPPED
from paralleltrain.errors import ParallelTrainError
from paralleltrain.state.values import copy_of, same_value

#: (optimizer number, group number, name)
Setting = tuple[int, int, str]
_MISSING = object()
_CONSTANTS = frozenset((float, int, bool, str, type(None)))


def read_settings(optimizers: Sequence[Optimizer]) -> dict[Setting, Any]:
    return {
        (number, position, name): value if is_constant(value) else copy_of(value)
        for number, optimizer in enumerate(optimizers)
        for position, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if name not in ("params", "param_names")
    }


def is_constant(value: Any) -> bool:
    kind = type(value)
    return kind in _CONSTANTS or (kind is tuple and _CONSTANTS.issuperset(map(type, value)))


def write_settings(optimizers: Sequence[Optimizer], settings: Mapping[Setting, Any]) -> None:
    for (number, position, name), value in settings.items():
        group = optimizers[number].param_groups[position]
        current = group.get(name)
        if type(value) is float:
            group[name] = value
        elif isinstance(current, torch.Tensor) and isinstance(value, torch.Tensor):
            group[name] = value.to(current.device, copy=True)
        else:
            group[name] = copy_of(value)


def changes(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        key: value
        for key, value in after.items()
        if (old := before.get(key, _MISSING)) is not value and not same_value(old, value)
    }


def note_steps(optimizers: Sequence[Optimizer]) -> None:
    """They have stepped, but on workers or in kernels, where a scheduler's check cannot see it."""
    for each in optimizers:
        setattr(each, HAS_STEPPED, True)


def step_scheduler(scheduler: Any, *metric: float) -> None:
    note_steps([scheduler.optimizer])
    try:
        scheduler.step(*metric)
    except Exception as error:
        name = type(getattr(scheduler, "scheduler", scheduler)).__name__
        advice = (
            " Size a schedule as for a plain loop: by the steps of all workers together, over all "
            "fits." * isinstance(error, ValueError | IndexError)
        )
        raise ParallelTrainError(
            f"{name}.step() raised {type(error).__name__}: {error}.{advice}"
        ) from error
