"""Pickling what torch.compile has wrapped, and keeping the compiler out of the library's code."""

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

#: The attribute in which `Module.compile` leaves the compiled call.
COMPILED_CALL = "_compiled_call_impl"
_STATIC_MARK = "_dynamo_static_input_type"
_eager_lock, _eager_stance, _eager_users = threading.Lock(), contextlib.ExitStack(), 0


def may_have_compiled() -> bool:
    """False as long as nothing has imported torch's compiler, which takes a second."""
    return "torch._dynamo" in sys.modules


def has_compiled_code() -> bool:
    """Whether this process has given anything to torch.compile."""
    frames = _eval_frame()
    return frames is not None and any(map(callable, frames.cached_backends.values()))


def is_compiler_at_work() -> bool:
    """Also while it builds guards, by which time `torch.compiler.is_compiling` is False again."""
    return may_have_compiled() and torch._guards.CompileContext.try_get() is not None


def allow_compiling_on_threads() -> None:
    """Call it before threads that will end may run compiled code.

    Without a GPU, the compiler of a CUDA build installs a stand-in for one. In torch 2.9 to 2.11,
    that is freed with the thread that installed it, and the next compilation crashes the process.
    """
    install = getattr(torch._C, "_ensureCUDADeviceGuardSet", None)
    is_main = threading.current_thread() is threading.main_thread()
    if install and is_main and has_compiled_code() and not torch.cuda.is_available():
        install()


def is_compiler(value: Any) -> bool:
    """Whether it holds the options of a torch.compile, and caches that fill as it is used."""
    frames = _eval_frame()
    return frames is not None and type(value) is frames.OptimizeContext


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Without the mark that the compiler leaves on each parameter and buffer that it meets."""
    return {name: value for name, value in vars(tensor).items() if name != _STATIC_MARK}


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Inside this context, compiled code runs as it was written.

    The stance is the whole process's, so the last thread to leave puts it back.
    """
    global _eager_users
    with _eager_lock:
        if not _eager_users and may_have_compiled():
            _eager_stance.enter_context(torch.compiler.set_stance("force_eager"))
        _eager_users += 1
    try:
        yield
    finally:
        with _eager_lock:
            _eager_users -= 1
            if not _eager_users:
                _eager_stance.close()


def plain_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """With its hooks, and whether or not it has a compiled call."""
    return module._call_impl(*args, **kwargs)


def remove_marks(tensor: torch.Tensor) -> None:
    """Those that the compiler leaves, which a pickle or a copy would keep."""
    for name in [name for name in vars(tensor) if name.startswith(("_dynamo_", "_has_dynamo_"))]:
        del vars(tensor)[name]


def between_graphs(function: Callable[..., Any], reason: str) -> Callable[..., Any]:
    """The function, such that compiled code ends its graph to call it."""
    return torch.compiler.disable(function, reason=reason) if may_have_compiled() else function


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Let the function become part of a caller's graph, but have no graphs of its own."""
    frames: Any = torch._C._dynamo.eval_frame  # It is there before the compiler is imported.
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def reduce_compiled(value: Any) -> Any:
    """For `reducer_override`: NotImplemented, unless `value` needs help.

    By itself torch refuses a compiled function, forgets `Module.compile()`, and drops some options.
    """
    frames = _eval_frame()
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
    if is_compiler(value):
        kind, arguments, options = value.__reduce__()
        if hasattr(value, "fullgraph"):  # In torch 2.8 it is part of the callback.
            options |= {"fullgraph": value.fullgraph}
        return functools.partial(kind, **options), arguments
    return NotImplemented


def _eval_frame() -> Any:
    """None as long as nothing has imported it."""
    return sys.modules.get("torch._dynamo.eval_frame")


def _wrap(compiler: Any, function: Any) -> Any:
    return compiler(function)


def _has_a_name(function: Any) -> bool:
    """Whether a worker gets this very wrapper by importing it."""
    found: Any = sys.modules.get(function.__module__) if function.__module__ != "__main__" else None
    for part in function.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is function


def original_of(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or else the model itself."""
    return vars(model)["_modules"].get("_orig_mod", model)
