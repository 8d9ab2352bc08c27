"""What each worker has of its own, kept by the driver while workers come and go."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paralleltrain.state.layout import SnapshotId
from paralleltrain.state.model_state import LOCAL, OPTIMIZER, STRATEGY, Key, ModelState, only
from paralleltrain.state.snapshots import SnapshotStore
from paralleltrain.state.strategy_state import StatefulStrategy, StrategyState, regrouped
from paralleltrain.state.values import copy_of, same_value

_MISSING = object()


class OpenRound(NamedTuple):
    """One worker as it was before a fit's end closed its round, or made its strategy flush."""

    steps: int
    weight: float
    values: dict[Key, Any]
    #: The discrete tensors that it had changed in that round.
    changed: list[Key]


class PerWorkerState:
    """Private optimizer state, the strategy's state, and local state, which is never averaged.

    The user's objects hold worker 0's. What the user changes there replaces every worker's.
    """

    def __init__(self, model_state: ModelState, workers: int, strategy: StatefulStrategy) -> None:
        self._state = model_state
        self.workers = workers
        self.strategy = strategy
        #: The number of workers has changed since the last round.
        self.is_regrouped = False
        self._optimizers: list[dict[Key, Any]] | None = None
        self._strategy_state = StrategyState(workers)
        #: Where it differs from the user's, and for each key in that, the user's value at the time.
        self._local: list[dict[Key, Any]] = [{} for _ in range(workers)]
        self._users: dict[Key, Any] = {}

    def follow(self, model_state: ModelState) -> None:
        if self._state.modules != model_state.modules:
            self._local = [{} for _ in self._local]  # Its keys hold the modules' numbers.
        self._state = model_state

    @property
    def has_optimizers(self) -> bool:
        """Whether workers have optimizer state of their own, which the user has not replaced."""
        if self._optimizers and not same_value(self._state.optimizer_state(), self._optimizers[0]):
            self._optimizers = None
        return self._optimizers is not None

    def get(self) -> list[dict[Key, Any]]:
        """All of it, for each worker."""
        optimizers = self._optimizers if self.has_optimizers else None
        strategy = self._strategy_state.for_workers(self._state.scan())
        parts = zip(optimizers or [{}] * self.workers, strategy, self.local(), strict=True)
        return [optimizer | strategy | local for optimizer, strategy, local in parts]

    def set(self, states: Sequence[Mapping[Key, Any]], has_optimizers: bool) -> None:
        """Take what `get` returned, perhaps for another number of workers."""
        current = self._state.scan()
        self.is_regrouped = len(states) != self.workers
        if self.is_regrouped:
            states = regrouped(states, self.workers, current, self.strategy)
        self._optimizers = [only(own, OPTIMIZER) for own in states] if has_optimizers else None
        self._strategy_state = StrategyState(self.workers)
        self._strategy_state.receive(current, [only(own, STRATEGY).items() for own in states])
        self._set_local([only(own, *LOCAL) for own in states])

    def regroup(self, workers: int, strategy: StatefulStrategy) -> None:
        self.strategy = strategy
        if workers != self.workers:
            states, self.workers = self.get(), workers
            self.set(states, self.has_optimizers)

    def commit(
        self, store: SnapshotStore, snapshot: SnapshotId, ranks: Sequence[int], is_private: bool
    ) -> None:
        """The user's objects must hold the same round already."""
        self.is_regrouped, self._optimizers = False, None
        if len(ranks) < self.workers:
            self.workers, self._strategy_state = len(ranks), StrategyState(len(ranks))
            self._local = [self._local[rank] for rank in ranks]
        if is_private:
            self._optimizers = [copy_of(dict(store.read(snapshot, r, [OPTIMIZER]))) for r in ranks]
        staged = [store.read(snapshot, rank, [STRATEGY]) for rank in ranks]
        self._strategy_state.receive(self._state.scan(), staged)

    def local(self) -> list[dict[Key, Any]]:
        if self._users:
            now = self._state.local_state()
            kept = {k for k, was in self._users.items() if same_value(now.get(k, _MISSING), was)}
            self._local = [{k: v for k, v in own.items() if k in kept} for own in self._local]
        return self._local

    def receive_local(self, changed: Sequence[Mapping[Key, Any]]) -> None:
        """Take what each worker has changed since it was loaded, or last told."""
        if not any(changed):
            return
        before = self._state.local_state()
        earlier = {key: before[key] for key in changed[0] if key in before}
        self._state.set_local_state(changed[0])
        self._set_local([earlier | a | dict(b) for a, b in zip(self._local, changed, strict=True)])

    def _set_local(self, states: Sequence[Mapping[Key, Any]]) -> None:
        current = self._state.local_state()
        self._local = [
            {k: v for k, v in own.items() if rank and not same_value(current.get(k, _MISSING), v)}
            for rank, own in enumerate(states)
        ]
        self._users = {k: copy_of(current.get(k, _MISSING)) for own in self._local for k in own}
