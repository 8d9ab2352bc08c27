"""Hyperparameters. Schedulers run in the caller alone, and each step carries what they set."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from paralleltrain.engine.state import same_value, snapshot
from paralleltrain.errors import ParallelTrainError

#: (optimizer number, group number, name)
Setting = tuple[int, int, str]

_STEPS_BETWEEN_MARKS = 1024
_MISSING = object()
_CONSTANTS = frozenset((float, int, bool, str, type(None)))


def read_settings(optimizers: Sequence[Optimizer]) -> dict[Setting, Any]:
    return {
        (number, position, name): value if _is_constant(value) else snapshot(value)
        for number, optimizer in enumerate(optimizers)
        for position, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if name not in ("params", "param_names")
    }


def _is_constant(value: Any) -> bool:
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
            group[name] = snapshot(value)


def changes(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        key: value
        for key, value in after.items()
        if (old := before.get(key, _MISSING)) is not value and not same_value(old, value)
    }


def step_scheduler(scheduler: Any, *metric: float) -> None:
    # The optimizer has stepped, but on the workers, where torch's check for that cannot see it.
    scheduler.optimizer._opt_called = True
    try:
        scheduler.step(*metric)
    except Exception as error:
        raise ParallelTrainError(
            f"{type(scheduler).__name__}.step() raised {type(error).__name__}: {error}. Size a "
            "schedule as for a plain loop: by the steps of all workers together, over all fits."
        ) from error


class _Mark(NamedTuple):
    steps: int
    states: list[Any]
    settings: dict[Setting, Any]


class Schedule:
    """Steps the per-step schedulers as batches are dealt, and back if those are not trained.

    Args:
        by_samples: Sets a step's hyperparameters, given the samples before it and in it.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
        by_samples: Callable[[int, int], None] | None,
    ) -> None:
        self._by_samples = by_samples
        self._optimizers = optimizers
        self._schedulers = schedulers
        self._known: list[dict[Setting, Any]] = []
        self._current: dict[Setting, Any] = {}
        self._marks: deque[_Mark] = deque()
        #: In steps of the schedulers.
        self._dealt = 0
        self._committed = 0
        #: For each step that is dealt and not committed, the batches dealt up to its end.
        self._ends: deque[int] = deque()
        self._batches_dealt = 0
        self._batches_committed = 0

    def note_loaded(self, workers: int) -> None:
        """Every worker now has the caller's settings."""
        self._known = [read_settings(self._optimizers)] * workers

    def begin(self) -> None:
        self._dealt = self._committed = self._batches_dealt = self._batches_committed = 0
        self._ends.clear()
        self._marks.clear()
        self._current = read_settings(self._optimizers)

    def prepare(self, samples_before: int, samples: int) -> None:
        """Before `deal`."""
        if self._by_samples is not None:
            self._by_samples(samples_before, samples)
            if changes(self._current, settings := read_settings(self._optimizers)):
                self._current = settings

    def deal(
        self, slots: Sequence[int], batches: int, is_complete: bool
    ) -> list[dict[Setting, Any] | None]:
        """What each of `slots` must change for the next step of the data."""
        current, changed = self._current, []
        for slot in slots:
            known, self._known[slot] = self._known[slot], current
            changed.append(None if current is known else changes(known, current))
        self._batches_dealt += batches
        if self._schedulers and is_complete:
            self._ends.append(self._batches_dealt)
            if self._dealt % _STEPS_BETWEEN_MARKS == 0:
                states = [snapshot(scheduler.state_dict()) for scheduler in self._schedulers]
                self._marks.append(_Mark(self._dealt, states, current))
            self._dealt += 1
            self._step()
            self._current = read_settings(self._optimizers)
        return changed

    def commit(self, batches: int) -> None:
        self._batches_committed += batches
        while self._ends and self._ends[0] <= self._batches_committed:
            self._ends.popleft()
            self._committed += 1
        while len(self._marks) > 1 and self._marks[1].steps <= self._committed:
            self._marks.popleft()

    def rewind(self) -> None:
        """Leave the schedulers where a plain loop over the committed steps would have."""
        if self._batches_dealt > self._batches_committed:
            # Workers skipped steps, and with them changes that were taken as known.
            self._known = [{} for _ in self._known]
        if self._dealt <= self._committed:
            return
        mark = self._marks[0]
        for scheduler, state in zip(self._schedulers, mark.states, strict=True):
            scheduler.load_state_dict(snapshot(state))
        write_settings(self._optimizers, mark.settings)
        for _ in range(self._committed - mark.steps):
            self._step()
        self._dealt = self._committed

    def accept(self, settings: Mapping[Setting, Any]) -> None:
        """Take over what a train_step or the optimizer itself changed on worker 0."""
        write_settings(self._optimizers, settings)
        self._known[0] = {**self._known[0], **settings}

    def _step(self) -> None:
        for scheduler in self._schedulers:
            step_scheduler(scheduler)
