"""Running modules through torch's compiler. Each function imports it, which takes seconds."""

import builtins
import contextlib
import functools
import importlib
import itertools
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from paralleltrain.compat.compiled import plain_call

# Dropout then draws what it does in an eager step, and on a CPU no more slowly.
_OPTIONS: dict[str, Any] = {"fallback_random": True}
_numbers = itertools.count()


def new_compiled_call() -> Callable[..., Any]:
    """`f(module, *args, **kwargs)`, whose graphs are its own and go when it does."""
    # The compiler keeps graphs on the code, what it learns of shapes under the code's name, and
    # its helpers among the globals.
    name = f"compiled_call_{next(_numbers)}"
    scope = {"__name__": __name__, "__builtins__": vars(builtins)}
    call = types.FunctionType(plain_call.__code__.replace(co_name=name), scope)
    with torch._C.DisableTorchFunction():  # Its imports are no part of the user's step.
        return torch.compile(call, backend=_backend)


@contextlib.contextmanager
def configured(most_graphs: int) -> Iterator[None]:
    """For as long as compiled calls may run, forward or backward."""
    import torch._dynamo
    import torch._functorch.config

    with (
        # Otherwise a graph goes on running without the hooks that its module has got since.
        torch._dynamo.config.patch(recompile_limit=most_graphs, skip_nnmodule_hook_guards=False),
        torch._functorch.config.patch(donated_buffer=False),  # It rules out retain_graph.
    ):
        yield


def mark_dynamic(tensor: torch.Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def is_compilers_error(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def has_own_graphs(code: types.CodeType) -> bool:
    """Whether a graph begins in it, as after a graph break, or in a function defined in it."""
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list

    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return bool(_debug_get_cache_entry_list(code)) or any(map(has_own_graphs, inner))


def _backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    # A loss needs autograd's own nodes, from which the library reads what it is a mean over.
    if any(map(_is_loss, graph.graph.nodes)):
        return graph.forward
    kernels = build_kernels(graph, inputs)

    def run(*arguments: Any) -> Any:
        # The graph has whatever a TorchFunctionMode does. One that ran now would do it again.
        with torch._C.DisableTorchFunction():
            return kernels(*arguments)

    return run


def build_kernels(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    if any(isinstance(each, torch.Tensor) and each.is_cpu for each in inputs):
        _import_while_probing()
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs, config_patches=_OPTIONS)


@functools.cache
def _import_while_probing() -> None:
    """Inductor tries out each kind of vector instruction in a subprocess, cached or not."""
    from torch._inductor import codecache, config, cpu_vec_isa  # noqa: F401  # For the thread.

    # The slowest probes only ask whether torch was built for this processor, which torch knows.
    widest = "AVX512" if torch.cpu._is_avx512_supported() else "AVX2"
    known = {"cpp.vec_isa_ok": True} if torch.backends.cpu.get_cpu_capability() == widest else {}
    with ThreadPoolExecutor(1) as pool:
        probing = pool.submit(config.patch(known)(cpu_vec_isa.pick_vec_isa))
        importlib.import_module("torch._inductor.compile_fx")
        probing.result()


def _is_loss(node: torch.fx.Node) -> bool:
    """Whether it hands one differentiable number to the code after the graph."""
    values = (each.meta.get("example_value") for each in node.all_input_nodes)
    return node.op == "output" and any(
        isinstance(each, torch.Tensor) and not each.ndim and each.requires_grad for each in values
    )
