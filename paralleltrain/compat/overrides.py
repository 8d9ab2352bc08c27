"""What a TorchFunctionMode can learn about the call that it is given."""

import sys
import types
from typing import Any

import torch

_DISPATCH = torch.overrides.handle_torch_function.__code__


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
    return types.FunctionType(frame.f_back.f_code, frame.f_back.f_globals)
