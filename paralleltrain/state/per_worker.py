"""The sync rule's state on each slot, kept by the driver while workers come and go."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from paralleltrain.serialization import wire
from paralleltrain.state.model_state import LOCAL, RULE, Key
from paralleltrain.state.values import same_value

_NOTES_BYTES = 1 << 16
_LENGTH_BYTES = 4


class _Carried(NamedTuple):
    parameter: torch.Tensor
    #: Its value when the state was received.
    agreed: torch.Tensor
    #: For each slot, its replica and the parts of its buffers, by name.
    slots: list[dict[str, torch.Tensor]]


class CarriedState:
    """Follows each parameter itself, as its key changes when layers are added or removed."""

    def __init__(self, workers: int) -> None:
        self._by_parameter: dict[int, _Carried] = {}
        self._notes: list[dict[Key, torch.Tensor]] = [{} for _ in range(workers)]

    def receive(
        self, current: Mapping[Key, Any], staged: Sequence[Iterable[tuple[Key, Any]]]
    ) -> None:
        """Copy each slot's staged state. `current` holds the agreed values of the same round."""
        received: dict[Key, _Carried] = {}
        for slot, values in enumerate(staged):
            for key, value in values:
                if not (owner := key[2:]):
                    self._notes[slot][key] = value.clone()
                    continue
                if owner not in received:
                    agreed = current[owner].detach().to("cpu", value.dtype, copy=True)
                    received[owner] = _Carried(current[owner], agreed, [{} for _ in staged])
                carried = received[owner]
                if key[1] != LOCAL or not torch.equal(value, carried.agreed):
                    carried.slots[slot][key[1]] = value.clone()
        self._by_parameter |= {id(each.parameter): each for each in received.values()}

    def for_slots(self, current: Mapping[Key, Any]) -> list[dict[Key, torch.Tensor]]:
        """Where the driver has changed a parameter, each replica moves by as much."""
        states = [dict(notes) for notes in self._notes]
        keys = {id(value): key for key, value in current.items()}
        self._by_parameter = {
            identity: carried
            for identity, carried in self._by_parameter.items()
            if identity in keys and carried.parameter.shape == carried.agreed.shape
        }
        for identity, (parameter, agreed, slots) in self._by_parameter.items():
            now = parameter.detach().to("cpu", agreed.dtype)
            has_changed = not same_value(now, agreed)
            for state, parts in zip(states, slots, strict=True):
                for name, value in parts.items():
                    moved = now + (value - agreed) if name == LOCAL and has_changed else value
                    state[(RULE, name, *keys[identity])] = moved
        return states


class OpenRound(NamedTuple):
    """One worker as it was before a fit's end closed its round, or made its rule flush."""

    steps: int
    weight: float
    values: dict[Key, Any]
    #: The discrete tensors that it had changed in that round.
    changed: list[Key]


def encode_notes(values: Mapping[str, Any]) -> torch.Tensor:
    data = wire.encode(values)
    if len(data) > _NOTES_BYTES - _LENGTH_BYTES:
        raise ValueError(
            f"Beside its buffers, a rule's state may hold {_NOTES_BYTES // 1024} KiB, not "
            f"{len(data):,} bytes. Name tensors like the weights in the rule's `buffers`."
        )
    notes = (len(data).to_bytes(_LENGTH_BYTES, "little") + data).ljust(_NOTES_BYTES, b"\0")
    return torch.frombuffer(bytearray(notes), dtype=torch.uint8)


def decode_notes(notes: torch.Tensor) -> dict[str, Any]:
    length = int.from_bytes(notes[:_LENGTH_BYTES].numpy().tobytes(), "little")
    return wire.decode(notes[_LENGTH_BYTES:][:length].numpy().tobytes())
