"""`Trigger`: when something that is done "every n" is next due."""

import math
import time
from dataclasses import dataclass


@dataclass(kw_only=True)
class Trigger:
    """Due once a count reaches the next multiple of its period, or once `seconds` have passed.

    A period of None is never due. Marks are multiples, not distances from the last restart, so
    they do not drift when a round runs past one, and a resumed run finds the same ones.
    """

    batches: int | None = None
    samples: int | None = None
    epochs: int | None = None
    steps: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        self.restart()

    def restart(self, batches: int = 0, samples: int = 0, epochs: int = 0, steps: int = 0) -> None:
        """Wait for the first marks beyond these counts, and start the clock again."""
        self.due_at_batches = next_multiple(batches, self.batches)
        self.due_at_samples = next_multiple(samples, self.samples)
        self.due_at_steps = next_multiple(steps, self.steps)
        self._due_at_epochs = next_multiple(epochs, self.epochs)
        self._due_at_time = time.monotonic() + (self.seconds or math.inf)

    def is_due(self, batches: int = 0, samples: int = 0, epochs: int = 0, steps: int = 0) -> bool:
        """At these counts. Without any, only the clock can make it due."""
        return (
            batches >= self.due_at_batches
            or samples >= self.due_at_samples
            or steps >= self.due_at_steps
            or epochs >= self._due_at_epochs
            or time.monotonic() >= self._due_at_time
        )

    def fires(self, batches: int = 0, samples: int = 0, epochs: int = 0, steps: int = 0) -> bool:
        """Like `is_due`, and restarts from these counts if it is."""
        is_due = self.is_due(batches, samples, epochs, steps)
        if is_due:
            self.restart(batches, samples, epochs, steps)
        return is_due


def next_multiple(count: int, period: int | None) -> float:
    return math.inf if period is None else count - count % period + period
