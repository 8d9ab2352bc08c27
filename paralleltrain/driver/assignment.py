"""Which worker takes each step, and when a round is whole."""

import heapq
import math
from collections import deque

# However slow one worker is, the others take at most so many steps for each of its own.
_MOST_STEPS_FOR_ONE = 32
# The part that the latest step has in a worker's measured pace.
_STEP_GAIN = 0.05
# Paces that differ by less than this are taken for noise.
_TOLERANCE = 1.15


class RoundRobin:
    """Step k of a pass goes to worker k mod W."""

    #: Dispatching further ahead than so many steps would act on stale knowledge.
    most_ahead = math.inf

    def __init__(self, workers: int, steps_each: int = 1) -> None:
        self._workers = workers
        self._length = workers * steps_each
        self._taken = 0

    def begin(self, steps_taken: int) -> None:
        """Begin a round, which may hold some steps already."""
        self._taken = steps_taken

    def take(self, step: int) -> int:
        """The rank for this step of the pass."""
        self._taken += 1
        return step % self._workers

    def take_for_all(self) -> None:
        """Count a step that all workers share."""
        self._taken += self._workers

    @property
    def is_round_whole(self) -> bool:
        return self._taken >= self._length

    def note(self, rank: int, steps: int, seconds: float) -> None:
        """What a worker did in a round, and how long that took it without any waiting."""


class LoadBalancer(RoundRobin):
    """Each step goes to the worker that will be free first, going by its pace so far.

    The slowest takes `steps_each` in a round, and the others as many as fit into that time.
    """

    def __init__(self, workers: int, steps_each: int) -> None:
        self._steps_each = steps_each
        #: In seconds for a step; 0 until it is known.
        self._paces = [0.0] * workers
        self._rounds_noted = [0] * workers
        #: Left to `begin`: it is as long as a round, and most runs never balance.
        self._order: deque[int] = deque()

    def begin(self, steps_taken: int) -> None:
        quotas = self._quotas()
        starts = ([(n / quota, rank) for n in range(quota)] for rank, quota in enumerate(quotas))
        order = [rank for _, rank in heapq.merge(*starts)]
        self._order = deque(order[min(steps_taken, len(order) - 1) :])
        self.most_ahead = len(order) * (2 + min(*self._rounds_noted, 6))

    def take(self, step: int) -> int:
        return self._order.popleft()

    @property
    def is_round_whole(self) -> bool:
        return not self._order

    def note(self, rank: int, steps: int, seconds: float) -> None:
        if not steps or not 0 < seconds < math.inf:
            return
        self._rounds_noted[rank] += 1
        # The first round pays for warming up, so the second replaces it.
        is_early = self._rounds_noted[rank] <= 2
        gain = 1 if is_early else 1 - (1 - _STEP_GAIN) ** steps
        self._paces[rank] = gain * seconds / steps + (1 - gain) * self._paces[rank]

    def _quotas(self) -> list[int]:
        paces = self._paces if all(self._paces) else [1.0] * len(self._paces)
        leads = (min(max(paces) / pace, _MOST_STEPS_FOR_ONE) for pace in paces)
        return [round(self._steps_each * (lead if lead > _TOLERANCE else 1)) for lead in leads]
