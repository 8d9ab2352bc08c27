"""Threshold sharing with local steps, a residual that decays, and momentum on what is sent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from paralleltrain import checks
from paralleltrain.sync import orthogonal
from paralleltrain.sync.codecs import ternary
from paralleltrain.sync.rule import Round, SyncRule
from paralleltrain.sync.top_k import share_residuals

#: The steps of a whole round. The rule's numbers are for so many, and are scaled to fewer.
ROUND_STEPS = 8
_DECAY, _MOMENTUM = 0.93, 0.5
# An orthogonalized change goes less far in the steepest directions, and so may be longer.
_STRETCH = 1.15
# On top of the rule's momentum, all of SGD's would make the replicas oscillate.
_INNER_MOMENTUM = 0.7
# What a message is multiplied by, which also makes up for the decay. Messages add up, so beyond
# so many workers it falls with the root of their number.
_GAIN, _FULL_GAIN_WORKERS = 1.25, 8
# A weight of a small parameter matters more to the loss than one of a large parameter.
_SIZE_EXPONENT = 0.15
# Fewer would save next to nothing beside a message's header.
_LEAST_HITS = 16
# A flush costs as much as 40 rounds. It is left out after so many steps, unless the residuals'
# mean is longer than this share of the way that the agreed weights have come in them.
_LONG_RUN_STEPS, _MOST_UNSENT = 160, 0.25
_SKETCH_SIZE = 64
# A smaller velocity would decay into denormal numbers, which are slow.
_LEAST_VELOCITY = 1e-30


@dataclass(frozen=True)
class DecayingTopKAccumulator(SyncRule):
    """The default of SHARED_GRADIENTS: workers send the signs of their largest unsent changes.

    Each round's change is orthogonalized first. What stays unsent is mostly noise, so it decays.
    What is sent is applied with momentum.

    Args:
        density: The share of the weights that each worker sends in a round of 8 steps or more.
    """

    density: float = 0.01

    buffers = ("velocity", "residual")

    def __post_init__(self) -> None:
        checks.number("density", self.density, above=0, at_most=1)

    def exchange(self, round: Round) -> None:
        local, agreed, group = round.local, round.agreed, round.group
        if group.workers == 1:
            agreed.copy_(local)
            return _note_residual(round)
        # Since an epoch or a fit last ended.
        if "start" not in round.state:
            round.state.update(start=_sketch(agreed), steps=0, rounds=0)
        round.state["steps"] += round.steps
        round.state["rounds"] += 1
        part, scales = _part_of_a_round(round.steps), _Scales(round.parameters, local)
        residual = local.sub_(agreed)
        if part == 1:  # In shorter rounds, it would take too much of the time.
            change = residual.sub_(round.state["residual"])
            orthogonal.orthogonalize(change, orthogonal.blocks_of(round.parameters, round.rows))
            change.mul_(_STRETCH).add_(round.state["residual"])
        density = min(max(self.density * part, _LEAST_HITS / len(local)), 1)
        own, round.threshold = ternary.largest(scaled := scales.divide(residual), None, density)
        round.density = len(own.indices) / len(local)

        total, senders = scaled.zero_(), torch.zeros_like(local, dtype=torch.int16)
        for rank, message in enumerate(group.all_gather(ternary.encode(own, len(local)))):
            sent = own if rank == group.rank else ternary.decode(message, len(local), local.device)
            values = scales.values_of(sent)
            total[sent.indices] += values
            senders[sent.indices] += 1
            if rank == group.rank:
                residual[sent.indices] -= values
        # Workers that send the same weight have made the same correction, which is due only once.
        total.div_(senders.clamp_(min=1))
        agreed.add_(_step(total, round.state["velocity"], _MOMENTUM**part, group.workers))
        residual.mul_(_DECAY**part).add_(agreed)
        _note_residual(round)

    def flush(self, round: Round) -> None:
        if (start := round.state.pop("start", None)) is None:
            return
        steps, rounds = round.state.pop("steps"), round.state.pop("rounds")
        if steps < _LONG_RUN_STEPS or _is_far_behind(round, start):
            share_residuals(round)
            # All that the velocity has yet to add.
            momentum = _MOMENTUM ** _part_of_a_round(steps / rounds)
            rest = round.state["velocity"].mul_(momentum / (1 - momentum))
            round.agreed.add_(rest)
            round.local.add_(rest)
            rest.zero_()
            _note_residual(round)

    def regroup(
        self, states: Sequence[dict[str, torch.Tensor]], workers: int
    ) -> list[dict[str, torch.Tensor]]:
        # New replicas begin at the mean of the old ones.
        residual = torch.stack([each["residual"] for each in states]).mean(0)
        return [states[0] | {"residual": residual} for _ in range(workers)]


def inner_momentum(steps: int, workers: int) -> float:
    """What SGD's momentum is multiplied by after each round of so many steps."""
    return _INNER_MOMENTUM ** _part_of_a_round(steps) if workers > 1 else 1.0


def _part_of_a_round(steps: float) -> float:
    return min(steps / ROUND_STEPS, 1)


def _note_residual(round: Round) -> None:
    """As the next round will compute it, so that a weight which stays has a change of exactly 0."""
    torch.sub(round.local, round.agreed, out=round.state["residual"])


def _is_far_behind(round: Round, start: torch.Tensor) -> bool:
    """As when each worker alone learns faster than messages can tell. All give the same answer."""
    way = (_sketch(round.agreed) - start).norm().item()
    gathered = round.group.all_gather([way, _sketch(round.local - round.agreed)])
    unsent = [math.fsum(each) for each in zip(*(own.tolist() for _, own in gathered), strict=True)]
    return math.hypot(*unsent) / len(gathered) > _MOST_UNSENT * gathered[0][0]


def _sketch(values: torch.Tensor) -> torch.Tensor:
    """A few sums with random signs, which have about the same norm as the values."""
    rows = pad(values, (0, -len(values) % _SKETCH_SIZE)).view(-1, _SKETCH_SIZE)
    signs = torch.randint(2, (len(rows), 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (rows * signs.to(rows)).sum(0).float().cpu()


def _step(
    total: torch.Tensor, velocity: torch.Tensor, momentum: float, workers: int
) -> torch.Tensor:
    """Nesterov's, in place. No product is fused with a sum, so that all devices round alike."""
    gain = _GAIN * math.sqrt(min(_FULL_GAIN_WORKERS / workers, 1))
    velocity.add_(total.mul_(gain * (1 - momentum))).mul_(momentum)
    return total.add_(torch.hardshrink(velocity, _LEAST_VELOCITY, out=velocity))


class _Scales:
    """For each parameter, the unit in which its changes are compared and sent."""

    def __init__(self, parameters: Sequence[slice], like: torch.Tensor) -> None:
        self._parameters = parameters
        powers = [max(each.stop - each.start, 1) ** _SIZE_EXPONENT for each in parameters]
        most = max(powers)
        # Rounded, as one machine's last digit of a power may not be another's.
        self._units = [round(each / most, 4) for each in powers]
        self._by_number = like.new_tensor(self._units)
        self._starts = torch.tensor([each.start for each in parameters], device=like.device)

    def divide(self, values: torch.Tensor) -> torch.Tensor:
        scaled = torch.zeros_like(values)
        for parameter, unit in zip(self._parameters, self._units, strict=True):
            torch.div(values[parameter], unit, out=scaled[parameter])
        return scaled

    def values_of(self, update: ternary.Update) -> torch.Tensor:
        numbers = torch.bucketize(update.indices, self._starts, right=True) - 1
        magnitudes = self._by_number[numbers] * update.quantum
        return torch.where(update.negative, -magnitudes, magnitudes)
