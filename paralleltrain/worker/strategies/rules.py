"""Running a sync rule on a worker."""

import concurrent.futures
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from paralleltrain.diagnostics.timing import Phase, PhaseTimer, TimedCollective
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.protocol.control_block import WorkerStatus
from paralleltrain.state.layout import Entry
from paralleltrain.state.model_state import Key
from paralleltrain.sync.flat_buffers import FlatBuffer
from paralleltrain.sync.group import (
    Group,
    broadcast,
    checksum,
    confirm_calls_match,
    is_same_everywhere,
)
from paralleltrain.sync.rule import GradientRule, OverlappingRule, Round, SyncRule
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.tiered import on_this_host
from paralleltrain.worker.flat_state import FlatState
from paralleltrain.worker.strategies.rule_buffers import RuleBuffers

logger = logging.getLogger("paralleltrain")

_WAIT_SECONDS = 0.1


class Sharing:
    """Gives the rule its rounds, and keeps its state."""

    def __init__(
        self,
        rule: SyncRule,
        weights: Mapping[Key, torch.Tensor],
        saved: Mapping[Key, torch.Tensor],
        collective: Collective,
        status: WorkerStatus,
        timer: PhaseTimer,
        device: torch.device | None,
    ) -> None:
        self._rule = rule
        self._collective = TimedCollective(collective, timer, Phase.EXCHANGE)
        self._on_host = on_this_host(collective)
        self._timer = timer
        self._status = status
        self._is_users = not type(rule).__module__.startswith("paralleltrain.")
        #: Where the rule works, if not on the host, where users' rules are promised their tensors.
        self.device = None if self._is_users else device
        by_dtype: dict[torch.dtype, dict[Key, torch.Tensor]] = {}
        for key, weight in weights.items():
            by_dtype.setdefault(weight.dtype, {})[key] = weight
        self._ruled = {
            dtype: RuleBuffers(members, rule, saved, self.device or torch.device("cpu"))
            for dtype, members in by_dtype.items()
        }
        self._first_checksums = {
            dtype: checksum(ruled.agreed)
            for dtype, ruled in self._ruled.items()
            if self._is_users and collective.rank == 0
        }
        self._called: set[str] = set()
        self._transfer: concurrent.futures.Future[None] | None = None

    def private_entries(self) -> list[Entry]:
        return [entry for ruled in self._ruled.values() for entry in ruled.private_entries()]

    def state_beside_replica(self) -> dict[Key, torch.Tensor]:
        self.finish_transfer()
        return {
            k: v for each in self._ruled.values() for k, v in each.state_beside_replica().items()
        }

    def check_layout(self, replica: FlatState) -> None:
        if replica.ruled_entries() != {ruled.entries for ruled in self._ruled.values()}:
            raise ValueError(
                "A step removed a trained parameter, or changed its shape, dtype or layout, which "
                "only plain averaging can follow. Make the change in a listener or between fits."
            )

    def combine(self, gradients: Mapping[Key, torch.Tensor], group: Group) -> None:
        """Have the rule combine these dense gradients, in place."""
        assert isinstance(self._rule, GradientRule)
        for dtype, ruled in self._ruled.items():
            given = {key: each for key, each in gradients.items() if each.dtype == dtype}
            if not given:
                continue
            wide = [ruled.widened(key, each) for key, each in given.items()]
            states = [
                {name: _real(part) for name, part in ruled.buffers_of(key).items()} for key in given
            ]
            self._call(self._rule.combine, list(map(_real, wide)), states, group)
            for gradient, combined in zip(given.values(), wide, strict=True):
                if combined is not gradient:
                    gradient.copy_(combined)

    def exchange(
        self,
        flat_buffers: Sequence[FlatBuffer],
        share: float,
        flushing: bool,
        totals: MetricAccumulator,
    ) -> None:
        group = Group(self._collective, share)
        if self._transfer is None:  # One that was under way went with an earlier load.
            self._transfer_all()
        for flat_buffer in flat_buffers:
            ruled = self._ruled[flat_buffer.dtype]
            local = ruled.replica(flat_buffer)
            round = Round(group=group, local=local, agreed=ruled.agreed, state=ruled.state)
            self._call(self._rule.flush if flushing else self._rule.exchange, round)
            if round.local is not local or round.agreed is not ruled.agreed:
                raise TypeError(
                    "The rule replaced round.local or round.agreed. Change it in place."
                )
            ruled.write_back(flat_buffer, local)
            totals.note_sharing(round.density, round.threshold, len(local))
            if flushing:
                self._check_agreed(
                    ruled.agreed, local, self._first_checksums.pop(flat_buffer.dtype, None)
                )

    def follow(self, flat_buffers: Sequence[FlatBuffer], leader: int) -> None:
        """Give every worker the leader's replica."""
        group = Group(self._collective, 0)
        for flat_buffer in flat_buffers:
            ruled = self._ruled[flat_buffer.dtype]
            local = ruled.replica(flat_buffer)
            if not is_same_everywhere(local, group):
                broadcast(local, leader, group)
                ruled.write_back(flat_buffer, local)

    def _check_agreed(self, agreed: torch.Tensor, local: torch.Tensor, first: int | None) -> None:
        name = type(self._rule).__name__
        if not is_same_everywhere(agreed, Group(self._collective, 0)):
            raise ValueError(
                f"Under {name}, round.agreed differs between workers. "
                "Each must add the same values to it, in the same order."
            )
        if first is not None and checksum(agreed) == first != checksum(local):
            logger.warning("%s has not changed round.agreed, so your model is not trained.", name)

    def begin_transfer(self) -> None:
        """The collective belongs to the rule from now until `finish_transfer`."""
        if isinstance(self._rule, OverlappingRule):
            executor = concurrent.futures.ThreadPoolExecutor(1)
            self._transfer = executor.submit(self._transfer_all)
            executor.shutdown(wait=False)

    def finish_transfer(self) -> None:
        if self._transfer is not None:
            while concurrent.futures.wait([self._transfer], _WAIT_SECONDS).not_done:
                self._status.beat()
            self._transfer.result()

    def stage(self, flat_buffers: Sequence[FlatBuffer], replica: FlatState, half: int) -> None:
        places = replica.rule_stage(half)
        for flat_buffer in flat_buffers:
            ruled = self._ruled[flat_buffer.dtype]
            ruled.stage_agreed(flat_buffer, self._on_host.rank, self._on_host.size)
            for key, value in ruled.private_state(ruled.replica(flat_buffer)):
                places[key].copy_(value)

    def _transfer_all(self) -> None:
        if isinstance(self._rule, OverlappingRule):
            group = Group(self._collective, 1 / self._collective.size)
            for ruled in self._ruled.values():
                self._rule.transfer(ruled.state, group)

    def _call(self, method: Callable[..., None], *arguments: Any) -> None:
        # The first call may compile kernels.
        is_first = method.__name__ not in self._called
        self._called.add(method.__name__)
        loading = self._status.loading() if is_first else contextlib.nullcontext()
        with loading, self._timer.during(Phase.ENCODING):
            method(*arguments)
        # The library's own rules are spared this wait.
        if self._is_users:
            confirm_calls_match(self._collective)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
