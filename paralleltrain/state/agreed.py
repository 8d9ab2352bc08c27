"""The driver's own model and optimizers, as the place where committed rounds end up."""

import contextlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from paralleltrain.compat.openmp import on_one_thread
from paralleltrain.embeddings.pieces import table_checksum
from paralleltrain.job.job import Job
from paralleltrain.job.side_effects import Watchlist
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.serialization import pickling
from paralleltrain.state.layout import SnapshotId
from paralleltrain.state.loose import LooseState
from paralleltrain.state.model_state import LOCAL, LOOSE, OPTIMIZER, RULE, Key, ModelState
from paralleltrain.state.per_worker import CarriedState, OpenRound
from paralleltrain.state.snapshots import SnapshotStore
from paralleltrain.state.values import same_value, snapshot
from paralleltrain.sync.rule import SyncRule

logger = logging.getLogger("paralleltrain")

# Copying more than this takes longer than woken threads go on spinning.
_MOST_SERIAL_BYTES = 1 << 25


class AgreedState:
    """Copies rounds into the driver's objects, and notices when the driver changes them."""

    def __init__(self, job: Job, optimizer: Any, workers: int) -> None:
        self._job = job
        self._optimizers = optimizers_in(optimizer)
        self.workers = workers
        self._carried = CarriedState(workers)
        #: The batches of all committed rounds, over all fits.
        self.batches = 0
        #: Some have been trained since the sync rule last flushed.
        self.needs_flush = False
        #: The number of workers has changed since the last round.
        self.is_regrouped = False
        self._slot_states: list[dict[Key, Any]] | None = None
        self._received: set[Key] = set()
        self._loose = LooseState(workers)
        self._modules: list[torch.nn.Module] = []
        #: Each slot as it was before this fit ended a round early, for the last checkpoint.
        self.unclosed: list[OpenRound] | None = None
        self._reopened: tuple[list[OpenRound], dict[Key, Any]] | None = None
        self._warnings: set[str] = set()
        self.rebind()

    def rebind(self) -> None:
        """Take the objects as they are now: the model may have other layers than before."""
        with self._job.naming_what_fails_to_pickle():
            contents = pickling.contents_of(self._job)
        job, placed, scalers = self._job, self._job.placed_tables().values(), contents.scalers
        self.modules_needed, self.watchlist = contents.modules, Watchlist.of(job, contents)
        self.state = ModelState(job.modules(), self._optimizers, scalers, job.device, placed)
        if self._modules != self.state.modules:  # Keys hold the modules' numbers.
            self._modules, self._loose = self.state.modules, LooseState(self.workers)
        self._received = {key for key in self.state.scan() if key[0] == OPTIMIZER}

    def warn_once(self, warnings: Iterable[str]) -> None:
        for each in warnings:
            if each not in self._warnings:
                self._warnings.add(each)
                logger.warning("%s", each)

    def slot_states(self) -> list[dict[Key, Any]] | None:
        """Each slot's own optimizer state, unless the driver has changed worker 0's."""
        if self._slot_states is not None:
            current = {k: value for k, value in self.state.scan().items() if k[0] == OPTIMIZER}
            if not same_value(current, self._slot_states[0]):
                self._slot_states = None
        return self._slot_states

    def rule_states(self) -> list[dict[Key, torch.Tensor]]:
        return self._carried.for_slots(self.state.scan())

    def loose_states(self) -> list[dict[Key, Any]]:
        return self._loose.for_slots(self.state)

    def slots(self) -> tuple[list[dict[Key, Any]], bool]:
        """All that each slot has of its own, and whether that includes optimizer state."""
        private = self.slot_states()
        optimizers = private or [{}] * self.workers
        parts = zip(optimizers, self.rule_states(), self.loose_states(), strict=True)
        return [optimizer | rule | loose for optimizer, rule, loose in parts], private is not None

    def set_slots(
        self, slots: Sequence[Mapping[Key, Any]], private_optimizer: bool, rules: Sequence[SyncRule]
    ) -> None:
        """Take what `slots` returned, perhaps for another number of workers."""
        self.is_regrouped = len(slots) != self.workers
        if self.is_regrouped:
            slots = _regrouped(slots, self.workers, self.state.scan(), rules)

        def only(*kinds: str) -> list[dict[Key, Any]]:
            return [{key: v for key, v in own.items() if key[0] in kinds} for own in slots]

        self._slot_states = only(OPTIMIZER) if private_optimizer else None
        self._carried = CarriedState(self.workers)
        self._carried.receive(self.state.scan(), [own.items() for own in only(RULE)])
        self._loose.assign(self.state, only(*LOOSE))

    def regroup(self, workers: int, rules: Sequence[SyncRule]) -> None:
        if workers != self.workers:
            slots, private_optimizer = self.slots()
            self.workers = workers
            self.set_slots(slots, private_optimizer, rules)
            self.forget_open_rounds()

    def reopen(self, rounds: list[OpenRound]) -> None:
        """Have the slots go on from these, unless the driver changes its objects first."""
        self._reopened = rounds, snapshot(self._contents())

    def take_reopened(self) -> list[OpenRound] | None:
        reopened, self._reopened = self._reopened, None
        return reopened[0] if reopened and same_value(reopened[1], self._contents()) else None

    def _contents(self) -> dict[Key, Any]:
        """With checksums for placed tables, which may be too large to copy."""
        held, everything = self.state.scan(), self.state.scan(with_placed=True)
        placed = {key: table_checksum(each) for key, each in everything.items() if key not in held}
        return held | placed

    def forget_open_rounds(self) -> None:
        self.unclosed = self._reopened = None

    def receive_loose(self, changed: Sequence[Mapping[Key, Any]]) -> None:
        self._loose.receive(self.state, changed)

    def receive(
        self, stage: SnapshotStore, mark: SnapshotId, slots: Sequence[int], private_optimizer: bool
    ) -> None:
        """Copy a committed round in. An interrupted call can be made again.

        Args:
            slots: Those whose own state is on the snapshot store. That of a lost host is not.
        """
        current, received = self.state.scan(), set()
        for key, value in stage.read(mark):
            is_large = isinstance(value, torch.Tensor) and value.nbytes > _MOST_SERIAL_BYTES
            with contextlib.nullcontext() if is_large else on_one_thread():
                self.state.write(key, current.get(key), value)
            received.add(key)
        for key in (self._received - received) & current.keys():
            self.state.remove(key)
        self._received, self.is_regrouped = received, False
        if len(slots) < self.workers:
            self.workers, self._carried = len(slots), CarriedState(len(slots))
            self._loose.keep(slots)
            self.forget_open_rounds()
        self._slot_states = None
        if private_optimizer:
            self._slot_states = [snapshot(dict(stage.read(mark, s, [OPTIMIZER]))) for s in slots]
        self._carried.receive(current, [stage.read(mark, slot, [RULE]) for slot in slots])

    def fingerprint(self) -> Any:
        """Changes with anything but hyperparameters, which steps carry, and writes to `.data`."""
        groups = [[group["params"] for group in each.param_groups] for each in self._optimizers]
        states = [each.state for each in self._optimizers]
        with self._job.naming_what_fails_to_pickle():
            return pickling.fingerprint((self._job, groups, states))

    def matches(self, stage: SnapshotStore, mark: SnapshotId) -> bool:
        current = self.state.scan()
        return all(same_value(current.get(key), value) for key, value in stage.read(mark))


def _regrouped(
    old: Sequence[Mapping[Key, Any]],
    workers: int,
    current: Mapping[Key, Any],
    rules: Sequence[SyncRule],
) -> list[dict[Key, Any]]:
    """Each slot takes after an old one. What the old ones have not sent is shared out."""
    slots = [dict(old[slot % len(old)]) for slot in range(workers)]
    for owner in {key[2:] for own in old for key in own if key[0] == RULE and key[2:]}:
        if replicas := [own[key] for own in old if (key := (RULE, LOCAL, *owner)) in own]:
            base = current[owner].detach().to("cpu", replicas[0].dtype)
            mean = base + torch.stack([each - base for each in replicas]).sum(0) / len(old)
            for own in slots:
                own[(RULE, LOCAL, *owner)] = mean
        keys = {name: (RULE, name, *owner) for name in (rules[0].buffers if rules else ())}
        if keys and all(key in own for key in keys.values() for own in old):
            states = [{name: own[key] for name, key in keys.items()} for own in old]
            for own, state in zip(slots, rules[0].regroup(states, workers), strict=True):
                own |= {key: state[name] for name, key in keys.items()}
    return slots
