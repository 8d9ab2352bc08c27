"""Hyperparameters. Schedulers run in the driver alone, and each step carries what they set."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer

from paralleltrain.state.hyperparameters import (
    Setting,
    changes,
    note_steps,
    read_settings,
    step_scheduler,
    write_settings,
)
from paralleltrain.state.values import copy_of

_STEPS_BETWEEN_SAVES = 1024


class _Saved(NamedTuple):
    steps: int
    states: list[Any]
    settings: dict[Setting, Any]


class Schedule:
    """Steps the per-step schedulers as batches are dispatched, and back if those are not trained.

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
        #: What each rank has, and under None what those have that are not listed.
        self._known: dict[int | None, dict[Setting, Any]] = {None: {}}
        self._current: dict[Setting, Any] = {}
        self._saved: deque[_Saved] = deque()
        #: In steps of the schedulers.
        self._dispatched = 0
        self._committed = 0
        #: For each step that is dispatched and not committed, the batches dispatched up to its end.
        self._ends: deque[int] = deque()
        self._batches_dispatched = 0
        self._batches_committed = 0

    def note_loaded(self) -> None:
        """Every worker now has the driver's settings."""
        self._known = {None: read_settings(self._optimizers)}

    def begin(self) -> None:
        self._dispatched = self._committed = self._batches_dispatched = self._batches_committed = 0
        self._ends.clear()
        self._saved.clear()
        self._current = read_settings(self._optimizers)

    def prepare(self, samples_before: int, samples: int) -> None:
        """Before `dispatch`."""
        if self._by_samples is not None:
            self._by_samples(samples_before, samples)
            if changes(self._current, settings := read_settings(self._optimizers)):
                self._current = settings

    def dispatch(
        self, rank: int | None, batches: int, is_complete: bool
    ) -> dict[int | None, dict[Setting, Any] | None]:
        """What must change for the next step of the data, which goes to `rank` or else to all.

        The result is by rank, and has under None what holds for those that it does not list.
        """
        current = self._current
        if rank is None:
            known, self._known = self._known, {None: current}
        else:
            known = {rank: self._known.get(rank, self._known[None])}
            self._known[rank] = current
        changed = {r: None if own is current else changes(own, current) for r, own in known.items()}
        self._batches_dispatched += batches
        if self._schedulers and is_complete:
            self._ends.append(self._batches_dispatched)
            if self._dispatched % _STEPS_BETWEEN_SAVES == 0:
                states = [copy_of(scheduler.state_dict()) for scheduler in self._schedulers]
                self._saved.append(_Saved(self._dispatched, states, current))
            self._dispatched += 1
            self._step()
            self._current = read_settings(self._optimizers)
        return changed

    def commit(self, batches: int) -> None:
        if batches and not self._batches_committed:
            note_steps(self._optimizers)
        self._batches_committed += batches
        while self._ends and self._ends[0] <= self._batches_committed:
            self._ends.popleft()
            self._committed += 1
        while len(self._saved) > 1 and self._saved[1].steps <= self._committed:
            self._saved.popleft()

    def rewind(self) -> None:
        """Leave the schedulers where a plain loop over the committed steps would have."""
        if self._batches_dispatched > self._batches_committed:
            # Workers skipped steps, and with them changes that were taken as known.
            self._known = {None: {}}
        if self._dispatched <= self._committed:
            return
        saved = self._saved[0]
        for scheduler, state in zip(self._schedulers, saved.states, strict=True):
            scheduler.load_state_dict(copy_of(state))
        write_settings(self._optimizers, saved.settings)
        for _ in range(self._committed - saved.steps):
            self._step()
        self._dispatched = self._committed

    def accept(self, settings: Mapping[Setting, Any]) -> None:
        """Take over what a train_step or the optimizer itself changed on worker 0."""
        write_settings(self._optimizers, settings)
        if settings:
            self._known[0] = {**self._known.get(0, self._known[None]), **settings}

    def _step(self) -> None:
        for scheduler in self._schedulers:
            step_scheduler(scheduler)
