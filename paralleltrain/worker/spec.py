"""What the driver gives a worker to train, and what it may get back to go on from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from paralleltrain.job.job import Job
from paralleltrain.job.side_effects import Watchlist
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.state.model_state import Key
from paralleltrain.state.per_worker import OpenRound
from paralleltrain.sync.rule import GradientRule, SyncRule
from paralleltrain.sync.stepping import is_torchs_own


@dataclass(frozen=True)
class Syncing:
    """How replicas stay in step."""

    #: Each slot's rule for the trained parameters. Without rules they are averaged, like the rest.
    rules: Sequence[SyncRule] = ()
    private_optimizer: bool = False
    #: Zero SGD's momentum at each round's end.
    reset_momentum: bool = False
    #: What checkpoints call it.
    name: str = "averaging"


@dataclass(frozen=True)
class TrainingSpec:
    """All that a worker needs in order to train."""

    job: Job
    optimizer: Any
    syncing: Syncing
    lr_factor: float
    #: Each slot's own optimizer state, where it differs from the driver's.
    slot_states: list[dict[Key, Any]] | None
    rule_states: list[dict[Key, torch.Tensor]]
    #: Those that the job holds, and each slot's own loose state.
    scalers: Sequence[Any]
    loose_states: list[dict[Key, Any]]
    #: Where each slot goes on from, in place of all the above.
    open_rounds: list[OpenRound] | None
    is_checkpointed: bool
    #: The wrapper has trained nothing yet.
    is_first: bool
    watchlist: Watchlist

    @property
    def slow_imports(self) -> list[str]:
        """What the first step would import, taking so long that it might count as silence."""
        is_bare = (
            self.job.train_step is None
            and not any(isinstance(rule, GradientRule) for rule in self.syncing.rules)
            and all(map(is_torchs_own, optimizers_in(self.optimizer)))
        )
        return [] if is_bare else ["torch._dynamo"]
