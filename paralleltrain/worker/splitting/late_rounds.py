"""The synchronous mode's rounds on a device, which the host ends before the device has."""

from collections import deque

from paralleltrain.errors import NotFiniteError
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.transport.device_collective import DeviceCollective
from paralleltrain.worker.finite import Verdict
from paralleltrain.worker.strategies.base import Context

#: The host queues no more than so many steps beyond the one that the device is at. That keeps the
#: device busy, and bounds the memory of the batches that are copied ahead.
MOST_STEPS_AHEAD = 2


def direct_group(context: Context) -> DeviceCollective | None:
    """None if the workers are on the CPU, or their tensors have to pass through the host."""
    if context.model_device.type == "cpu":
        return None
    group = context.collective.on_device
    return group if group.is_direct or group.size == 1 else None


class LateRounds:
    """Holds their totals until a snapshot, which is also the first to keep any of their weights."""

    def __init__(self, context: Context) -> None:
        self._finite, self._weights = context.finite, context.dense_weights
        self._rounds: list[tuple[int, MetricAccumulator]] = []
        self._verdicts: deque[tuple[Verdict, int | None]] = deque()
        #: The position of the batch to blame, once a check has failed.
        self.suspect: int | None = None

    def add(self, number: int, totals: MetricAccumulator, position: int | None) -> None:
        self._rounds.append((number, totals))
        if (verdict := self._finite.watch_weights(self._weights)) is not None:
            self._verdicts.append((verdict, position))
        self._check(MOST_STEPS_AHEAD)

    def settle(self) -> list[tuple[int, MetricAccumulator]]:
        """Wait for the device, and hand the rounds over. All workers must call this together."""
        self._check(0)
        rounds, self._rounds = self._rounds, []
        for _, totals in rounds:
            totals.settle()
        return rounds

    def _check(self, ahead: int) -> None:
        while len(self._verdicts) > ahead:
            verdict, position = self._verdicts.popleft()
            try:
                verdict.check()
            except NotFiniteError:
                self.suspect = position
                raise
