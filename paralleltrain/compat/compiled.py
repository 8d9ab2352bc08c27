"""Pickling what torch.compile has wrapped, so that each worker compiles it the same way.

By itself torch refuses a compiled function, forgets `Module.compile()`, and drops some options.
"""

import functools
import inspect
import sys
import types
from typing import Any

from torch import nn

#: The attribute in which `Module.compile` leaves the compiled call.
COMPILED_CALL = "_compiled_call_impl"


def may_have_compiled() -> bool:
    """False as long as nothing has imported torch's compiler, which takes a second."""
    return "torch._dynamo" in sys.modules


def reduce_compiled(value: Any) -> Any:
    """For `reducer_override`: NotImplemented, unless `value` needs help."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        return NotImplemented
    if isinstance(value, nn.Module) and vars(value).get(COMPILED_CALL) is not None:
        usual: Any = value.__reduce_ex__(2)
        rebuild, arguments, state, *others = usual
        if isinstance(state, dict):
            state = state | {COMPILED_CALL: vars(value)[COMPILED_CALL]}
        return rebuild, arguments, state, *others
    if isinstance(value, types.FunctionType) and "_torchdynamo_orig_callable" in vars(value):
        wrapped = inspect.getclosurevars(value).nonlocals
        if isinstance(wrapped.get("self"), frames._TorchDynamoContext) and not _has_a_name(value):
            return _wrap, (wrapped["self"], vars(value)["_torchdynamo_orig_callable"])
    if type(value) is frames.OptimizeContext:
        kind, arguments, options = value.__reduce__()
        if hasattr(value, "fullgraph"):  # In torch 2.8 it is part of the callback.
            options |= {"fullgraph": value.fullgraph}
        return functools.partial(kind, **options), arguments
    return NotImplemented


def _wrap(compiler: Any, function: Any) -> Any:
    return compiler(function)


def _has_a_name(function: Any) -> bool:
    """Whether a worker gets this very wrapper by importing it."""
    found: Any = sys.modules.get(function.__module__) if function.__module__ != "__main__" else None
    for part in function.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is function
