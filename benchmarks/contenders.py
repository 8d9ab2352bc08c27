"""Everyone who runs in the race, behind one call."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from benchmarks import loops, ours, warm
from benchmarks.peers import PeerGroup
from benchmarks.runs import Outcome, Run
from paralleltrain.system.resources import usable_cores

#: The first averages on workers. The second has default settings, and the joined batch.
OURS, DEFAULT = "paralleltrain", "default settings"
TUNED, TUTORIAL = "tuned", "tutorial"


def name_of(peer: str, style: str) -> str:
    return f"{peer}, {style}"


def peer_of(name: str) -> str:
    return name.partition(", ")[0]


class Contenders:
    def __init__(self, workers: int, stack: contextlib.ExitStack) -> None:
        self.workers = workers
        self._stack = stack
        self._warm: set[tuple[str, str]] = set()

    @functools.cached_property
    def group(self) -> PeerGroup:
        return self._start(self.workers)

    @functools.cached_property
    def _alone(self) -> PeerGroup:
        return self._start(1)

    def train(self, name: str, run: Run) -> Outcome:
        if name in (OURS, DEFAULT):
            return ours.train(run, averages=name == OURS)
        peer, tuned = peer_of(name), not name.endswith(TUTORIAL)
        group = self._alone if peer == loops.ONE_PROCESS else self.group
        if (name, run.task) not in self._warm and not run.source.quick:
            self._warm.add((name, run.task))
            group.call(loops.train, peer, tuned, replace(run, steps=run.period, target=None))
        return max(group.call(loops.train, peer, tuned, run), key=lambda each: each.seconds)

    def _start(self, size: int) -> PeerGroup:
        group = PeerGroup(size, max(usable_cores() // size, 1))
        return self._stack.enter_context(contextlib.closing(group))


@contextlib.contextmanager
def started(workers: int) -> Iterator[Contenders]:
    with warm.workers_kept(), contextlib.ExitStack() as stack:
        yield Contenders(workers, stack)
