"""The caller's own model and optimizers, as the place where committed rounds end up."""

from collections.abc import Iterable
from typing import Any

import torch

from paralleltrain.engine import pickling
from paralleltrain.engine.job import Job, optimizers_in
from paralleltrain.engine.stage import Stage
from paralleltrain.engine.state import OPTIMIZER, Key, TrainedState, same_value, snapshot


class AgreedState:
    """Copies rounds into the caller's objects, and notices when the caller changes them."""

    def __init__(self, job: Job, optimizer: Any, private_slots: int) -> None:
        self._job = job
        self._optimizers = optimizers_in(optimizer)
        self._private_slots = private_slots
        self._slot_states: list[dict[Key, Any]] | None = None
        self._received: set[Key] = set()
        self.rebind()

    def rebind(self) -> None:
        """Take the objects as they are now: the model may have other layers than before."""
        device = next((each.device for each in self._job.parameters()), torch.device("cpu"))
        self.state = TrainedState(self._job.modules(), self._optimizers, device)
        self._received = {key for key in self.state.scan() if key[0] == OPTIMIZER}

    def slot_states(self) -> list[dict[Key, Any]] | None:
        """Each slot's own optimizer state, unless the caller has changed worker 0's."""
        if self._slot_states is not None:
            current = _optimizer_part(self.state.scan().items())
            if not same_value(current, self._slot_states[0]):
                self._slot_states = None
        return self._slot_states

    def receive(self, stage: Stage, round_number: int) -> None:
        """Copy a committed round in. An interrupted call can be made again."""
        current, received = self.state.scan(), set()
        for key, value in stage.read(round_number):
            self.state.write(key, current.get(key), value)
            received.add(key)
        for key in (self._received - received) & current.keys():
            self.state.remove(key)
        self._received = received
        if self._private_slots:
            self._slot_states = [
                snapshot(_optimizer_part(stage.read(round_number, slot)))
                for slot in range(self._private_slots)
            ]

    def fingerprint(self) -> Any:
        """Changes with anything but hyperparameters, which steps carry, and writes to `.data`."""
        groups = [[group["params"] for group in each.param_groups] for each in self._optimizers]
        states = [each.state for each in self._optimizers]
        with self._job.naming_what_fails_to_pickle():
            return pickling.fingerprint((self._job, groups, states))

    def matches(self, stage: Stage, round_number: int) -> bool:
        current = self.state.scan()
        return all(same_value(current.get(key), value) for key, value in stage.read(round_number))


def _optimizer_part(values: Iterable[tuple[Key, Any]]) -> dict[Key, Any]:
    return {key: value for key, value in values if key[0] == OPTIMIZER}
