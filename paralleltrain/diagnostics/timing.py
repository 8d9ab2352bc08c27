"""Where a worker's time goes, while a profiler asks."""

import contextlib
import enum
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from paralleltrain.compat.optimizer_steps import takes_hooks
from paralleltrain.transport.collective import Collective, Reduction

#: Of each worker, for the trace. The totals go on beyond these.
MOST_SPANS = 100_000


class Phase(enum.IntEnum):
    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    ENCODING = 4
    EXCHANGE = 5
    WAITING = 6
    #: Between segments: listeners, validation and checkpoints.
    CALLER = 7


class Timings(NamedTuple):
    """What one worker measured in a segment. Times are of a clock that the whole host shares."""

    batches: int
    weight: float
    #: For each Phase.
    seconds: list[float]
    #: [phase, start, stop]
    spans: list[list[Any]]
    #: Measured in the user's process, which counts as worker 0.
    in_process: bool = False


#: For each operator: calls, and the total, least and most seconds of its own.
Operators = dict[str, list[float]]


class PhaseTimer:
    """A worker is always in one phase, so the phases add up to the time that has passed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_cuda = device.type == "cuda"
        self._thread = threading.get_ident()
        self._recordings: list[Any] = []
        self._is_recording = False
        self.begin(operators=False)

    def begin(self, operators: bool, sync_gpu: bool = True) -> None:
        """Forget any earlier fit."""
        self.is_on = False
        self._wants_operators, self._syncs = operators, sync_gpu
        self._phase, self._since = Phase.DATA, 0.0
        self._spans_left = MOST_SPANS
        if operators:  # The first start is slow, and peers must not be timed waiting for it.
            self._record(True)
        self._record(False)
        self._recordings.clear()
        self._clear()

    def begin_step(self, timed: bool) -> None:
        if timed or self.is_on:
            self.switch(Phase.DATA)
            self._record(timed and self._wants_operators)
            self.is_on, self._since = timed, time.perf_counter()

    def count_step(self, batches: int, weight: float) -> None:
        if self.is_on:
            self._batches += batches
            self._weight += weight

    def switch(self, phase: Phase) -> None:
        if not self.is_on:
            return
        if self._syncs and self._device.type != "cpu":  # Kernels run behind their calls.
            torch.get_device_module(self._device).synchronize(self._device)
        now = time.perf_counter()
        self._seconds[self._phase] += now - self._since
        if self._spans and self._spans[-1][::2] == [self._phase, self._since] and self._spans_left:
            self._spans[-1][2] = now
        elif self._spans_left:
            self._spans_left -= 1
            self._spans.append([int(self._phase), self._since, now])
        self._phase, self._since = phase, now

    def during(self, phase: Phase) -> contextlib.AbstractContextManager[None]:
        # An exchange in the background takes no time from training.
        if self.is_on and threading.get_ident() == self._thread:
            return self._during(phase)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around what is no part of the training, and so counts for no phase or operator."""
        was_on, was_recording = self.is_on, self._is_recording
        self.switch(self._phase)
        self._record(False)
        self.is_on = False
        yield
        self._record(was_recording)
        self.is_on, self._since = was_on, time.perf_counter()

    @contextlib.contextmanager
    def inside_users_step(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """Time a train_step's backward and optimizer. The rest of it counts as forward."""
        backward = torch.autograd.backward

        def timed_backward(*arguments: Any, **options: Any) -> None:
            with self.during(Phase.BACKWARD):
                backward(*arguments, **options)

        def begin_optimizer(*_: Any) -> None:
            stepping.enter_context(self.during(Phase.OPTIMIZER))

        with contextlib.ExitStack() as undo, contextlib.ExitStack() as stepping:
            undo.callback(setattr, torch.autograd, "backward", backward)
            torch.autograd.backward = timed_backward
            for optimizer in filter(takes_hooks, optimizers):
                undo.enter_context(optimizer.register_step_pre_hook(begin_optimizer))
                undo.enter_context(optimizer.register_step_post_hook(lambda *_: stepping.close()))
            yield

    def take(self) -> list[Any] | None:
        """The Timings since the last call, if any, at the end of a segment."""
        self.switch(Phase.CALLER)
        if not any(self._seconds):
            return None
        taken = Timings(self._batches, self._weight, self._seconds, self._spans)
        self._clear()
        return list(taken)

    def pause_operators(self) -> None:
        """Until the next timed step."""
        self._record(False)

    def end(self) -> Operators:
        """Reading the recordings is slow, so it waits until nothing is timed any more."""
        self._record(False)
        found: Operators = {}
        for event in (event for each in self._recordings for event in each.function_events):
            own = event.self_device_time_total if self._is_cuda else event.self_cpu_time_total
            add_operator(found, event.name, [1, own / 1e6, own / 1e6, own / 1e6])
        self.begin(operators=False)
        return found

    @contextlib.contextmanager
    def _during(self, phase: Phase) -> Iterator[None]:
        earlier = self._phase
        self.switch(phase)
        yield
        self.switch(earlier)

    def _clear(self) -> None:
        self._batches, self._weight = 0, 0.0
        self._seconds = [0.0] * len(Phase)
        self._spans: list[list[Any]] = []

    def _record(self, wanted: bool) -> None:
        if wanted and not self._is_recording:
            device = "cuda" if self._is_cuda else None
            self._recordings.append(torch.autograd.profiler.profile(use_device=device).__enter__())
        elif self._is_recording and not wanted:
            self._recordings[-1].__exit__(None, None, None)
        self._is_recording = wanted


def add_operator(table: Operators, name: str, figures: Sequence[float]) -> None:
    calls, total, least, most = figures
    old = table.get(name, [0, 0.0, least, most])
    table[name] = [old[0] + calls, old[1] + total, min(old[2], least), max(old[3], most)]


class TimedCollective(Collective):
    """Counts the calls of another collective as one phase."""

    def __init__(self, inner: Collective, timer: PhaseTimer, phase: Phase) -> None:
        super().__init__(inner.rank, inner.size, lambda: None)
        self.shares_memory = inner.shares_memory
        self._inner, self._timer, self._phase = inner, timer, phase

    def all_gather(self, payload: bytes) -> list[bytes]:
        with self._timer.during(self._phase):
            return self._inner.all_gather(payload)

    def all_to_all(self, payloads: Sequence[bytes]) -> list[bytes]:
        with self._timer.during(self._phase):
            return self._inner.all_to_all(payloads)

    def all_reduce(self, reductions: Sequence[Reduction]) -> None:
        with self._timer.during(self._phase):
            self._inner.all_reduce(reductions)
