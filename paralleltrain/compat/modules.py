"""A module's own tables. Unlike the public iterators, they are quick, writable, and hold Nones."""

import collections
import operator
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn

_Table = Callable[[nn.Module], dict[str, torch.Tensor | None]]
own_parameters: _Table = operator.attrgetter("_parameters")
own_buffers: _Table = operator.attrgetter("_buffers")
own_children: Callable[[nn.Module], dict[str, nn.Module | None]] = operator.attrgetter("_modules")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
#: What every module has in its `__dict__`.
BOOKKEEPING = frozenset(vars(nn.Module()))


def global_hooks() -> list[tuple[ModuleType, str]]:
    """The variables that hold hooks for all modules, if there are any such hooks."""
    owner = nn.modules.module
    names = [name for name in vars(owner) if name.startswith("_global_")]
    has_any = any(vars(owner)[name] for name in names if name.endswith("_hooks"))
    return [(owner, name) for name in names] if has_any else []


def hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    return [getattr(module, name) for name in _HOOKS]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def as_state_dict(weights: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """With the modules' versions, without which they would take it for one of an old torch."""
    ordered: Any = collections.OrderedDict(weights)
    ordered._metadata = getattr(model.state_dict(), "_metadata", None)
    return ordered


def children_of(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, it lists a layer under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in _HOOKS)


def shallow_copy(
    module: nn.Module,
    replace_tensor: Callable[[str, torch.Tensor], Any],
    replace_child: Callable[[str, nn.Module], nn.Module],
) -> nn.Module:
    """Without hooks or compiled code. The functions are given each part's name and value."""

    def replaced(table: Mapping[str, Any], replace: Callable[[str, Any], Any]) -> dict[str, Any]:
        return {name: None if v is None else replace(name, v) for name, v in table.items()}

    copied = object.__new__(type(module))
    # Lists and dicts are copied, so that what the copy adds to one stays out of the original.
    state = {n: v.copy() if type(v) in (list, dict) else v for n, v in vars(module).items()}
    vars(copied).update(
        state | {name: collections.OrderedDict() for name in _HOOKS},
        _compiled_call_impl=None,
        _parameters=replaced(module._parameters, replace_tensor),
        _buffers=replaced(module._buffers, replace_tensor),
        _modules=replaced(module._modules, replace_child),
    )
    return copied


def share_tensors(holder: nn.Module, original: nn.Module, names: Collection[str]) -> None:
    """Give `holder` these of the original's own parameters and buffers."""
    holder._parameters.update({n: p for n, p in original._parameters.items() if n in names})
    if any(name in names for name in original._buffers):
        # The dict itself, as `to` and training may replace a buffer instead of writing to it.
        holder._buffers = original._buffers
        holder._non_persistent_buffers_set = original._non_persistent_buffers_set


def set_child(holder: nn.Module, name: str, child: nn.Module) -> None:
    """Unlike `add_module`, it takes any name and runs no registration hooks."""
    holder._modules[name] = child
