"""Parameter averaging: each worker steps on its own, and a round ends with the replicas' mean."""

from collections.abc import Mapping

import torch

from paralleltrain.state.layout import as_tensor
from paralleltrain.state.model_state import Key
from paralleltrain.state.strategy_state import AVERAGING
from paralleltrain.sync.averaging import Averager
from paralleltrain.transport.tiered import on_this_host
from paralleltrain.worker.strategies.base import Context, RoundEnd, Strategy


class Averaging(Strategy):
    """Averages all state that it does not own.

    A subclass that sets `owns_weights` extends `end_round` to bring `round.weights` into step.
    If it lets them differ, it also overrides `agreed_weights`.
    """

    @property
    def name(self) -> str:
        return AVERAGING if type(self) is Averaging else super().name

    @property
    def snapshots_in_exchange(self) -> bool:
        # The pass that computes the mean writes it there too. A subclass may do more after that.
        return type(self) is Averaging

    def setup(self, context: Context, state: Mapping[Key, torch.Tensor]) -> None:
        super().setup(context, state)
        self._average = Averager(context.collective)

    def end_round(self, round: RoundEnd) -> None:
        if round.others or self.snapshots_in_exchange:
            self._average(round.half, round.others, round.contributions)

    def snapshot(self, round: RoundEnd) -> None:
        for each in round.others:
            if each.is_on_device:
                self._stage_share(each.values, as_tensor(each.snapshot))
        for each, weights in zip(round.owned, self.agreed_weights(round), strict=True):
            self._stage_share(weights, as_tensor(each.snapshot).view(each.dtype))

    def agreed_weights(self, round: RoundEnd) -> list[torch.Tensor]:
        """What the driver's model gets for `round.weights`. Every worker must have the same."""
        return round.weights if round.owned else []

    def _stage_share(self, values: torch.Tensor, staged: torch.Tensor) -> None:
        host = on_this_host(self.context.collective)
        staged.tensor_split(host.size)[host.rank].copy_(values.tensor_split(host.size)[host.rank])
