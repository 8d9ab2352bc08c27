"""Rules that keep replicas in step. Nothing here knows about sockets or processes."""

from paralleltrain.sync.contexts import SymmetricTrainerContext, TrainerContext
from paralleltrain.sync.decaying_top_k import DecayingTopKAccumulator
from paralleltrain.sync.encoded import (
    AdaptiveThreshold,
    EncodedGradientsAccumulator,
    FixedThreshold,
    ResidualClipping,
    TargetSparsity,
)
from paralleltrain.sync.group import Group
from paralleltrain.sync.one_bit import OneBitAccumulator
from paralleltrain.sync.outer import BlockMomentum, OuterNesterov
from paralleltrain.sync.rule import GradientRule, Round, SyncRule
from paralleltrain.sync.top_k import TopKAccumulator

__all__ = [
    "AdaptiveThreshold",
    "BlockMomentum",
    "DecayingTopKAccumulator",
    "EncodedGradientsAccumulator",
    "FixedThreshold",
    "GradientRule",
    "Group",
    "OneBitAccumulator",
    "OuterNesterov",
    "ResidualClipping",
    "Round",
    "SymmetricTrainerContext",
    "SyncRule",
    "TargetSparsity",
    "TopKAccumulator",
    "TrainerContext",
]
