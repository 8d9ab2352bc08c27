"""The graph of a model's forward pass, found without data.

Only modules that hold a layer of the cut are looked into. Every other module is one node, whatever
its code does. The pass runs on shallow copies of the modules: `torch.fx.symbolic_trace` would add
attributes to the model, and patch `nn.Module` for every thread while it runs.
"""

import functools
import pickle
import random
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from paralleltrain.compat.modules import has_hooks, shallow_copy
from paralleltrain.serialization.records import record_fields


def is_within(path: str, layers: Collection[str]) -> bool:
    return any(path == layer or path.startswith(f"{layer}.") for layer in layers)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def trace(
    model: nn.Module, layers: Collection[str], inputs: Sequence[str], training: bool
) -> fx.Graph:
    """`model(**inputs)` in one mode, with each call of one of `layers` as a node."""
    tracer = _Tracer(layers, training)
    arguments = {name: tracer.create_proxy("placeholder", name, (), {}) for name in inputs}
    proxied, generators = tracer.with_proxies(model, ""), _random_state()
    try:
        tracer.graph.output(tracer.create_arg(proxied(**arguments)))
        if _random_state() != generators:
            raise ValueError("it draws random numbers of its own, which a cut would fix for good")
    except Exception as error:
        path = tracer.entered[-1] if tracer.entered else ""
        kind = type(model.get_submodule(path)).__name__
        fix = (
            f"Freeze {path!r} as a whole, or cut before it."
            if path
            else "Move that code into a layer of its own, or set requires_grad = False on the "
            "frozen parameters and train the whole model."
        )
        raise ValueError(
            f"The model cannot be cut at {', '.join(map(repr, layers))}: the forward pass of "
            f"{repr(path) if path else 'the model'}, a {kind}, cannot be followed without data "
            f"({error}). {fix}"
        ) from error
    _chain_writes(tracer.graph, model)
    return tracer.graph


class _Proxy(fx.Proxy):
    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", _assign_, (self, index, value), {})

    def __len__(self) -> int:
        raise TypeError("it takes len() of a tensor, where .size(0) could be followed")


def _assign_(tensor: Any, index: Any, value: Any) -> Any:
    tensor[index] = value
    return tensor


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, layers: Collection[str], training: bool) -> None:
        super().__init__(fx.Graph())
        #: The modules whose forward is running, outermost first.
        self.entered: list[str] = []
        self._layers = layers
        self._training = training
        self._tensors: dict[int, fx.Proxy] = {}

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def to_bool(self, obj: fx.Proxy) -> bool:
        raise TypeError("it branches on a tensor's values or shape")

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.Tensor):
            return self._tensors[id(a)].node if id(a) in self._tensors else a.detach()
        # Before fx takes one, such as a Transformers output, for a plain dict.
        if not isinstance(a, fx.Proxy) and (fields := record_fields(a)) is not None:
            return self.create_proxy("call_function", type(a), (), fields).node
        return super().create_arg(a)

    def with_proxies(self, module: nn.Module, path: str) -> nn.Module:
        """A copy whose tensors are proxies, and whose layers only note that they were called."""
        proxied = shallow_copy(
            module,
            lambda name, tensor: self._proxy_for(tensor, join(path, name)),
            lambda name, child: self.with_proxies(child, join(path, name)),
        )
        state = vars(proxied)
        state["training"] = self._training
        holds_cut = not path or any(layer.startswith(f"{path}.") for layer in self._layers)
        if holds_cut and not is_within(path, self._layers):
            _check_plain(module, path)
            state["forward"] = functools.partial(self._enter, path, proxied.forward)
        else:
            state["forward"] = lambda *a, **k: self.create_proxy("call_module", path, a, k)
        return proxied

    def _proxy_for(self, tensor: torch.Tensor, path: str) -> fx.Proxy:
        self._tensors[id(tensor)] = self.create_proxy("get_attr", path, (), {})
        return self._tensors[id(tensor)]

    def _enter(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.entered.append(path)
        output = forward(*args, **kwargs)
        self.entered.pop()  # Not after an error, whose message names the innermost.
        return output


def _check_plain(module: nn.Module, path: str) -> None:
    if "forward" in vars(module) or has_hooks(module):
        raise ValueError(
            f"The cut runs through {repr(path) if path else 'the model itself'}, whose hooks or "
            "replaced forward would then run in neither part. Remove them, or move them to a layer "
            "on one side of the cut. Cut a model before compiling it."
        )


def _random_state() -> bytes:
    return pickle.dumps((torch.get_rng_state().tolist(), np.random.get_state(), random.getstate()))


def _chain_writes(graph: fx.Graph, model: nn.Module) -> None:
    """Make whatever reads a tensor after a change in place depend on that change."""
    passed = set()
    for node in graph.nodes:
        passed.add(node)
        if node.op == "call_module":
            writes = getattr(model.get_submodule(node.target), "inplace", False) is True
        else:
            name = getattr(node.target, "__name__", node.target)
            named_so = (
                name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
            )
            writes = node.op.startswith("call") and (named_so or node.kwargs.get("inplace") is True)
        if writes and node.args and isinstance(written := node.args[0], fx.Node):
            # A write to a view or a buffer matters even if nothing reads its result.
            node.meta["writes"] = True
            for user in set(written.users) - passed:
                user.replace_input_with(written, node)
