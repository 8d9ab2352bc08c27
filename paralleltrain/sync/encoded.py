"""Deeplearning4j's threshold sharing: replicas take only what has been sent, so they agree."""

import copy
from dataclasses import dataclass

from paralleltrain import checks
from paralleltrain.sync.codecs import ternary
from paralleltrain.sync.rule import Round, SyncRule

#: Twenty rounds halve or double the threshold.
_DECAY = 0.5 ** (1 / 20)
# While nothing trains, a threshold must not sink so far that it takes ages to come back.
_LOWEST = 1e-12
_HIGHEST = 1e12


@dataclass(frozen=True)
class FixedThreshold:
    """The same threshold throughout."""

    threshold: float

    def __post_init__(self) -> None:
        _check_threshold(self.threshold)

    def _adapt(self, threshold: float, density: float) -> float:
        return threshold


@dataclass(frozen=True)
class AdaptiveThreshold:
    """Moves the threshold by a factor of `decay` after a message whose density left the band."""

    threshold: float = 1e-4
    min_density: float = 1e-4
    max_density: float = 1e-2
    decay: float = _DECAY

    def __post_init__(self) -> None:
        _check_threshold(self.threshold)
        checks.number("min_density", self.min_density, above=0, at_most=1)
        checks.number("max_density", self.max_density, at_least=self.min_density, at_most=1)
        checks.number("decay", self.decay, at_least=0.5, below=1)

    def _adapt(self, threshold: float, density: float) -> float:
        return _steer(threshold, density, self.min_density, self.max_density, self.decay)


@dataclass(frozen=True)
class TargetSparsity:
    """Moves the threshold by a factor of `decay` after each message, towards `density`."""

    threshold: float = 1e-4
    density: float = 1e-3
    decay: float = _DECAY

    def __post_init__(self) -> None:
        _check_threshold(self.threshold)
        checks.number("density", self.density, above=0, below=1)
        checks.number("decay", self.decay, at_least=0.5, below=1)

    def _adapt(self, threshold: float, density: float) -> float:
        return _steer(threshold, density, self.density, self.density, self.decay)


ThresholdAlgorithm = FixedThreshold | AdaptiveThreshold | TargetSparsity


@dataclass(frozen=True)
class ResidualClipping:
    """Every `frequency` rounds, discards what lies beyond `multiple` thresholds of the residual."""

    multiple: float = 5.0
    frequency: int = 5

    def __post_init__(self) -> None:
        checks.number("multiple", self.multiple, at_least=1, at_most=_HIGHEST)
        checks.whole_number("frequency", self.frequency, 1)


class EncodedGradientsAccumulator(SyncRule):
    """Updates wait in a residual. Each element that reaches the threshold is sent as ±threshold.

    It uses AdaptiveThreshold and ResidualClipping, unless the Builder's `threshold_algorithm` and
    `residual_post_processor` say otherwise.

    Args:
        parties: The number of workers, which `build()` checks.
        threshold: Where the threshold starts. Default: 1e-4.
    """

    buffers = ("residual",)

    def __init__(self, parties: int | None = None, threshold: float | None = None) -> None:
        self.parties = None if parties is None else checks.whole_number("parties", parties, 1)
        self.threshold = threshold
        self._algorithm: ThresholdAlgorithm = (
            AdaptiveThreshold() if threshold is None else AdaptiveThreshold(threshold)
        )
        self._clipping: ResidualClipping | None = ResidualClipping()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.parties}, {self.threshold})"

    def exchange(self, round: Round) -> None:
        local, agreed, state = round.local, round.agreed, round.state
        residual = state["residual"].add_(local.sub_(agreed))
        own = ternary.beyond(residual, state.get("threshold", self._algorithm.threshold))
        own._replace(quantum=-own.quantum).add_to(residual)
        round.threshold, round.density = own.quantum, len(own.indices) / len(local)
        state["threshold"] = self._algorithm._adapt(own.quantum, round.density)
        state["rounds"] = state.get("rounds", 0) + 1
        if self._clipping is not None and state["rounds"] % self._clipping.frequency == 0:
            bound = self._clipping.multiple * own.quantum
            residual.clamp_(-bound, bound)
        for rank, message in enumerate(round.group.all_gather(ternary.encode(own, len(local)))):
            is_own = rank == round.group.rank
            (own if is_own else ternary.decode(message, len(local), local.device)).add_to(agreed)
        local.copy_(agreed)


def configured(
    accumulator: EncodedGradientsAccumulator | None,
    algorithm: ThresholdAlgorithm | None,
    clipping: ResidualClipping | None,
) -> EncodedGradientsAccumulator:
    """A copy with the Builder's settings. As in DL4J, one made from those alone does not clip."""
    made = copy.copy(accumulator or EncodedGradientsAccumulator())
    made._algorithm = algorithm or made._algorithm
    if clipping is not None or accumulator is None:
        made._clipping = clipping
    return made


def _check_threshold(threshold: float) -> None:
    checks.number("threshold", threshold, at_least=_LOWEST, at_most=_HIGHEST)


def _steer(threshold: float, density: float, low: float, high: float, decay: float) -> float:
    if density < low:
        return max(threshold * decay, _LOWEST)
    return min(threshold / decay, _HIGHEST) if density > high else threshold
