"""Deeplearning4j's threshold sharing: replicas take only what has been sent, so they agree."""

import copy

from paralleltrain import checks
from paralleltrain.sync.codecs import ternary
from paralleltrain.sync.rule import Round, SyncRule
from paralleltrain.sync.thresholds import AdaptiveThreshold, ResidualClipping, ThresholdAlgorithm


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
        if self._clipping is not None:
            self._clipping._apply(residual, own.quantum, state["rounds"])
        for message in round.group.all_gather(ternary.encode(own, len(local))):
            ternary.decode(message, len(local), local.device).add_to(agreed)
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
