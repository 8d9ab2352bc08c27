"""Loading a data set's batches on every core, for steps that run in the driver.

The cores take turns: all load some batches, and then all train on them. Loading beside torch's
threads would hold those up at every operator. A batch depends only on its indices and its seed, so
a clock may decide who loads it.
"""

import contextlib
import functools
import logging
import math
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from paralleltrain.compat.openmp import on_one_thread
from paralleltrain.config.settings import Settings
from paralleltrain.input import probing
from paralleltrain.input.batches import leaves_of
from paralleltrain.input.indices import Fetcher
from paralleltrain.input.positions import batch_checksum
from paralleltrain.input.references import Snapshot
from paralleltrain.input.seeds import derive_seed, seed_generators
from paralleltrain.launch.forks import CAN_FORK, ForkError, Forks
from paralleltrain.serialization import pickling
from paralleltrain.serialization.tensors import is_dense
from paralleltrain.system.resources import usable_cores

logger = logging.getLogger("paralleltrain")

_MOST_FORKS = 16
# What forking costs: each fork, and the page faults that the driver takes afterwards.
_FORK_SECONDS, _FAULT_SECONDS = 0.04, 0.4
# The driver loads so much by itself first, to see how long a batch takes.
_FIRST_BATCHES, _FIRST_SECONDS = 2, 0.05
# Each failure makes the next try wait so many times as long.
_BACKOFF = 8
# A quicker batch is not worth sending.
_LEAST_SECONDS = 3e-4
# A fork's work in one turn, and the most that a turn's batches take together.
_TURN_SECONDS, _TURN_BYTES = 0.25, 1 << 27
# Turns in a row that the driver would have loaded sooner by itself.
_MOST_SLOW_TURNS = 3
# Forks that mostly wait, as for a network, load the next turn during the steps.
_LEAST_BUSY = 0.4

#: Takes note of what a loader shares with the run. None if it must not be read ahead.
Watch = Callable[[Any], Snapshot | None]


class Order(NamedTuple):
    seed: int
    indices: list[Any]


class ParallelLoading:
    """It forks only while loading has no effect but the batch, and nothing changes the data."""

    def __init__(self, loader: Any, watch: Watch, settings: Settings) -> None:
        self.loader, self._watch, self._timeout = loader, watch, settings.timeout
        self.fetcher = Fetcher(loader.dataset, loader.collate_fn)
        self._count = min(usable_cores(), _MOST_FORKS)
        is_allowed = CAN_FORK and self._count > 1 and settings.prefetch_buffer != 0
        self._may_fork = is_allowed and probing.may_be_forked(loader)
        self._forks: Forks | None = None
        self._shared = Snapshot((), ())
        self._loaded: dict[int, tuple[list[Any], bytes]] = {}
        self._submitted: Sequence[Order] = ()
        self._cost = self._count * _FORK_SECONDS + _FAULT_SECONDS
        #: About how many batches are yet to be loaded, as far as that is known.
        self.expected = 0.0
        #: What the driver has loaded since the last forks ended, and the size of its last batch.
        self._seconds, self._batches, self._bytes = 0.0, 0, 1
        self._slow_turns = 0

    def load(
        self, order: Order, following: Callable[[], list[Order]], should_stop: Callable[[], bool]
    ) -> Any:
        """`following` gives this order again, and those after it as far as they are known."""
        self.expected -= 1
        if self._forks is not None:
            try:
                return pickle.loads(self._from_forks(self._forks, order, following, should_stop))
            except Exception as error:
                self._give_up(error)
        began = time.perf_counter()
        with on_one_thread() if self._may_fork else contextlib.nullcontext():
            batch = self._load(order)
        self._seconds += time.perf_counter() - began
        self._batches += 1
        if self._may_fork and self._is_worth_forking(following):
            try:
                self._start(order, batch, following(), should_stop)
            except Exception as error:
                self._give_up(error)
        return batch

    def close(self) -> None:
        """The forks, which have the data as it was. Later loading makes new ones."""
        if self._forks is not None:
            self._forks.close()
            self._seconds, self._batches = 0.0, 0
        self._forks, self._loaded, self._submitted, self._slow_turns = None, {}, (), 0

    @property
    def processes(self) -> int:
        return self._count if self._may_fork else 1

    @property
    def _batch_seconds(self) -> float:
        return self._seconds / self._batches

    def _load(self, order: Order) -> Any:
        seed_generators(derive_seed(order.seed, "loading"))
        return self.fetcher(order.indices)

    def _is_worth_forking(self, following: Callable[[], list[Order]]) -> bool:
        """Where the future is unknown, as much is taken to come as there has been."""
        is_measured = self._batches >= _FIRST_BATCHES and self._seconds >= _FIRST_SECONDS
        if not is_measured or self._batch_seconds < _LEAST_SECONDS:
            return False
        saved = max(self.expected, self._batches) * self._batch_seconds * (1 - 1 / self._count)
        return saved >= self._cost and len(following()) > 2

    def _start(
        self, order: Order, batch: Any, orders: list[Order], should_stop: Callable[[], bool]
    ) -> None:
        if (shared := self._watch(self.loader)) is None:
            raise ForkError("The run may change what the data reads.")
        self._shared, self._bytes = shared, len(pickling.dump_for_parent(batch))
        check = functools.partial(probing.watch_for_changes, self.loader)
        self._forks = forks = Forks(self._count, self._load, check, self.loader.num_workers > 0)
        self._submit(forks, orders[: self._count])  # Few, as the first turn is a test.
        self._collect(forks, should_stop)
        if _form_of(pickle.loads(self._loaded.pop(order.seed)[1])) != _form_of(batch):
            raise ForkError("It gives another batch in another process.")

    def _from_forks(
        self,
        forks: Forks,
        order: Order,
        following: Callable[[], list[Order]],
        should_stop: Callable[[], bool],
    ) -> bytes:
        for path, _ in self._shared.changes():
            raise ForkError(f"The run has changed {path}.")
        while (found := self._loaded.pop(order.seed, None)) is None or found[0] != order.indices:
            orders, began = following(), time.perf_counter()
            if not self._submitted:
                self._submit(forks, orders)
            count = len(self._submitted)
            self._collect(forks, should_stop)
            is_slow = time.perf_counter() - began > count * self._batch_seconds
            self._slow_turns = (self._slow_turns + 1) * is_slow
            if self._slow_turns >= _MOST_SLOW_TURNS:
                raise ForkError("That is no faster.")
            if forks.busy_share < _LEAST_BUSY and order.seed in self._loaded:
                self._submit(forks, [each for each in orders if each.seed not in self._loaded])
        return found[1]

    def _submit(self, forks: Forks, orders: list[Order]) -> None:
        by_time = math.ceil(_TURN_SECONDS / self._batch_seconds)
        each = min(by_time, max(_TURN_BYTES // (self._bytes * self._count), 1))
        self._submitted = orders[: each * self._count]
        forks.submit(self._submitted)

    def _collect(self, forks: Forks, should_stop: Callable[[], bool]) -> None:
        # A fork may have inherited a lock that another thread held.
        seconds = min(5 + 20 * self._batch_seconds, self._timeout)
        pairs = zip(self._submitted, forks.collect(seconds, should_stop), strict=True)
        self._loaded = {order.seed: (order.indices, data) for order, data in pairs}
        self._submitted = ()

    def _give_up(self, error: Exception) -> None:
        logger.info("This process loads the data by itself for now. %s", error)
        self.close()
        self._cost *= _BACKOFF


def _form_of(batch: Any) -> list[Any]:
    kinds = [each.stride() if is_dense(each) else type(each) for each in leaves_of(batch)]
    return [batch_checksum(batch), *kinds]
