"""Convolutions in channels-last order, where the user's code cannot tell.

A convolution's result stays in that order for as long as it meets only functions that take any
order and return no view. Before any other function gets it, the very tensor is given the memory
that it would have had in a plain loop, and so is its gradient. So `view` works, and writes reach
every alias. The weights never move.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from paralleltrain.compat.compiled import has_compiled_code
from paralleltrain.compat.dispatcher import is_transformed, may_be_recomputed
from paralleltrain.compat.overrides import unpatched
from paralleltrain.compat.tensor_internals import base_of

# In multiplications. A smaller convolution gains less than this context costs.
_LEAST_WORK = 5_000_000


def _named(owner: Any, names: str) -> set[Any]:
    return {getattr(owner, name) for name in names.split()}


_CONVOLUTIONS = _named(torch, "conv2d conv_transpose2d")
_OF_BOTH = "add sub mul div neg abs relu relu_ sigmoid tanh clamp pow square sqrt rsqrt mean sum"
_ANY_ORDER = {
    *_CONVOLUTIONS,
    *_named(functional, "relu relu6 leaky_relu prelu elu selu gelu silu mish softplus sigmoid"),
    *_named(functional, "tanh hardswish hardsigmoid hardtanh batch_norm group_norm interpolate"),
    *_named(functional, "max_pool2d avg_pool2d adaptive_avg_pool2d dropout dropout2d pad"),
    *_named(torch, f"{_OF_BOTH} cat max_pool2d"),
    *_named(Tensor, f"{_OF_BOTH} add_ sub_ mul_ div_ __rsub__ __pow__"),
}
_ONLY_FORM = {
    *_named(Tensor, "size dim numel is_floating_point __len__"),
    *(each.__get__ for each in _named(Tensor, "shape ndim dtype device requires_grad is_cuda")),
}


def takes_any_order(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function of ours one of those. Modes see the call, and nothing within it."""
    wrapped = torch.overrides.wrap_torch_function(lambda *args, **_: args)(function)
    _ANY_ORDER.add(wrapped)
    return wrapped


def channels_last_for(roots: Iterable[nn.Module]) -> contextlib.AbstractContextManager[Any]:
    """A context for steps, each with its backward pass. It can be entered again."""
    layers = list(nn.ModuleList(roots).modules())
    convolutions = [each for each in layers if isinstance(each, nn.Conv2d | nn.ConvTranspose2d)]
    is_possible = (
        any(each.is_cpu for layer in convolutions for each in layer.parameters())
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        # What such code does with a tensor is hidden from a mode.
        and not any(isinstance(each, torch.jit.ScriptModule) for each in layers)
        and not has_compiled_code()
    )
    return ChannelsLast() if is_possible else contextlib.nullcontext()


class ChannelsLast(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        #: By their ids, the tensors that a plain loop would have in the usual order.
        self._moved: dict[int, weakref.ref[Tensor]] = {}

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        for each in list(self._moved.values()):  # Those that the user has kept.
            if (tensor := each()) is not None:
                self._restore(tensor)
        self._moved.clear()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, kwargs = unpatched(function), kwargs or {}
        if function in _ONLY_FORM or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        images = _images_in((args, kwargs), [])
        moved = [each for each in images if self._is_moved(each)]
        is_wanted = moved or (function in _CONVOLUTIONS and _is_large(*args[:2]))
        if is_wanted and function in _ANY_ORDER and self._may_move(function, args, kwargs, images):
            return self._call(function, args, kwargs)
        for each in moved:
            self._restore(each)
        return function(*args, **kwargs)

    def _is_moved(self, tensor: Tensor) -> bool:
        if (known := self._moved.get(id(tensor))) is not None and known() is tensor:
            return True
        # An autograd function that returns its input makes a view of it, unseen.
        base = base_of(tensor)
        return base is not None and base is not tensor and self._is_moved(base)

    def _may_move(self, function: Any, args: Any, kwargs: Any, images: list[Tensor]) -> bool:
        others = [each for each in images if not self._is_moved(each)]
        writes = function.__name__.endswith("_") and not function.__name__.endswith("__")
        return (
            all(map(_is_in_usual_order, others))
            and not (writes and not self._is_moved(args[0]))
            and not _images_in(kwargs, [])
            and not (is_transformed() or may_be_recomputed())
        )

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        args = [self._guarded(each) for each in args]
        if function in _CONVOLUTIONS:
            args[1] = args[1].to(memory_format=torch.channels_last)
        result = function(*args, **kwargs)
        for each in _images_in(result, []):
            self._moved[id(each)] = weakref.ref(each)
        return result

    def _guarded(self, value: Any) -> Any:
        """A tensor in the usual order gets its gradient in that order."""
        if type(value) in (list, tuple):
            return type(value)(map(self._guarded, value))
        is_image = isinstance(value, Tensor) and value.ndim == 4
        if is_image and value.requires_grad and torch.is_grad_enabled():
            if not self._is_moved(value):
                value = value.view_as(value)
                value.register_hook(_in_usual_order)
        return value

    def _restore(self, tensor: Tensor) -> None:
        self._moved.pop(id(tensor), None)
        tensor.data = _in_usual_order(tensor.data)
        if tensor.requires_grad:
            tensor.register_hook(_in_usual_order)


def _images_in(value: Any, found: list[Tensor]) -> list[Tensor]:
    if isinstance(value, Tensor):
        if value.ndim == 4:
            found.append(value)
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _images_in(each, found)
    return found


def _is_large(input: Any = None, weight: Any = None) -> bool:
    if not (isinstance(weight, Tensor) and input.ndim == 4 and weight.dtype is torch.float32):
        return False
    return input.numel() * weight.numel() >= _LEAST_WORK * max(input.shape[1], 1)


def _is_in_usual_order(tensor: Tensor) -> bool:
    """Where there is one channel, only its stride tells the orders apart."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if not tensor.is_cpu or tensor.is_nested:
        return False
    return tensor.is_contiguous() and tensor.stride(1) == tensor.shape[2] * tensor.shape[3]


def _in_usual_order(tensor: Any) -> Any:
    if tensor is None or tensor.layout is not torch.strided or _is_in_usual_order(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
