"""A digest of all that a job can reach, but for the values that training is known to change.

While it stays the same in the driver and on every worker, replicas need only those values.
"""

import hashlib
import zlib
from collections.abc import Container, Iterable, Mapping
from typing import Any

from torch import nn

from paralleltrain.compat.compiled import is_compiler
from paralleltrain.compat.modules import own_parameters
from paralleltrain.compat.optimizer_steps import HAS_STEPPED
from paralleltrain.optim.groups import optimizer_attributes
from paralleltrain.serialization.pickling import SharingPickler
from paralleltrain.state.hyperparameters import is_constant
from paralleltrain.state.model_state import BUFFER, PARAMETER, ModelState, only, plain_attributes


def tracked_tensors(state: ModelState) -> dict[int, Any]:
    """For a worker's digest: its parameters and buffers, of which only names and flags count."""
    tensors = only(state.scan(with_placed=True), PARAMETER, BUFFER).items()
    return {id(each): (key, each.requires_grad) for key, each in tensors}


def derived_weights(module: nn.Module) -> list[str]:
    """weight_norm, spectral_norm and pruning compute a weight anew before each forward pass."""
    sources = (name.rpartition("_") for name in own_parameters(module))
    return [name for name, _, end in sources if end in ("v", "orig") and name in vars(module)]


def structure_digest(
    value: Any,
    state: ModelState,
    tracked: Mapping[int, Any],
    ignored: Iterable[Any] = (),
    with_variables: bool = False,
    storages: Container[int] = (),
) -> bytes | None:
    """None if something cannot be pickled, such as what a step has left on a worker's model.

    Args:
        tracked: By their ids, the tensors whose values do not count, and what does.
        ignored: Objects that do not count at all.
        with_variables: Those of imported modules and classes count too.
        storages: The addresses of the tracked tensors'. It counts which other tensors view them.
    """
    pickler = _StructurePickler(state, tracked, ignored)
    try:
        stream = pickler.dumps((value, pickler.variables() if with_variables else None))
    except Exception:
        return None
    views = [address in storages for _, address, _ in pickler.aliases]
    return hashlib.sha256(stream + repr((pickler.checksums, views)).encode()).digest()


class _StructurePickler(SharingPickler):
    def __init__(
        self, state: ModelState, tracked: Mapping[int, Any], ignored: Iterable[Any]
    ) -> None:
        self.checksums: list[int] = []
        super().__init__(self._note, {key: (tuple, (form,)) for key, form in tracked.items()})
        self._ignored = set(map(id, (*ignored, *state.scalers)))
        self._owners = set(map(id, (*state.modules, *state.stateful_optimizers)))
        self._groups = {id(group) for each in state.optimizers for group in each.param_groups}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._ignored:
            return tuple, ()
        if is_compiler(value):
            return int, (id(value),)
        reduced = super().reducer_override(value)
        if id(value) not in self._owners:
            return reduced
        parts = list(value.__reduce_ex__(5) if reduced is NotImplemented else reduced)
        if len(parts) > 2 and type(parts[2]) is dict:
            parts[2] = _without_tracked_values(value, parts[2], self._groups)
        return tuple(parts)

    def _note(self, buffer: Any) -> bool:
        self.checksums.append(zlib.crc32(buffer.raw()))
        return False


def _without_tracked_values(owner: Any, state: dict[str, Any], known: set[int]) -> dict[str, Any]:
    if isinstance(owner, nn.Module):
        return state | dict.fromkeys([*plain_attributes(owner), *derived_weights(owner)])
    groups = [
        {n: None if id(group) in known and is_constant(v) else v for n, v in sorted(group.items())}
        for group in owner.param_groups
    ]
    tracked = "state", "step", HAS_STEPPED, *optimizer_attributes(owner)
    own = {name: value for name, value in state.items() if name not in tracked}
    return own | {"param_groups": groups}
