"""Frequencies, and values that change with the samples or sweeps trained, in CNTK's forms."""

import bisect
import enum
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from paralleltrain import checks
from paralleltrain.listeners.trigger import Trigger

RATE, MOMENTUM, SIZE = "learning rate", "momentum", "minibatch size"


class DataUnit(enum.Enum):
    """What a frequency `(n, unit)` counts. A plain number counts samples."""

    sample = "sample"
    minibatch = "minibatch"
    #: One pass over the source.
    sweep = "sweep"


def parse_frequency(name: str, value: Any) -> Trigger | None:
    """None for 0, which turns an action off. With no period, an action comes only at the end."""
    if value is None:
        return Trigger()
    count, unit = value if isinstance(value, tuple) and len(value) == 2 else (value, "sample")
    unit = checks.member(DataUnit, f"{name}'s unit", unit)
    count = checks.whole_number(name, count, 0)
    period = {"sample": "samples", "minibatch": "batches", "sweep": "epochs"}[unit.value]
    return Trigger(**{period: count}) if count else None


@dataclass(frozen=True)
class Schedule:
    """The last value persists."""

    kind: str
    values: tuple[Any, ...]
    #: The epochs after which each value but the last gives way.
    ends: tuple[int, ...]
    #: In samples; None for a sweep.
    epoch_size: int | None
    #: The minibatch size that the values are meant for, if they are to follow the real one.
    reference_size: int | None = None

    def at(self, samples: int, sweep: int, minibatch_size: int = 1) -> Any:
        epoch = sweep if self.epoch_size is None else samples // self.epoch_size
        value = self.values[bisect.bisect_right(self.ends, epoch)]
        if self.reference_size is None:
            return value
        ratio = minibatch_size / self.reference_size
        return value * ratio if self.kind == RATE else value**ratio


def learning_parameter_schedule(
    lr: Any, minibatch_size: int | None = None, epoch_size: int | None = None
) -> Schedule:
    """Learning rates: a number, a list with one for each epoch, or a list of (epochs, number).

    Args:
        minibatch_size: The rates are for this size R, and a minibatch of B samples gets B / R
            times them. 1 makes them rates per sample.
        epoch_size: In samples. Default: one sweep.
    """
    return _make(RATE, lr, partial(checks.number, "lr", at_least=0), epoch_size, minibatch_size)


def momentum_schedule(
    momentum: Any, epoch_size: int | None = None, minibatch_size: int | None = None
) -> Schedule:
    """Momenta, in the forms of `learning_parameter_schedule`. B samples get m ** (B / R)."""
    check = partial(checks.number, "momentum", at_least=0, below=1)
    return _make(MOMENTUM, momentum, check, epoch_size, minibatch_size)


def momentum_as_time_constant_schedule(momentum: Any, epoch_size: int | None = None) -> Schedule:
    """Momenta as time constants in samples. A minibatch of B samples gets exp(-B / that)."""

    def per_sample(value: Any) -> float:
        constant = checks.number("A time constant", value, at_least=0)
        return math.exp(-1 / constant) if constant else 0.0

    return _make(MOMENTUM, momentum, per_sample, epoch_size, 1)


def minibatch_size_schedule(schedule: Any, epoch_size: int | None = None) -> Schedule:
    """Global minibatch sizes, in the forms of `learning_parameter_schedule`."""
    check = partial(checks.whole_number, "A minibatch size", minimum=1)
    return _make(SIZE, schedule, check, epoch_size, None)


_MAKERS: dict[str, Callable[[Any], Schedule]] = {
    RATE: learning_parameter_schedule,
    MOMENTUM: momentum_schedule,
    SIZE: minibatch_size_schedule,
}


def as_schedule(name: str, value: Any, kind: str) -> Schedule:
    make = _MAKERS[kind]
    schedule = value if isinstance(value, Schedule) else make(value)
    if schedule.kind != kind:
        raise TypeError(f"{name} takes a {make.__name__}, not a schedule of {schedule.kind}s.")
    return schedule


def _make(
    kind: str, given: Any, check: Callable[[Any], Any], epoch_size: Any, reference_size: Any
) -> Schedule:
    entries = list(given) if isinstance(given, list | tuple) else [given]
    pairs = [each if isinstance(each, list | tuple) else (1, each) for each in entries]
    if not pairs or any(len(each) != 2 for each in pairs):
        raise ValueError(
            f"A schedule of {kind}s is a number, a list of them, or a list of (epochs, number), "
            f"not {given!r}."
        )
    counts = [checks.whole_number("A schedule's count of epochs", each[0], 1) for each in pairs]
    return Schedule(
        kind,
        tuple(check(each[1]) for each in pairs),
        tuple(itertools.accumulate(counts[:-1])),
        checks.count_or_none("epoch_size", epoch_size),
        checks.count_or_none("minibatch_size", reference_size),
    )
