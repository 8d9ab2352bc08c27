"""Training on a worker: its steps, and its part in each round."""

import logging
import struct
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from paralleltrain.engine.board import Board
from paralleltrain.engine.job import Job, optimizers_in
from paralleltrain.engine.link import Link
from paralleltrain.engine.replica import Replica, Workspace
from paralleltrain.engine.schedule import Setting, changes, read_settings, write_settings
from paralleltrain.engine.state import OPTIMIZER, Key, TrainedState
from paralleltrain.engine.steps import TrainingStep
from paralleltrain.engine.tally import Tally
from paralleltrain.sync.rule import Contribution, SyncRule
from paralleltrain.transport import wire
from paralleltrain.transport.collective import Collective

logger = logging.getLogger("paralleltrain")

# What opens a round: steps, weight, whether the layout is outdated, whether to stop.
_HEADER = struct.Struct("<qd??")


@dataclass(frozen=True)
class Assignment:
    """All that a worker needs in order to train."""

    job: Job
    optimizer: Any
    rule: SyncRule
    lr_factor: float
    #: Each slot's own optimizer state, where it differs from the caller's.
    slot_states: list[dict[Key, Any]] | None


class Learner:
    def __init__(
        self,
        assignment: Assignment,
        aliased: list[torch.Tensor],
        device: torch.device,
        workspace: Workspace,
        collective: Collective,
        link: Link,
        board: Board,
    ) -> None:
        self._assignment = assignment
        self._collective = collective
        self._link = link
        self._board = board
        self._optimizers = optimizers_in(assignment.optimizer)
        self._state = TrainedState(assignment.job.modules(), self._optimizers, device)
        self._prepare(device)
        self._step = TrainingStep(assignment.job, assignment.optimizer)
        self._replica = Replica(self._state, aliased, workspace)
        self._attributes = self._state.attributes()
        self._settings: dict[Setting, Any] = {}
        self.apply_settings(read_settings(self._optimizers))
        self._tally = Tally()
        self._rounds = 0
        self._round_began: float | None = None
        #: The workers have agreed to stop, and skip what has been dealt beyond that round.
        self.stopped = False

    def _prepare(self, device: torch.device) -> None:
        job, slot_states = self._assignment.job, self._assignment.slot_states
        # A model in training mode may have layers that were put in evaluation mode on purpose.
        if not job.model.training:
            job.model.train()
        if device.type != "cpu":
            for module in job.modules():
                module.to(device)
        own = {key: value for key, value in self._state.scan().items() if key[0] == OPTIMIZER}
        if slot_states is not None:
            for key in own:
                self._state.remove(key)
            own = slot_states[self._collective.rank]
        for key, value in own.items():
            is_tensor = isinstance(value, torch.Tensor)
            self._state.put(key, value.to(self._state.device_of(key)) if is_tensor else value)
        self._state.set_irregular_state(self._state.irregular_state())
        self._assignment.rule.prepare(self._collective.size)

    def apply_settings(self, settings: Mapping[Setting, Any]) -> None:
        scaled = _scale_rates(settings, self._assignment.lr_factor)
        write_settings(self._optimizers, scaled)
        self._settings |= scaled

    def train_on(self, batch: Any, samples: int) -> None:
        self._round_began = self._round_began or time.perf_counter()
        self._step(batch, samples, self._tally)

    def end_round(self, number: int) -> None:
        replica, collective, tally = self._replica, self._collective, self._tally
        sent_before = collective.bytes_sent
        began = self._round_began or time.perf_counter()
        self._rounds += 1
        if self._rounds.bit_count() == 1:  # Ever more rarely, as an audit reads every value.
            replica.audit()
        outdated = replica.needs_layout()
        if not outdated:
            replica.collect()
        header = _HEADER.pack(tally.batches, tally.weight, outdated, self._board.stop_requested)
        headers = [_HEADER.unpack(each) for each in collective.all_gather(header)]
        if any(each[2] for each in headers):
            replica.adopt(self._link.request_layout(number, replica.manifest()))
            replica.collect()
            collective.all_gather(b"")
        contributions = [Contribution(*each[:2]) for each in headers]
        self._assignment.rule.exchange(replica.arenas(number % 2), contributions, collective)
        self._board.commit(collective.rank, number)
        replica.publish()
        self.stopped = any(each[3] for each in headers)
        tally.bytes_sent = collective.bytes_sent - sent_before
        self._round_began = time.perf_counter()
        tally.seconds = self._round_began - began if collective.rank == 0 else 0.0
        self._link.add_result(number, tally.to_wire())
        self._tally = Tally()

    def settle(self, audit: bool) -> list[Any]:
        """Whether a frozen tensor has changed; and, from worker 0, the state outside the arenas."""
        self.stopped, self._round_began = False, None
        thawed = audit and self._replica.audit()
        if self._collective.rank != 0:
            return [thawed, {}, {}, {}]
        settings, attributes = read_settings(self._optimizers), self._state.attributes()
        changed = (
            _scale_rates(changes(self._settings, settings), 1 / self._assignment.lr_factor),
            changes(self._attributes, attributes),
            self._state.irregular_state(),
        )
        self._settings, self._attributes = settings, attributes
        return [thawed, *map(_sendable, changed)]


def _scale_rates(settings: Mapping[Setting, Any], factor: float) -> dict[Setting, Any]:
    return {
        key: value * factor if key[2] == "lr" and value is not None and factor != 1 else value
        for key, value in settings.items()
    }


def _sendable(values: Mapping[Key, Any]) -> dict[Key, Any]:
    sendable = {}
    for key, value in values.items():
        try:
            wire.encode(value)
        except (TypeError, OverflowError) as error:
            logger.warning("Part of the trained state stays on worker 0: %s", error)
        else:
            sendable[key] = value
    return sendable
