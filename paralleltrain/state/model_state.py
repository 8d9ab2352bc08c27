"""The state that training changes, addressed alike in the driver's objects and in a replica."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paralleltrain.compat.huggingface import HOOKS_INSTALLED
from paralleltrain.compat.modules import own_buffers, own_parameters
from paralleltrain.input.batches import map_leaves
from paralleltrain.job.job import Job
from paralleltrain.optim.groups import optimizer_attributes, parameters_in, with_inner
from paralleltrain.serialization.tensors import is_dense
from paralleltrain.state.values import NUMBERS, copy_of, same_value

#: (PARAMETER or BUFFER, module number, name), or (OPTIMIZER, its number, parameter number, name).
Key = tuple[Any, ...]
PARAMETER, BUFFER, OPTIMIZER = "parameter", "buffer", "optimizer"
#: A strategy's state: (STRATEGY, a buffer's name or REPLICA, *a weight's key), (STRATEGY, a dtype's
#: name) for encoded small values, and in an open round also (AGREED, *a weight's key).
STRATEGY, REPLICA, AGREED = "strategy", "", "agreed"
#: Local state: (ATTRIBUTE, module number, name, or "" for its extra state), (SCALER, its number),
#: and (IRREGULAR, optimizer number, parameter number, the optimizer's own key, or a dot and the
#: name of its attribute).
LOCAL = ATTRIBUTE, SCALER, IRREGULAR = "attribute", "scaler", "irregular"
#: In an open round, with a table's module number and name: the ids that have changed in a
#: replicated one, and the gradients that wait for a placed one.
TOUCHED, STAGED = "touched row", "staged gradient"


def only(values: Mapping[Key, Any], *kinds: str) -> dict[Key, Any]:
    return {key: value for key, value in values.items() if key[0] in kinds}


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    own = vars(module).items()
    return {n: value for n, value in own if type(value) in (*NUMBERS, str) and n != HOOKS_INSTALLED}


class ModelState:
    """Reads and writes the tensors of some modules and optimizers by `Key`."""

    def __init__(
        self,
        job: Job,
        optimizers: Sequence[Optimizer],
        scalers: Sequence[Any],
        device: torch.device,
    ) -> None:
        self.modules = list(nn.ModuleList(job.modules()).modules())[1:]
        self.optimizers = optimizers
        #: With those that they wrap. A key's optimizer number is a place in this list.
        self.stateful_optimizers = with_inner(optimizers)
        homes = (type(each).__module__ for each in self.stateful_optimizers)
        self._has_subclass = not all(
            each.startswith(("torch.", "paralleltrain.")) for each in homes
        )
        #: Whether the optimizers may have had any at the last `scan`.
        self.had_irregular_state = True
        self.scalers = scalers
        self._device = device
        self._placed = list(job.placed_tables().values())

    def leave_out(self, parameters: Sequence[nn.Parameter]) -> None:
        """Treat these like placed tables, as they are in no replica either."""
        self._placed = list(parameters)

    def scan(self, with_placed: bool = False) -> dict[Key, Any]:
        """Every dense tensor, and every number in an optimizer's state, as it is now.

        Placed tables and the optimizer state of their rows are in no replica, and are left out.
        """
        found: dict[Key, Any] = {}
        placed = set() if with_placed else set(map(id, self._placed))
        seen = set(placed)
        for number, module in enumerate(self.modules):
            for name, parameter in own_parameters(module).items():
                if parameter is not None and id(parameter) not in seen and is_dense(parameter):
                    seen.add(id(parameter))
                    found[PARAMETER, number, name] = parameter
            for name, buffer in own_buffers(module).items():
                if buffer is not None and is_dense(buffer):
                    found[BUFFER, number, name] = buffer
        self.had_irregular_state = self._has_subclass
        for number, position, owner, state in self._parameter_states():
            if not _is_flat(state):
                self.had_irregular_state = True
                continue
            for name, value in state.items():
                if id(owner) not in placed or getattr(value, "ndim", 0) != 2:
                    found[OPTIMIZER, number, position, name] = value
        return found

    def optimizer_state(self) -> dict[Key, Any]:
        return only(self.scan(), OPTIMIZER)

    def weights(self) -> dict[Key, torch.Tensor]:
        """The parameters that an optimizer trains. A moving average of them is not among these."""
        held = {id(each) for each in parameters_in(*self.optimizers) if each.requires_grad}
        return {k: v for k, v in self.scan().items() if k[0] == PARAMETER and id(v) in held}

    def write(self, key: Key, current: Any, value: Any) -> None:
        """Give `key`, which holds `current` or nothing, a copy of `value`; in place if it can."""
        if not isinstance(value, torch.Tensor):
            self.put(key, value)
        elif can_overwrite(current, value):
            current.detach().copy_(value)
        elif key[0] == PARAMETER and current is not None:
            current.data = value.to(current.device, copy=True)
        elif not same_value(current, value):
            self.put(key, value.to(self.device_of(key), copy=True))

    def put(self, key: Key, value: Any) -> None:
        """Make `value` itself what `key` holds."""
        if key[0] == OPTIMIZER:
            optimizer = self.stateful_optimizers[key[1]]
            optimizer.state[self._owner(key)[1]][key[3]] = value
        elif key[0] == BUFFER:
            own_buffers(self.modules[key[1]])[key[2]] = value
        else:
            setattr(self.modules[key[1]], key[2], nn.Parameter(value, value.is_floating_point()))

    def remove(self, key: Key) -> None:
        if key[0] == OPTIMIZER:
            states, parameter = self.stateful_optimizers[key[1]].state, self._owner(key)[1]
            states[parameter].pop(key[3], None)
            if not states[parameter]:
                del states[parameter]
        else:
            setattr(self.modules[key[1]], key[2], None)

    def device_of(self, key: Key) -> torch.device:
        if key[0] != OPTIMIZER:
            return self._device
        group, parameter = self._owner(key)
        # torch.optim keeps step counts on the CPU, unless its kernels read them on the device.
        on_host = key[3] == "step" and not (group.get("fused") or group.get("capturable"))
        return torch.device("cpu") if on_host else parameter.device

    def local_state(self) -> dict[Key, Any]:
        """What `scan` leaves out: plain values on modules, loss scales, irregular state."""
        found: dict[Key, Any] = {
            (ATTRIBUTE, number, name): value
            for number, module in enumerate(self.modules)
            for name, value in plain_attributes(module).items()
            if name != "training"
        }
        for number, module in enumerate(self.modules):
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                found[ATTRIBUTE, number, ""] = copy_of(module.get_extra_state())
        found |= {(SCALER, number): each.state_dict() for number, each in enumerate(self.scalers)}
        return found | self.irregular_state()

    def irregular_state(self) -> dict[Key, Any]:
        """The optimizer state that holds lists, sparse tensors or such."""
        found: dict[Key, Any] = {
            (IRREGULAR, number, position): state
            for number, position, _, state in self._parameter_states()
            if not _is_flat(state)
        }
        for number, optimizer in self._with_own_state():
            states: Mapping[Any, Any] = optimizer.state
            found |= {(IRREGULAR, number, k): v for k, v in states.items() if isinstance(k, str)}
        for number, optimizer in enumerate(self.stateful_optimizers):
            own = optimizer_attributes(optimizer).items()
            found |= {(IRREGULAR, number, f".{name}"): value for name, value in own}
        return found

    def set_local_state(self, values: Mapping[Key, Any]) -> None:
        def move(leaf: Any) -> Any:
            return leaf.to(self._device) if isinstance(leaf, torch.Tensor) else leaf

        for key, value in values.items():
            if key[0] == IRREGULAR and str(key[2]).startswith("."):
                setattr(self.stateful_optimizers[key[1]], key[2][1:], map_leaves(move, value))
            elif key[0] == IRREGULAR:
                owner: Any = key[2] if isinstance(key[2], str) else self._owner(key)[1]
                self.stateful_optimizers[key[1]].state[owner] = map_leaves(move, value)
            elif key[0] == SCALER:
                if value and key[1] < len(self.scalers):
                    self.scalers[key[1]].load_state_dict(value)
            elif key[2]:
                name, _, flag = key[2].partition(".")  # As in "weight.requires_grad".
                owner = getattr(self.modules[key[1]], name) if flag else self.modules[key[1]]
                setattr(owner, flag or name, map_leaves(move, value))
            else:
                self.modules[key[1]].set_extra_state(value)

    def held_parameters(self) -> Iterator[tuple[int, int, torch.Tensor]]:
        """Each optimizer's, with its number and their positions in it."""
        for number, optimizer in self._with_own_state():
            for position, parameter in enumerate(parameters_in(optimizer)):
                yield number, position, parameter

    def _with_own_state(self) -> Iterable[tuple[int, Optimizer]]:
        """A wrapper may have the very `state` of the optimizer that it wraps."""
        found: dict[int, tuple[int, Optimizer]] = {}
        for number, optimizer in enumerate(self.stateful_optimizers):
            found.setdefault(id(optimizer.state), (number, optimizer))
        return found.values()

    def _parameter_states(self) -> Iterator[tuple[int, int, torch.Tensor, dict[str, Any]]]:
        for number, position, parameter in self.held_parameters():
            if state := self.stateful_optimizers[number].state.get(parameter):
                yield number, position, parameter, state

    def _owner(self, key: Key) -> tuple[dict[str, Any], torch.Tensor]:
        position = key[2]
        for group in self.stateful_optimizers[key[1]].param_groups:
            if position < len(group["params"]):
                return group, group["params"][position]
            position -= len(group["params"])
        raise KeyError(f"A worker's optimizer has a parameter that this one lacks: {key}")


def _is_flat(state: Mapping[str, Any]) -> bool:
    return all(
        is_dense(value) if isinstance(value, torch.Tensor) else isinstance(value, NUMBERS)
        for value in state.values()
    )


def can_overwrite(current: Any, value: torch.Tensor) -> bool:
    return (
        isinstance(current, torch.Tensor)
        and current.shape == value.shape
        and current.dtype == value.dtype
        # An expanded tensor has several elements at one address.
        and (current.is_contiguous() or 0 not in current.stride())
        and not current.is_inference()
    )


def staged_key(state: ModelState, weight: torch.Tensor) -> Key:
    """Where an open round has what waits for this table."""
    key = next(key for key, each in state.scan(with_placed=True).items() if each is weight)
    return STAGED, *key[1:]
