"""State by the names of its layers and parameters, which unlike `Key`s can be stored."""

from collections.abc import Mapping
from typing import Any

from paralleltrain.job.job import Job
from paralleltrain.optim.groups import parameters_in
from paralleltrain.state.model_state import (
    AGREED,
    ATTRIBUTE,
    BUFFER,
    IRREGULAR,
    OPTIMIZER,
    PARAMETER,
    REPLICA,
    SCALER,
    STAGED,
    STRATEGY,
    TOUCHED,
    Key,
    ModelState,
)
from paralleltrain.state.strategy_state import decode_notes, encode_notes

#: Nested dicts, whose first key is a kind of state.
Named = dict[str, Any]


class Names:
    def __init__(self, job: Job, state: ModelState) -> None:
        paths: dict[int, str] = {}
        for prefix, root in job.named_roots().items():
            paths = {id(each): path for path, each in root.named_modules(prefix=prefix)} | paths
        self._paths = [paths[id(each)] for each in state.modules]
        self._numbers = {path: number for number, path in enumerate(self._paths)}
        found = state.scan(with_placed=True)
        by_id = {id(v): self._name(key) for key, v in found.items() if key[0] == PARAMETER}
        self.parameters = {self._name(key): v for key, v in found.items() if key[0] == PARAMETER}
        #: For each optimizer and each of its groups, the names of its parameters.
        self.groups = [
            [[by_id.get(id(p), "") for p in group["params"]] for group in each.param_groups]
            for each in state.optimizers
        ]
        self._held = [
            [by_id.get(id(p), "") for p in parameters_in(each)]
            for each in state.stateful_optimizers
        ]
        self._positions = [{name: at for at, name in enumerate(held)} for held in self._held]

    def of(self, values: Mapping[Key, Any]) -> Named:
        named: Named = {}
        for key, value in values.items():
            *branches, leaf = self._place(key)
            node = named
            for branch in branches:
                node = node.setdefault(branch, {})
            node[leaf] = decode_notes(value) if branches == ["rule values"] else value
        return named

    def keyed(self, named: Named) -> dict[Key, Any]:
        """The way back. What belongs to a module that has gone is left out."""
        values: dict[Key, Any] = {}

        def add(kind: tuple[Any, ...], table: Mapping[str, Any]) -> None:
            for name, value in table.items():
                path, _, own_name = name.rpartition(".")
                if path in self._numbers:
                    values[(*kind, self._numbers[path], own_name)] = value

        add((PARAMETER,), named.get("parameters", {}))
        add((BUFFER,), named.get("buffers", {}))
        add((ATTRIBUTE,), named.get("attributes", {}))
        add((TOUCHED,), named.get("touched rows", {}))
        add((STAGED,), named.get("staged gradients", {}))
        add((AGREED, PARAMETER), named.get("agreed", {}))
        add((STRATEGY, REPLICA, PARAMETER), named.get("replica", {}))
        for buffer, table in named.get("rule buffers", {}).items():
            add((STRATEGY, buffer, PARAMETER), table)
        values |= {(STRATEGY, t): encode_notes(v) for t, v in named.get("rule values", {}).items()}
        values |= {(SCALER, int(n)): state for n, state in named.get("scalers", {}).items()}
        for number, positions in enumerate(self._positions):
            for name, state in named.get("optimizers", {}).get(str(number), {}).items():
                values |= {(OPTIMIZER, number, positions[name], k): v for k, v in state.items()}
            for name, state in named.get("irregular", {}).get(str(number), {}).items():
                values[IRREGULAR, number, positions.get(name, name)] = state
        return values

    def _place(self, key: Key) -> tuple[Any, ...]:
        kind = key[0]
        if kind == OPTIMIZER:
            return "optimizers", str(key[1]), self._held[key[1]][key[2]], key[3]
        if kind == IRREGULAR:
            owner = key[2] if isinstance(key[2], str) else self._held[key[1]][key[2]]
            return "irregular", str(key[1]), owner
        if kind == SCALER:
            return "scalers", str(key[1])
        if kind == AGREED:
            return "agreed", self._name(key)
        if kind != STRATEGY:
            return f"{kind}s", self._name(key)
        if not key[2:]:
            return "rule values", key[1]
        return *(["replica"] if key[1] == REPLICA else ["rule buffers", key[1]]), self._name(key)

    def _name(self, key: Key) -> str:
        return f"{self._paths[key[-2]]}.{key[-1]}"
