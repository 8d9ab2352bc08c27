"""Steps in the driver on a device, which count only once the device has shown them to be finite.

The driver has no snapshot to go back to. So a flag on the device makes a fused optimizer leave out
the update whose gradients are not finite, and every later one. The host reads that a few steps on.
"""

import collections
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from paralleltrain.compat.optimizer_steps import Skip, has_step_hooks, is_fusable, try_fused_step
from paralleltrain.errors import NotFiniteError
from paralleltrain.input.cursor import Batch, Cursor
from paralleltrain.metrics.accumulator import LateAccumulator, MetricAccumulator
from paralleltrain.optim.groups import parameters_in
from paralleltrain.state.hyperparameters import read_settings, write_settings
from paralleltrain.state.train_state import TrainState
from paralleltrain.state.values import copy_of
from paralleltrain.worker.finite import FiniteCheck, Verdict
from paralleltrain.worker.strategies.base import RoundEnd, Strategy


@dataclass
class _Step:
    batches: list[Batch]
    #: The schedulers' states and the hyperparameters, from before it.
    schedule: tuple[list[Any], dict[Any, Any]]
    totals: LateAccumulator = field(default_factory=LateAccumulator)
    verdicts: list[Verdict] = field(default_factory=list)
    #: For each update: how many of the verdicts came before it, and the counts that it raised.
    updates: list[tuple[int, list[torch.Tensor]]] = field(default_factory=list)
    #: Of its last batch, once the host has done its part.
    position: int | None = None


class LateSteps(Strategy):
    """Any optimizer but torch's SGD, Adam and AdamW waits for the verdict before it steps.

    Args:
        fail: Makes the exception for an error at a position.
    """

    def __init__(
        self,
        state: TrainState,
        schedulers: Sequence[Any],
        cursor: Cursor,
        on_round: Callable[[MetricAccumulator], None],
        fail: Callable[[Exception, int], Exception],
    ) -> None:
        self._state, self._schedulers, self._cursor = state, schedulers, cursor
        self._on_round, self._fail = on_round, fail
        self._finite = FiniteCheck({}, state.job)
        self._fusable = {id(each) for each in state.optimizers if is_fusable(each)}
        self._steps: collections.deque[_Step] = collections.deque()
        self._flag: torch.Tensor | None = None
        self._since = time.perf_counter()
        #: The totals of the step that began last.
        self.latest = LateAccumulator()

    def begin(self, batches: list[Batch]) -> MetricAccumulator:
        states = [copy_of(each.state_dict()) for each in self._schedulers]
        self._steps.append(step := _Step(batches, (states, read_settings(self._state.optimizers))))
        self.latest = step.totals
        return step.totals

    def end(self, position: int) -> None:
        self._steps[-1].position = position

    def confirm(self, ahead: int) -> None:
        """Count the steps that have ended, except the last `ahead`, or raise for a failed one."""
        steps = self._steps
        while len(steps) > ahead and (position := steps[0].position) is not None:
            try:
                for verdict in steps[0].verdicts:
                    verdict.check()
            except NotFiniteError as error:
                self.withdraw()
                self._state.passes.after_failure(self._cursor, position)
                raise self._fail(error, position) from error
            try:
                steps[0].totals.settle()
            except ValueError as error:  # Its update has been made, so the next call counts it.
                raise self._fail(error, position) from error
            self._count(steps.popleft().totals)

    def withdraw(self) -> None:
        """Give back the batches of the steps that are not counted. Their updates were left out."""
        steps, self._steps, has_failed = self._steps, collections.deque(), False
        if len(steps) > 1 or steps[0].position is not None:
            states, settings = steps[0].schedule
            for scheduler, saved in zip(self._schedulers, states, strict=True):
                scheduler.load_state_dict(saved)
            write_settings(self._state.optimizers, settings)
        self._cursor.give_back([batch for step in steps for batch in step.batches])
        for step in steps:
            flags = [bool(each.has_failed) for each in step.verdicts]
            for before, counts in step.updates:
                for count in counts if has_failed or any(flags[:before]) else ():
                    count.sub_(1)
            has_failed |= any(flags)

    def after_backward(self, optimizer: Optimizer) -> None:
        if hasattr(optimizer, "found_inf"):  # With that, a GradScaler has it skip the step.
            return
        if (verdict := self._finite.watch_gradients(parameters_in(optimizer))) is not None:
            self._steps[-1].verdicts.append(verdict)
            flag = verdict.has_failed.float()
            self._flag = flag if self._flag is None else flag.maximum(self._flag)

    def optimizer_step(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        fuses = closure is None and id(optimizer) in self._fusable and not has_step_hooks(optimizer)
        if fuses and self._flag is not None:
            skip, own = Skip(self._flag, []), self._steps[-1]
            if try_fused_step(optimizer, True, skip):
                own.updates.append((len(own.verdicts), skip.counts))
                return None
        self._check_all()
        if closure is None:
            return step()

        def checked() -> Any:
            loss = closure()
            self._check_all()
            return loss

        return step(checked)

    def end_round(self, round: RoundEnd) -> None:
        pass

    def snapshot(self, round: RoundEnd) -> None:
        pass

    def _check_all(self) -> None:
        for step in self._steps:
            for verdict in step.verdicts:
                verdict.check()

    def _count(self, totals: MetricAccumulator) -> None:
        now = time.perf_counter()
        totals.seconds, self._since = now - self._since, now
        self._state.count_round(totals, self._cursor, needs_flush=False)
        # Once a listener has raised, the steps that are left are only counted.
        on_round, self._on_round = self._on_round, lambda _: None
        on_round(totals)
        self._on_round = on_round
