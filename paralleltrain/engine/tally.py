"""Running totals of loss and metrics, which add up across steps, workers and rounds."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Tally:
    batches: int = 0
    samples: int = 0
    bytes_sent: int = 0
    #: Time spent training, as worker 0 saw it.
    seconds: float = 0.0
    #: For each name, its weighted sum and its weight.
    sums: dict[str, list[float]] = field(default_factory=dict)

    def record(self, name: str, total: float, weight: float) -> None:
        sums = self.sums.setdefault(name, [0.0, 0.0])
        # A mean over nothing is often NaN, and must not spoil the rest.
        if weight > 0:
            sums[0] += total
            sums[1] += weight

    def record_means(self, means: Mapping[str, float], weight: float) -> None:
        for name, mean in means.items():
            self.record(name, mean * weight, weight)

    def add(self, other: "Tally") -> None:
        self.batches += other.batches
        self.samples += other.samples
        self.bytes_sent += other.bytes_sent
        self.seconds += other.seconds
        for name, (total, weight) in other.sums.items():
            self.record(name, total, weight)

    @property
    def weight(self) -> float:
        return self.sums["loss"][1] if "loss" in self.sums else 0.0

    @property
    def loss(self) -> float:
        return self.means().get("loss", float("nan"))

    def means(self) -> dict[str, float]:
        return {
            name: total / weight if weight else float("nan")
            for name, (total, weight) in self.sums.items()
        }

    def to_wire(self) -> list[object]:
        """The constructor's arguments."""
        return [self.batches, self.samples, self.bytes_sent, self.seconds, self.sums]
