"""What the driver gives workers to train."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paralleltrain.compat.optimizer_steps import SLOW_IMPORTS
from paralleltrain.job.job import Job
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.state.hyperparameters import Setting
from paralleltrain.state.model_state import Key
from paralleltrain.state.per_worker import OpenRound
from paralleltrain.sync.stepping import is_torchs_own
from paralleltrain.worker.strategies.base import Strategy


@dataclass(frozen=True)
class TrainingSpec:
    """All that a worker needs in order to build its replica."""

    job: Job
    optimizer: Any
    strategy: Strategy
    lr_factor: float
    #: Those that the job holds.
    scalers: Sequence[Any]
    #: By rank, what `PerWorkerState` has, and whether that replaces the optimizer's state.
    worker_states: list[dict[Key, Any]]
    has_own_optimizers: bool
    #: Where each worker goes on from, in place of all the above.
    open_rounds: list[OpenRound] | None
    #: The wrapper has trained nothing yet.
    is_first: bool

    @property
    def slow_imports(self) -> list[str]:
        """What the first step would import, taking so long that it might count as silence."""
        is_bare = (
            self.job.train_step is None
            and self.job.compiler is None
            and not self.strategy.calls_optimizer
            and all(map(is_torchs_own, optimizers_in(self.optimizer)))
        )
        return [] if is_bare else SLOW_IMPORTS


@dataclass(frozen=True)
class ReplicaUpdate:
    """What makes a replica that has kept its structure equal to one that is built anew."""

    strategy: Strategy
    #: The parameters and buffers that the user has changed.
    tensors: dict[Key, Any]
    #: Each of these is None if the workers' own is still right.
    optimizer_state: dict[Key, Any] | None
    strategy_states: list[dict[Key, Any]] | None
    #: The user's, and by rank what differs from that.
    local_state: dict[Key, Any]
    local_states: list[dict[Key, Any]]
    settings: dict[Setting, Any]
    #: Each module's `training` flag.
    modes: list[bool]
