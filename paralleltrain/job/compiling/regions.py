"""Choosing the modules to compile, from what one eager step shows of them."""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from paralleltrain.compat.compiled import COMPILED_CALL, original_of, plain_call
from paralleltrain.compat.modules import children_of
from paralleltrain.embeddings.ids import is_table
from paralleltrain.input.batches import leaves_of

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@contextlib.contextmanager
def calls_replaced(calls: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """As `Module.compile` does it, so that neither a pickle nor a copy takes them along."""
    for module, call in calls.items():
        vars(module)[COMPILED_CALL] = call
    try:
        yield
    finally:
        for module in calls:
            vars(module).pop(COMPILED_CALL, None)


def kind_of(module: nn.Module) -> Hashable:
    """Modules of one kind can run the same graph."""
    shapes = ((name, each.shape) for name, each in module.named_parameters())
    return tuple(map(type, module.modules())), tuple(shapes)


class Survey:
    """Watches a step, and then names the regions: the outermost modules that can be compiled.

    Args:
        is_split: Batch norm exchanges its statistics with other workers.
    """

    def __init__(self, roots: list[nn.Module], is_split: bool) -> None:
        self._roots, self._is_split = roots, is_split
        #: With the inputs of the last call of each, as `describe` has put them.
        self.calls: dict[nn.Module, Any] = {}
        self._with_losses: set[nn.Module] = set()
        #: Their gradients are differentiated again, which a compiled graph refuses.
        self._second_order: set[nn.Module] = set()

    def watching(self, describe: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
        modules = uncompiled_modules(self._roots)
        return calls_replaced({m: functools.partial(self._call, m, describe) for m in modules})

    def regions(self) -> list[nn.Module]:
        return list(dict.fromkeys(each for root in self._roots for each in self._regions_in(root)))

    def _call(
        self, module: nn.Module, describe: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_compiling():  # The user has compiled the caller.
            return plain_call(module, *args, **kwargs)
        self.calls[module] = describe(args, kwargs)
        output = plain_call(module, *args, **kwargs)
        for each in leaves_of(output):
            if isinstance(each, torch.Tensor) and each.grad_fn is not None:
                each.register_hook(functools.partial(self._notice_gradient, module))
                if each.numel() == 1:
                    self._with_losses.add(module)
        return output

    def _notice_gradient(self, module: nn.Module, _: torch.Tensor) -> None:
        if torch.is_grad_enabled():
            self._second_order.add(module)

    def _regions_in(self, module: nn.Module) -> list[nn.Module]:
        if _is_compiled(module) or _is_one_operator(module):
            return []
        if module not in self.calls or any(map(self._must_stay_eager, module.modules())):
            return [each for child in module.children() for each in self._regions_in(child)]
        return self._repeated_blocks(module) or [module]

    def _must_stay_eager(self, module: nn.Module) -> bool:
        return (
            # What a loss is a mean over is read from autograd's own nodes.
            module in self._with_losses
            or module in self._second_order
            or isinstance(module, nn.RNNBase)
            or is_table(module)
            or _is_compiled(module)
            or (self._is_split and isinstance(module, _BATCH_NORMS) and module.training)
        )

    def _repeated_blocks(self, module: nn.Module) -> list[nn.Module]:
        """If they are most of it. One graph then serves them all, and is much sooner made."""
        for holder in module.modules():
            kinds = collections.defaultdict(list)
            for child in holder.children():
                if child in self.calls and next(child.children(), None) is not None:
                    kinds[kind_of(child), self.calls[child]].append(child)
            blocks = max(kinds.values(), key=len, default=[])
            if len(blocks) > 1 and 2 * _weights_in(*blocks) > _weights_in(module):
                return blocks
        return []


def uncompiled_modules(roots: list[nn.Module]) -> list[nn.Module]:
    """Those that lie outside whatever the user has compiled."""
    found, waiting = {}, list(roots)
    while waiting:
        if (module := waiting.pop()) not in found and not _is_compiled(module):
            found[module] = True
            waiting += children_of(module).values()
    return list(found)


def _is_compiled(module: nn.Module) -> bool:
    return vars(module).get(COMPILED_CALL) is not None or original_of(module) is not module


def _is_one_operator(module: nn.Module) -> bool:
    """It has nothing to fuse."""
    is_leaf = next(module.children(), None) is None
    return is_leaf and type(module).__module__.startswith("torch.nn.")


def _weights_in(*modules: nn.Module) -> int:
    """Without those that are only looked up."""
    layers = (m for m in nn.ModuleList(modules).modules() if not isinstance(m, nn.Embedding))
    return sum(each.numel() for layer in layers for each in layer.parameters(recurse=False))
