"""What a Transformers model keeps outside itself, and a pickle would lose.

It records hidden states, attentions and router logits through hooks, which it installs on first
use. Without this, a worker would record nothing, and a mixture of experts would lose a loss.
"""

import importlib
import sys
from typing import Any

from torch import nn

#: Says that one copy of the model has the hooks, and so must not be set on another.
HOOKS_INSTALLED = "_output_capturing_hooks_installed"

_MODELS, _HOOKS = "transformers.modeling_utils", "transformers.utils.output_capturing"
_REGISTRY, _COLLECTOR = "_CAN_RECORD_REGISTRY", "_active_collector"


def reduce_global(value: Any) -> Any:
    """The hooks must write to the worker's own collector, not to a copy of the driver's."""
    module = sys.modules.get(_HOOKS)
    if value is not None and value is getattr(module, _COLLECTOR, None):
        return getattr, (module, _COLLECTOR)
    return NotImplemented


def with_registration(model: nn.Module, reduced: Any) -> Any:
    """Add what the model's constructor has registered to the way that it is pickled."""
    registry = getattr(sys.modules.get(_MODELS), _REGISTRY, None)
    key = str(type(model))
    if not isinstance(registry, dict) or key not in registry:
        return reduced
    usual: Any = model.__reduce_ex__(2) if reduced is NotImplemented else reduced
    rebuild, arguments, *others = usual
    return _register_and_rebuild, (key, dict.get(registry, key), rebuild, arguments), *others


def _register_and_rebuild(key: str, recorded: Any, rebuild: Any, arguments: Any) -> Any:
    dict.__setitem__(getattr(importlib.import_module(_MODELS), _REGISTRY), key, recorded)
    return rebuild(*arguments)
