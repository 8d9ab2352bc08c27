"""State outside the flat buffers, which is never averaged: each slot keeps its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from paralleltrain.state.model_state import Key, ModelState
from paralleltrain.state.values import same_value, snapshot

_MISSING = object()


class LooseState:
    """The driver's objects hold slot 0's values. This holds the others', where they differ."""

    def __init__(self, workers: int) -> None:
        self._slots: list[dict[Key, Any]] = [{} for _ in range(workers)]
        #: For each key in those, the driver's value at the time.
        self._drivers: dict[Key, Any] = {}

    def receive(self, state: ModelState, changed: Sequence[Mapping[Key, Any]]) -> None:
        """Take what each slot has changed since it was loaded, or last told."""
        if not any(changed):
            return
        before = state.loose()
        earlier = {key: before[key] for key in changed[0] if key in before}
        state.set_loose(changed[0])
        self.assign(
            state, [earlier | a | dict(b) for a, b in zip(self._slots, changed, strict=True)]
        )

    def assign(self, state: ModelState, slots: Sequence[Mapping[Key, Any]]) -> None:
        current = state.loose()
        self._slots = [
            {k: v for k, v in own.items() if slot and not same_value(current.get(k, _MISSING), v)}
            for slot, own in enumerate(slots)
        ]
        self._drivers = {k: snapshot(current.get(k, _MISSING)) for own in self._slots for k in own}

    def keep(self, slots: Sequence[int]) -> None:
        self._slots = [self._slots[slot] for slot in slots]

    def for_slots(self, state: ModelState) -> list[dict[Key, Any]]:
        """A value that the driver has changed replaces every slot's."""
        if self._drivers:
            now = state.loose()
            kept = {
                k for k, value in self._drivers.items() if same_value(now.get(k, _MISSING), value)
            }
            self._slots = [{k: v for k, v in own.items() if k in kept} for own in self._slots]
        return self._slots
