"""Trainer contexts, which give each worker its sync rule."""

import copy
from abc import ABC, abstractmethod

from paralleltrain.sync.decaying_top_k import DecayingTopKAccumulator
from paralleltrain.sync.rule import SyncRule


class TrainerContext(ABC):
    """Decides how each worker stays in step. Give one to `trainer_factory`."""

    @abstractmethod
    def create(self, rank: int, workers: int, accumulator: SyncRule | None) -> SyncRule:
        """The rule for worker `rank`, given the Builder's accumulator.

        `build()` calls this, and so does a fit that goes on with fewer workers after a death.
        """


class SymmetricTrainerContext(TrainerContext):
    """Every worker gets a copy of the accumulator, or of the default one if none is set."""

    def create(self, rank: int, workers: int, accumulator: SyncRule | None) -> SyncRule:
        return DecayingTopKAccumulator() if accumulator is None else copy.copy(accumulator)
