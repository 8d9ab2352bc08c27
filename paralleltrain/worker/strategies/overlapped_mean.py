"""Averaging gradients between machines on another thread, while the backward pass goes on.

Each element is averaged on its own, so the result does not depend on which gradients left early.
"""

import concurrent.futures
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from paralleltrain.compat.tensor_internals import write_count
from paralleltrain.diagnostics.timing import Phase, PhaseTimer
from paralleltrain.protocol.control_block import WorkerStatus
from paralleltrain.state.layout import Entry, flat_buffer_size
from paralleltrain.transport.tiered import TieredCollective
from paralleltrain.worker.on_device.gradients import GradientHook
from paralleltrain.worker.peers import BACKGROUND, is_in_background, wait_for_background
from paralleltrain.worker.strategies.gradient_mean import (
    FLAT,
    SENT,
    UNCHANGED,
    GradientAverager,
    Versions,
    having,
    versions_of,
)

# Each offer costs round trips in which the link is idle, so it waits for this much of the whole.
_MOST_OFFERS, _LEAST_BYTES = 16, 1 << 20


def is_worth_overlapping(entries: Sequence[Entry]) -> bool:
    return flat_buffer_size(entries) >= 2 * _LEAST_BYTES


class OverlappingAverager(GradientAverager):
    """Backward passes run within `collecting`, the last after `overlap`. Then comes the call."""

    def __init__(self, *arguments: Any, status: WorkerStatus, timer: PhaseTimer) -> None:
        super().__init__(*arguments)
        self._status, self._timer = status, timer
        self._numbers = {id(self._parameters[number]): number for number in self._views}
        self._offer_bytes = max(len(self._own) // _MOST_OFFERS, _LEAST_BYTES)
        self._executor = concurrent.futures.ThreadPoolExecutor(1, BACKGROUND)
        self._offers: list[concurrent.futures.Future[None]] = []
        self._begin()

    def add_hooks(self, handles: contextlib.ExitStack) -> None:
        handles.callback(self._executor.shutdown)
        hook = GradientHook(self.collect)
        for number in self._views:
            handles.enter_context(self._parameters[number].register_post_accumulate_grad_hook(hook))

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        collective = self._collective
        assert isinstance(collective, TieredCollective)
        self._begin()
        usual, collective.before_call = collective.before_call, self._give_way
        try:
            yield
        finally:
            collective.before_call = usual
            self._finish_offers()

    def __call__(self, before: Versions | None = None) -> None:
        super().__call__(before)
        self._begin()  # It would keep the gradients alive after `zero_grad`.

    def _begin(self) -> None:
        self._is_overlapping, self._unoffered_bytes = False, 0
        #: For each parameter: FLAT once its gradient is stored, and SENT once that is the mean.
        self._progress = bytearray(len(self._parameters))
        self._stored: dict[int, tuple[torch.Tensor | None, int]] = {}

    def overlap(self) -> None:
        self._is_overlapping = True

    def collect(self, parameter: torch.Tensor) -> None:
        number = self._numbers[id(parameter)]
        # Reentrant checkpointing reaches a shared weight twice, while the first may be travelling.
        if not self._is_overlapping or number in self._stored:
            return
        if super()._form(number, None) != FLAT:
            return
        with torch.no_grad():
            self._store(number)
        self._stored[number], self._progress[number] = versions_of([parameter])[0], FLAT
        self._unoffered_bytes += self._views[number].nbytes
        if self._unoffered_bytes >= self._offer_bytes:
            self._unoffered_bytes = 0
            self._offers.append(self._executor.submit(self._offer, self._offers[-1:]))

    def _offer(self, earlier: list[concurrent.futures.Future[None]]) -> None:
        """On the other thread: average all that every worker has stored, if all are offering."""
        for each in earlier:
            each.result()  # After a failure, the workers' messages no longer match.
        own = bytes(self._progress)
        if FLAT not in own or (offers := self._exchange.offer(own)) is None:
            return
        if FLAT in (forms := bytes(map(min, zip(*offers, strict=True)))):
            self._reduce(forms)
            for number in having(forms, FLAT):
                self._progress[number] = SENT

    def _give_way(self) -> None:
        """A pass with exchanges of its own, such as batch norm's, would wait for every offer."""
        if self._offers and not is_in_background():
            self._finish_offers()

    def _finish_offers(self) -> None:
        self._is_overlapping, offers, self._offers = False, self._offers, []
        while offers and offers[-1].cancel():
            offers.pop()
        if offers:
            with self._timer.during(Phase.EXCHANGE):
                wait_for_background(offers, self._status)

    def _is_as_stored(self, number: int) -> bool:
        gradient = self._parameters[number].grad
        stored, writes = self._stored.get(number, (None, 0))
        return gradient is not None and gradient is stored and write_count(gradient) == writes

    def _form(self, number: int, before: Versions | None) -> int:
        if self._is_as_stored(number):
            return self._progress[number]
        return max(super()._form(number, before), FLAT if number in self._stored else UNCHANGED)

    def _store(self, number: int) -> None:
        if not (self._progress[number] == FLAT and self._is_as_stored(number)):
            super()._store(number)
