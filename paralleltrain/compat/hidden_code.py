"""Code that takes tensors unseen by a TorchFunctionMode, and changes that leave no trace."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

_lock = threading.Lock()
_users = 0
_FUNCTION_BASE: Any = _SingleLevelFunction
_SCRIPT_CALLS: dict[Any, Any] = {
    each: vars(each)["__call__"] for each in (torch.ScriptFunction, torch.ScriptMethod)
}


class WatchfulMode(TorchFunctionMode):
    def before_hidden_code(self, arguments: Any) -> None:
        """Within `announcing_hidden_code`, before an autograd function or TorchScript runs."""
        raise NotImplementedError


@contextlib.contextmanager
def announcing_hidden_code() -> Iterator[None]:
    global _users
    with _lock:
        if not _users:
            # `Function.apply` looks this up on each call, so its earlier aliases come here too.
            _FUNCTION_BASE.apply = classmethod(_apply)
            for kind, call in _SCRIPT_CALLS.items():
                kind.__call__ = _announced(call)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                del _FUNCTION_BASE.apply
                for kind, call in _SCRIPT_CALLS.items():
                    kind.__call__ = call


def _announce(arguments: Any) -> None:
    for mode in _get_current_function_mode_stack():
        if isinstance(mode, WatchfulMode):
            with torch._C.DisableTorchFunction():
                mode.before_hidden_code(arguments)


def _apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    _announce((args, kwargs))
    return super(_SingleLevelFunction, cls).apply(*args, **kwargs)


def _announced(call: Any) -> Any:
    def announced(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        _announce((args, kwargs))
        return call.__get__(self)(*args, **kwargs)

    return announced


@contextlib.contextmanager
def outside_transforms(tensor: torch.Tensor) -> Iterator[None]:
    """A copy of the tensor that is made here is of its own kind, and can become its `data`."""
    with (
        torch._C.DisableTorchFunction(),
        torch.inference_mode(tensor.is_inference()),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
    ):
        yield


def add_hidden_hook(tensor: torch.Tensor, hook: Callable[[Any], Any]) -> None:
    """On the gradient of a computed tensor. It runs before the hooks that are added later."""
    # If the table stayed, later hooks would join it, even after a write in place.
    others, tensor._backward_hooks = tensor._backward_hooks, None
    tensor.register_hook(hook)
    tensor._backward_hooks = others
