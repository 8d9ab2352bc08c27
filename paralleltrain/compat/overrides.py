"""The modes that intercept torch's functions, and what one can learn about a call."""

import sys
import types
from typing import Any

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_DISPATCH = torch.overrides.handle_torch_function.__code__


def enclosing_mode() -> str | None:
    """Words for a context of this thread's that may change what any operator does."""
    modes = *torch.overrides._get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()
    for mode in (each for each in modes if not isinstance(each, DeviceContext)):
        return f"a {type(mode).__name__}"
    return "saved_tensors_hooks" if has_saved_tensors_hooks() else None


def has_saved_tensors_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def calling_frame() -> types.FrameType:
    """In `__torch_function__`: the frame that has called torch's function."""
    frame: Any = sys._getframe(2)
    return frame.f_back.f_back if frame.f_code is _DISPATCH else frame


def unpatched(function: Any) -> Any:
    """In `__torch_function__`: the function that was called.

    Those of `torch.nn.functional` pass on what their name refers to. If the user has put a wrapper
    there, that is running already, and must not run a second time.
    """
    if type(function) is not types.FunctionType or torch.compiler.is_compiling():
        return function
    frame: Any = sys._getframe(2)
    if frame.f_code is not _DISPATCH or function.__globals__.get("__name__", "")[:5] == "torch":
        return function
    if function.__code__ is frame.f_back.f_code:  # The user's own function, which names itself.
        return function
    return types.FunctionType(frame.f_back.f_code, frame.f_back.f_globals)
