"""Running totals of loss and metrics, which add up across steps, workers and rounds."""

import functools
import itertools
import math
import operator
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from paralleltrain.metrics.late import Late, now

#: Among a round's `sums`, where workers cache rows of tables.
CACHE_HIT_RATE = "cache_hit_rate"


@dataclass
class MetricAccumulator:
    batches: int = 0
    samples: int = 0
    bytes_sent: int = 0
    #: Time spent training, as worker 0 saw it.
    seconds: float = 0.0
    #: For each name, its weighted sum and its weight.
    sums: dict[str, list[float]] = field(default_factory=dict)
    #: The same, for a sync rule's density and threshold.
    sharing: dict[str, list[float]] = field(default_factory=dict)
    #: The largest loss of a batch; NaN if any was.
    max_loss: float = -math.inf
    #: The optimizer steps that these batches complete. Only the driver counts them.
    steps: int = 0

    def record(self, name: str, total: float, weight: float) -> None:
        _accumulate(self.sums, name, total, weight)

    def when_read(self, record: Callable[..., None], *values: Any) -> None:
        """Call `record` with these values, of which any may be `Late`. This one waits for them."""
        record(*map(now, values))

    def settle(self, ahead: int = 0) -> None:
        """Make the calls that `when_read` has put off. The last `ahead` only if they are ready."""

    def note_sharing(self, density: float | None, threshold: float | None, elements: int) -> None:
        for name, value in (("density", density), ("threshold", threshold)):
            if value is not None:
                _accumulate(self.sharing, name, float(value) * elements, elements)

    def record_means(
        self, means: Mapping[str, float], weight: float, loss_weight: float | None = None
    ) -> None:
        """`loss_weight` is what the loss is a mean over, if that differs from the `weight`."""
        loss_weight = weight if loss_weight is None else loss_weight
        for name, mean in means.items():
            own = loss_weight if name == "loss" or (not loss_weight and mean != mean) else weight
            self.record(name, mean * own, own)
        if loss_weight > 0 and "loss" in means:
            self._note_loss(means["loss"])

    def _note_loss(self, loss: float) -> None:
        if loss > self.max_loss or math.isnan(loss):
            self.max_loss = loss

    def add(self, other: "MetricAccumulator") -> None:
        self.batches += other.batches
        self.steps += other.steps
        self.samples += other.samples
        self.bytes_sent += other.bytes_sent
        self.seconds += other.seconds
        self._note_loss(other.max_loss)
        for name, (total, weight) in other.sums.items():
            _accumulate(self.sums, name, total, weight)
        for name, (total, weight) in other.sharing.items():
            _accumulate(self.sharing, name, total, weight)

    def add_copies(self, other: "MetricAccumulator", count: int) -> None:
        """With the bits of so many calls of `add`, but no Python for each."""

        def added(first: float, each: float) -> float:
            return functools.reduce(operator.add, itertools.repeat(each, count), first)

        self.batches += other.batches * count
        self.samples += other.samples * count
        self.bytes_sent += other.bytes_sent * count
        self.seconds += other.seconds * count
        self._note_loss(other.max_loss)
        for own, others in ((self.sums, other.sums), (self.sharing, other.sharing)):
            for name, (total, weight) in others.items():
                sums = own.setdefault(name, [0.0, 0.0])
                if weight > 0:
                    sums[:] = added(sums[0], total), added(sums[1], weight)

    @property
    def has_finite_loss(self) -> bool:
        return "loss" not in self.sums or math.isfinite(self.sums["loss"][0])

    @property
    def loss(self) -> float:
        return self.means().get("loss", float("nan"))

    def means(self) -> dict[str, float]:
        return _means(self.sums)

    def weights(self) -> dict[str, float]:
        return {name: weight for name, (_, weight) in self.sums.items()}

    def sharing_means(self) -> dict[str, float]:
        return _means(self.sharing)

    def to_wire(self) -> list[object]:
        """The constructor's arguments, up to the steps."""
        return list(vars(self).values())[:-1]


class LateAccumulator(MetricAccumulator):
    """For steps on a device. Its sums are whole only after `settle`."""

    __slots__ = ("_waiting",)  # Out of `vars`, which are stored and sent.

    def __init__(self, *fields: Any, **named: Any) -> None:
        super().__init__(*fields, **named)
        self._waiting: deque[Late] = deque()

    def when_read(self, record: Callable[..., None], *values: Any) -> None:
        self._waiting.append(Late(record, *values))

    def settle(self, ahead: int = 0) -> None:
        waiting = self._waiting
        while waiting and (len(waiting) > ahead or waiting[0].is_ready):
            waiting.popleft().result()


def _accumulate(table: dict[str, list[float]], name: str, total: float, weight: float) -> None:
    sums = table.setdefault(name, [0.0, 0.0])
    # A mean over nothing is often NaN, and must not spoil the rest.
    if weight > 0:
        sums[0] += total
        sums[1] += weight


def _means(table: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: total / weight if weight else math.nan for name, (total, weight) in table.items()}
