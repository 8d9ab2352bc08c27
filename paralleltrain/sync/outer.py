"""Outer optimizers: each round's mean change is the gradient of a step with momentum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from paralleltrain import checks
from paralleltrain.sync import orthogonal
from paralleltrain.sync.codecs import eight_bit
from paralleltrain.sync.group import Group
from paralleltrain.sync.rule import OverlappingRule, Round, SyncRule

_MOST_ERROR_KEPT = 0.9


@dataclass(frozen=True, kw_only=True)
class OuterNesterov:
    """DiLoCo's outer optimizer: SGD with Nesterov momentum.

    Args:
        inner_momentum: Multiplies the workers' SGD momentum after each round, but not Adam's.
        orthogonalize: Even out the singular values of each matrix's step, as Muon does. It goes
            with neither `bits=8` nor `overlap`.
        bits: 8 sends each change as a byte, and keeps the rounding error for the next round.
        overlap: Send a round's changes while the next one trains, and apply them after it.
    """

    lr: float = 0.7
    momentum: float = 0.9
    inner_momentum: float = 1.0
    orthogonalize: bool = False
    bits: int = 32
    overlap: bool = False

    def __post_init__(self) -> None:
        _check(self.lr, self.momentum, self.bits, self.overlap)
        checks.number("inner_momentum", self.inner_momentum, at_least=0, at_most=1)
        checks.flag("orthogonalize", self.orthogonalize)
        if self.orthogonalize and (self.bits == 8 or self.overlap):
            raise ValueError("orthogonalize goes with neither bits=8 nor overlap. Leave one out.")


@dataclass(frozen=True, kw_only=True)
class BlockMomentum:
    """Blockwise model-update filtering (BMUF). `bits` and `overlap` are as in OuterNesterov.

    Args:
        momentum: Default: 1 - 1/W.
        reset_momentum: Zero the workers' SGD momentum after each round. Adam's is left alone.
    """

    lr: float = 1.0
    momentum: float | None = None
    nesterov: bool = True
    reset_momentum: bool = True
    bits: int = 32
    overlap: bool = False

    def __post_init__(self) -> None:
        _check(self.lr, 0 if self.momentum is None else self.momentum, self.bits, self.overlap)
        checks.flag("nesterov", self.nesterov)
        checks.flag("reset_momentum", self.reset_momentum)


def inner_momentum(outer: OuterNesterov | BlockMomentum) -> float:
    """What SGD's momentum is multiplied by after each round."""
    if isinstance(outer, OuterNesterov):
        return outer.inner_momentum
    return 0.0 if outer.reset_momentum else 1.0


def name_of(outer: OuterNesterov | BlockMomentum) -> str:
    """With the option that has to stay the same for a checkpoint to be resumed."""
    return type(outer).__name__ + "(orthogonalize=True)" * _is_orthogonal(outer)


def _is_orthogonal(outer: OuterNesterov | BlockMomentum) -> bool:
    return isinstance(outer, OuterNesterov) and outer.orthogonalize


def rule_for(outer: OuterNesterov | BlockMomentum, workers: int) -> SyncRule:
    momentum = 1 - 1 / workers if outer.momentum is None else outer.momentum
    if _is_orthogonal(outer):
        return _OrthogonalOuterStep(outer.lr, momentum)
    nesterov = isinstance(outer, OuterNesterov) or outer.nesterov
    kind = _DelayedOuterStep if outer.overlap else _OuterStep
    return kind(outer.lr, momentum, nesterov, outer.bits)


class _OuterStep(SyncRule):
    def __init__(self, lr: float, momentum: float, nesterov: bool, bits: int) -> None:
        self._lr = lr
        self._momentum = momentum
        self._nesterov = nesterov
        self._rounds_off = bits == 8
        self.buffers = (*self.buffers, "velocity", *(["residual"] if self._rounds_off else []))

    def exchange(self, round: Round) -> None:
        change = round.local.sub_(round.agreed).mul_(round.group.share)
        self._sum(change, round.state, round.group)
        round.local.copy_(round.agreed.add_(self._step(change, round.state["velocity"])))

    def regroup(
        self, states: Sequence[dict[str, torch.Tensor]], workers: int
    ) -> list[dict[str, torch.Tensor]]:
        velocity = {"velocity": states[0]["velocity"]}
        return [each | velocity for each in super().regroup(states, workers)]

    def _sum(self, change: torch.Tensor, state: dict[str, Any], group: Group) -> None:
        if self._rounds_off:
            change.copy_(eight_bit.all_reduce(state["residual"].add_(change), group))
        else:
            group.all_reduce(change)

    def _step(self, change: torch.Tensor, velocity: torch.Tensor) -> torch.Tensor:
        """How far the weights move. This updates `velocity`."""
        velocity.mul_(self._momentum).add_(change)
        direction = change.add(velocity, alpha=self._momentum) if self._nesterov else velocity
        return direction * self._lr


class _DelayedOuterStep(_OuterStep, OverlappingRule):
    """The agreed weights follow one round behind.

    Meanwhile each worker guesses the outer step, with its own change in place of the mean, and
    leads by that. Going on from the stale weights would make the momentum oscillate.
    """

    buffers = ("change", "lead")

    def exchange(self, round: Round) -> None:
        state = round.state
        own = round.local.sub_(round.agreed).sub_(state["lead"])
        self._catch_up(round)
        torch.mul(own, round.group.share, out=state["change"])
        state["phase"] = "unsent"
        # Training undoes what a guess got wrong, and the next guess would overshoot by `gain`
        # times that. Keeping a part of the error stops the replicas from swinging apart.
        gain = self._lr * (1 + self._momentum * self._nesterov)
        state["lead"].mul_(min(gain / 2, _MOST_ERROR_KEPT))
        state["lead"].add_(self._step(own, state["velocity"].clone()))
        torch.add(round.agreed, state["lead"], out=round.local)

    def transfer(self, state: dict[str, Any], group: Group) -> None:
        if state.get("phase") == "unsent":
            self._sum(state["change"], state, group)
            state["phase"] = "summed"

    def flush(self, round: Round) -> None:
        self._catch_up(round)
        round.state["lead"].zero_()
        round.local.copy_(round.agreed)

    def _catch_up(self, round: Round) -> None:
        if round.state.pop("phase", None) == "summed":
            step = self._step(round.state["change"], round.state["velocity"])
            round.agreed.add_(step)
            round.state["lead"].sub_(step)


class _OrthogonalOuterStep(SyncRule):
    """One worker orthogonalizes each block for all, as machines differ in how products round.

    The others never see the block's mean change, so the velocity is the sum of the workers' own.
    """

    buffers = ("own velocity",)

    def __init__(self, lr: float, momentum: float) -> None:
        self._lr, self._momentum = lr, momentum

    def exchange(self, round: Round) -> None:
        group, change = round.group, round.local.sub_(round.agreed).mul_(round.group.share)
        velocity = round.state["own velocity"].mul_(self._momentum).add_(change)
        step = change.add_(velocity, alpha=self._momentum).mul_(self._lr)

        blocks = orthogonal.blocks_of(round.parameters, round.rows)
        shares = (len(step) * rank // group.workers for rank in range(group.workers))
        edges = [orthogonal.edge_near(each, blocks) for each in shares]
        stripes = step.tensor_split(edges[1:])
        own = stripes[group.rank]
        own.copy_(torch.stack(group.all_to_all([each.cpu() for each in stripes])).sum(0))
        orthogonal.orthogonalize(own, blocks, edges[group.rank])
        for stripe, result in zip(stripes, group.all_gather(own.cpu()), strict=True):
            stripe.copy_(result)
        round.local.copy_(round.agreed.add_(step))


def _check(lr: float, momentum: float, bits: int, overlap: bool) -> None:
    checks.number("lr", lr, above=0)
    checks.number("momentum", momentum, at_least=0, below=1)
    if checks.whole_number("bits", bits, 0) not in (8, 32):
        raise ValueError(f"bits must be 8 or 32, not {bits}.")
    checks.flag("overlap", overlap)
