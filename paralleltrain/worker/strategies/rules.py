"""A `SyncRule`, the user's or one of ours, keeps the weights in step. All else is averaged."""

import concurrent.futures
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from paralleltrain.diagnostics.timing import Phase, TimedCollective
from paralleltrain.state.model_state import Key
from paralleltrain.sync.flat_buffers import FlatBuffer
from paralleltrain.sync.group import Group, checksum, confirm_calls_match, is_same_everywhere
from paralleltrain.sync.rule import OverlappingRule, Round, SyncRule
from paralleltrain.transport.devices.staged import StagedCollective
from paralleltrain.transport.tiered import on_this_host
from paralleltrain.worker.peers import BACKGROUND, wait_for_background
from paralleltrain.worker.strategies.averaging import Averaging
from paralleltrain.worker.strategies.base import Context, RoundEnd
from paralleltrain.worker.strategies.rule_buffers import RuleBuffers

logger = logging.getLogger("paralleltrain")

_EMBEDDINGS = (torch.nn.Embedding, torch.nn.EmbeddingBag)


class RuleStrategy(Averaging):
    """Gives the rule its rounds, and keeps its state.

    Args:
        rules: One for each worker.
        inner_momentum: Multiplies SGD's momentum at each round's end.
    """

    owns_weights = private_optimizer = needs_flush = True

    def __init__(self, rules: Sequence[SyncRule], name: str, inner_momentum: float = 1.0) -> None:
        self.rules = rules
        self.buffers = rules[0].buffers
        self._name = name
        self._inner_momentum = inner_momentum

    @property
    def name(self) -> str:
        return self._name

    def regroup(
        self, states: Sequence[dict[str, torch.Tensor]], workers: int
    ) -> list[dict[str, torch.Tensor]]:
        return self.rules[0].regroup(states, workers)

    def setup(self, context: Context, state: Mapping[Key, torch.Tensor]) -> None:
        super().setup(context, state)
        self._rule = self.rules[context.collective.rank]
        self._collective = TimedCollective(context.collective, context.timer, Phase.EXCHANGE)
        self._is_users = not type(self._rule).__module__.startswith("paralleltrain.")
        # Users' rules are promised tensors on the CPU.
        self.device = None if self._is_users else context.device
        # A device that waited for a transfer in the background would take no steps meanwhile.
        is_staged = self._is_users or isinstance(self._rule, OverlappingRule)
        self._collective.on_device = (
            StagedCollective(self._collective) if is_staged else context.collective.on_device
        )
        by_dtype: dict[torch.dtype, dict[Key, torch.Tensor]] = {}
        for key, weight in context.dense_weights.items():
            by_dtype.setdefault(weight.dtype, {})[key] = weight
        lookups = (each for each in context.state.modules if isinstance(each, _EMBEDDINGS))
        tables = {id(weight) for each in lookups for weight in each.parameters()}
        device = self.device or torch.device("cpu")
        self._by_dtype = {
            dtype: RuleBuffers(members, self._rule, state, device, tables)
            for dtype, members in by_dtype.items()
        }
        self._first_checksums = {
            dtype: checksum(each.agreed)
            for dtype, each in self._by_dtype.items()
            if self._is_users and context.collective.rank == 0
        }
        self._called: set[str] = set()
        self._transfer: concurrent.futures.Future[None] | None = None

    def state_dict(self) -> dict[Key, torch.Tensor]:
        return {k: v for each in self._by_dtype.values() for k, v in each.state_dict().items()}

    def before_exchange(self, steps: int) -> None:
        # A round without steps, such as a flush, must not shrink it a second time.
        if (factor := self._inner_momentum) == 1 or (factor and not steps):
            return
        for state in (each for own in self.context.optimizers for each in own.state.values()):
            if isinstance(state, dict) and (buffer := state.get("momentum_buffer")) is not None:
                buffer.mul_(factor) if factor else buffer.zero_()

    def end_round(self, round: RoundEnd) -> None:
        super().end_round(round)
        if not round.is_flush and not any(each.steps for each in round.contributions):
            return
        if self._transfer is None:  # One that was under way went with an earlier `setup`.
            self._transfer_all()
        for flat_buffer in round.owned:
            self._apply_rule(flat_buffer, round)

    def agreed_weights(self, round: RoundEnd) -> list[torch.Tensor]:
        host = on_this_host(round.collective)
        return [self._by_dtype[b.dtype].checked_agreed(host.rank, host.size) for b in round.owned]

    def after_exchange(self, round: RoundEnd) -> None:
        if isinstance(self._rule, OverlappingRule) and not round.is_flush:
            executor = concurrent.futures.ThreadPoolExecutor(1, BACKGROUND)
            self._transfer = executor.submit(self._transfer_all)
            executor.shutdown(wait=False)

    def synchronize(self) -> None:
        if self._transfer is not None:
            wait_for_background([self._transfer], self.context.status)

    def _apply_rule(self, flat_buffer: FlatBuffer, round: RoundEnd) -> None:
        buffers = self._by_dtype[flat_buffer.dtype]
        local, group = buffers.replica(flat_buffer), Group(self._collective, round.share)
        given = Round(
            group=group,
            local=local,
            agreed=buffers.agreed,
            state=buffers.state,
            parameters=buffers.slices,
            rows=buffers.rows,
            steps=max(each.steps for each in round.contributions),
        )
        self._call(self._rule.flush if round.is_flush else self._rule.exchange, given)
        if given.local is not local or given.agreed is not buffers.agreed:
            raise TypeError("The rule replaced round.local or round.agreed. Change it in place.")
        buffers.write_back(flat_buffer, local)
        round.metrics.note_sharing(given.density, given.threshold, len(local))
        if round.is_flush:
            self._check_agreed(given, self._first_checksums.pop(flat_buffer.dtype, None))

    def _check_agreed(self, flushed: Round, first_checksum: int | None) -> None:
        name, agreed = type(self._rule).__name__, flushed.agreed
        if not is_same_everywhere(agreed, flushed.group):
            raise ValueError(
                f"Under {name}, round.agreed differs between workers. "
                "Each must add the same values to it, in the same order."
            )
        if first_checksum is None:
            return
        if checksum(agreed) == first_checksum != checksum(flushed.local):
            logger.warning("%s has not changed round.agreed, so your model is not trained.", name)

    def _transfer_all(self) -> None:
        if isinstance(self._rule, OverlappingRule):
            group = Group(self._collective, 1 / self._collective.size)
            for each in self._by_dtype.values():
                self._rule.transfer(each.state, group)

    def _call(self, method: Callable[..., None], *arguments: Any) -> None:
        # The first call may compile kernels.
        is_first = method.__name__ not in self._called
        self._called.add(method.__name__)
        loading = self.context.status.loading() if is_first else contextlib.nullcontext()
        with loading, self.context.timer.during(Phase.ENCODING):
            method(*arguments)
        # The library's own rules are spared this wait.
        if self._is_users:
            confirm_calls_match(self._collective)
