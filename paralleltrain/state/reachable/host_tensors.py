"""Tensors that the user's code keeps on the host, such as class weights, in a step on a device."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from paralleltrain.compat.compiled import never_compile_alone
from paralleltrain.compat.overrides import unpatched
from paralleltrain.compat.tensor_internals import write_count
from paralleltrain.input.batches import to_device
from paralleltrain.state.reachable.places import Array, Place

# A smaller tensor is copied each time, so that even a write through NumPy shows.
_LEAST_KEPT_BYTES = 1 << 16
#: With one of these set, a function writes to an argument other than its first.
_WRITING_OPTIONS = ("out", "training", "use_input_stats", "max_norm")
_IN_PLACE = frozenset(
    f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "iand", "ior", "ipow")
)


def lending_host_tensors(
    places: Iterable[Place], device: torch.device, modules: Iterable[nn.Module] = ()
) -> contextlib.AbstractContextManager[Any]:
    """A context for steps. It does nothing, and costs nothing, unless the job can reach one.

    Args:
        modules: Those that have stayed where the user has put them, as a loss often does.
    """
    held = nn.ModuleList(modules)
    values = [each.value for each in places if isinstance(each, Array)]
    values += [*held.parameters(), *held.buffers()]
    on_host = (torch.is_tensor(each) and each.is_cpu and each.ndim for each in values)
    is_needed = device.type != "cpu" and any(on_host)
    return _HostTensors(device) if is_needed else contextlib.nullcontext()


class _HostTensors(TorchFunctionMode):
    """A function that refuses a mix of devices is given copies on the device.

    The tensors themselves stay where they are, as the data or the user's other code may need them.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._refusing: set[Any] = set()
        self._kept = WeakIdKeyDictionary()
        never_compile_alone(_HostTensors.__torch_function__)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, kwargs = unpatched(function), kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if function not in self._refusing or not _can_move(function, args, kwargs):
            try:
                return function(*args, **kwargs)
            except RuntimeError as error:
                if "device" not in str(error) or not _can_move(function, args, kwargs):
                    raise
        result = function(*map(self._moved, args), **{n: self._moved(v) for n, v in kwargs.items()})
        self._refusing.add(function)
        return result

    def _moved(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._moved, value))
        if not (isinstance(value, torch.Tensor) and value.is_cpu):
            return value
        if value.requires_grad or value.is_sparse or value.nbytes < _LEAST_KEPT_BYTES:
            return to_device(value, self._device)
        version = write_count(value), value.data_ptr()
        if (kept := self._kept.get(value)) is None or kept[0] != version:
            kept = self._kept[value] = version, to_device(value.detach(), self._device)
        return kept[1]


def _can_move(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call mixes devices, and writes to none of the host's tensors."""
    given = (*args, *kwargs.values())
    members = (each for v in given for each in (v if type(v) in (list, tuple) else [v]))
    tensors = [each for each in members if isinstance(each, torch.Tensor)]
    if len({each.is_cpu for each in tensors}) < 2:
        return False
    name = getattr(function, "__name__", "")
    is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    if is_in_place and tensors[0].is_cpu:
        return False
    options = (kwargs.get(each) for each in _WRITING_OPTIONS)
    return all(each is None or each is False for each in options)
