"""Each worker's `Strategy.state_dict`, as the driver keeps it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from paralleltrain.serialization import wire
from paralleltrain.state.model_state import REPLICA, STRATEGY, Key
from paralleltrain.state.values import same_value

#: The names of the strategies that keep nothing of their own, and so take each other's checkpoints.
STATELESS = AVERAGING, SYNCHRONOUS, WHOLE_BATCHES = "averaging", "synchronous", "whole batches"
_NOTES_BYTES = 1 << 16
_LENGTH_BYTES = 4


class StatefulStrategy(Protocol):
    """What this package needs of a `worker.strategies.base.Strategy`."""

    buffers: Sequence[str]

    @property
    def name(self) -> str: ...

    def regroup(
        self, states: Sequence[dict[str, torch.Tensor]], workers: int
    ) -> list[dict[str, torch.Tensor]]: ...


class _ForParameter(NamedTuple):
    parameter: torch.Tensor
    #: Its value when the state was received.
    agreed: torch.Tensor
    #: For each worker, its replica and the parts of its buffers, by name.
    workers: list[dict[str, torch.Tensor]]


class StrategyState:
    """Follows each parameter itself, as its key changes when layers are added or removed."""

    def __init__(self, workers: int) -> None:
        self._by_parameter: dict[int, _ForParameter] = {}
        self._notes: list[dict[Key, torch.Tensor]] = [{} for _ in range(workers)]

    def receive(
        self, current: Mapping[Key, Any], staged: Sequence[Iterable[tuple[Key, Any]]]
    ) -> None:
        """Copy each worker's staged state. `current` holds the agreed values of the same round."""
        received: dict[Key, _ForParameter] = {}
        for rank, values in enumerate(staged):
            for key, value in values:
                if not (owner := key[2:]):
                    self._notes[rank][key] = value.clone()
                    continue
                if owner not in received:
                    agreed = current[owner].detach().to("cpu", value.dtype, copy=True)
                    received[owner] = _ForParameter(current[owner], agreed, [{} for _ in staged])
                kept = received[owner]
                if key[1] != REPLICA or not torch.equal(value, kept.agreed):
                    kept.workers[rank][key[1]] = value.clone()
        self._by_parameter |= {id(each.parameter): each for each in received.values()}

    def for_workers(self, current: Mapping[Key, Any]) -> list[dict[Key, torch.Tensor]]:
        """Where the user has changed a parameter, each replica moves by as much."""
        states = [dict(notes) for notes in self._notes]
        keys = {id(value): key for key, value in current.items()}
        self._by_parameter = {
            identity: kept
            for identity, kept in self._by_parameter.items()
            if identity in keys and kept.parameter.shape == kept.agreed.shape
        }
        for identity, (parameter, agreed, workers) in self._by_parameter.items():
            now = parameter.detach().to("cpu", agreed.dtype)
            has_changed = not same_value(now, agreed)
            for state, parts in zip(states, workers, strict=True):
                for name, value in parts.items():
                    moved = now + (value - agreed) if name == REPLICA and has_changed else value
                    state[(STRATEGY, name, *keys[identity])] = moved
        return states


def regrouped(
    old: Sequence[Mapping[Key, Any]],
    workers: int,
    current: Mapping[Key, Any],
    strategy: StatefulStrategy,
) -> list[dict[Key, Any]]:
    """Each new worker takes after an old one. What the old ones have not sent is shared out."""
    new = [dict(old[rank % len(old)]) for rank in range(workers)]
    for owner in {key[2:] for own in old for key in own if key[0] == STRATEGY and key[2:]}:
        if replicas := [own[key] for own in old if (key := (STRATEGY, REPLICA, *owner)) in own]:
            base = current[owner].detach().to("cpu", replicas[0].dtype)
            mean = base + torch.stack([each - base for each in replicas]).sum(0) / len(old)
            for own in new:
                own[(STRATEGY, REPLICA, *owner)] = mean
        keys = {name: (STRATEGY, name, *owner) for name in strategy.buffers}
        if keys and all(key in own for key in keys.values() for own in old):
            states = [{name: own[key] for name, key in keys.items()} for own in old]
            for own, state in zip(new, strategy.regroup(states, workers), strict=True):
                own |= {key: state[name] for name, key in keys.items()}
    return new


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
