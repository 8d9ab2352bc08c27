"""Convolutions in channels-last order, where the user's code cannot tell.

A convolution's result stays in that order for as long as it meets only functions that take any
order and return no view. Before any other function gets it, the very tensor is given the memory
that it would have had in a plain loop, and so is its gradient. So `view` works, and writes reach
every alias. The weights never move.

A mode sees nothing of TorchScript, of the backward pass, or of what a transform has wrapped. When
the user has code there, all tensors are restored, and the rest of the step runs as it is written.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from paralleltrain.compat.compiled import has_compiled_code
from paralleltrain.compat.dispatcher import is_transformed, may_be_recomputed
from paralleltrain.compat.hidden_code import (
    WatchfulMode,
    add_hidden_hook,
    announcing_hidden_code,
    outside_transforms,
)
from paralleltrain.compat.overrides import unpatched
from paralleltrain.compat.tensor_internals import as_plain_tensors, base_of
from paralleltrain.kernels.batch_norm import batch_norm
from paralleltrain.serialization.tensors import is_dense

# In multiplications. A smaller convolution gains less than this context costs.
_LEAST_WORK = 5_000_000


def _named(owner: Any, names: str) -> set[Any]:
    return {getattr(owner, name) for name in names.split()}


_CONVOLUTIONS = _named(torch, "conv2d conv_transpose2d")
_OF_BOTH = "add sub mul div neg abs relu relu_ sigmoid tanh clamp pow square sqrt rsqrt mean sum"
_BATCH_NORM = functional.batch_norm
# Not group norm, which in channels-last order is slower, and loses digits.
_ANY_ORDER = {
    *_CONVOLUTIONS,
    *_named(functional, "relu relu6 leaky_relu prelu elu selu gelu silu mish softplus sigmoid"),
    *_named(functional, "tanh hardswish hardsigmoid hardtanh batch_norm interpolate"),
    *_named(functional, "max_pool2d avg_pool2d adaptive_avg_pool2d dropout dropout2d pad"),
    *_named(torch, f"{_OF_BOTH} cat max_pool2d"),
    *_named(Tensor, f"{_OF_BOTH} add_ sub_ mul_ div_ __rsub__ __rdiv__ __pow__"),
}
_ONLY_FORM = {
    *_named(Tensor, "size dim numel is_floating_point __len__"),
    *(each.__get__ for each in _named(Tensor, "shape ndim dtype device requires_grad is_cuda")),
}
_ONLY_FORM_OF_SECOND = _named(Tensor, "expand_as view_as reshape_as type_as")
_ADD_HOOK = Tensor.register_hook
(_GET_NODE,) = (each.__get__ for each in _named(Tensor, "grad_fn"))
_UNSUITED = (
    torch.jit.ScriptModule,
    nn.TransformerEncoder,  # Under any mode, it evaluates padding to other values.
    nn.GroupNorm,  # These two need the usual order after every convolution.
    nn.InstanceNorm2d,
)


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
        any(map(_may_gain, convolutions))
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and not any(isinstance(each, _UNSUITED) for each in layers)
        # What such code does with a tensor is hidden from a mode.
        and not has_compiled_code()
    )
    return ChannelsLast() if is_possible else contextlib.nullcontext()


def _may_gain(convolution: nn.Module) -> bool:
    """Not if the user has moved its weight already."""
    weights = (each for each in convolution.parameters() if each.is_cpu)
    return any(nn.parameter.is_lazy(w) or (w.ndim == 4 and _gives_usual_order(w)) for w in weights)


class ChannelsLast(WatchfulMode):
    def __init__(self) -> None:
        super().__init__()
        #: By their ids, the tensors that a plain loop would have in the usual order.
        self._moved: dict[int, weakref.ref[Tensor]] = {}
        self._has_given_up = False
        #: In this step, the elements that convolutions have written, less those that were restored
        #: for a function, each of which costs as much as two have gained.
        self._gain = 0
        self._announcing = contextlib.ExitStack()

    def __enter__(self) -> Any:
        # Either may have changed since an earlier step.
        self._has_given_up = has_compiled_code() or not torch.backends.mkldnn.enabled
        self._gain = 0
        return super().__enter__()

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        self._give_up()  # For the tensors that the user has kept.

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, kwargs = unpatched(function), kwargs or {}
        if function in _ONLY_FORM or torch.compiler.is_compiling() or self._has_given_up:
            return function(*args, **kwargs)
        if (function is _ADD_HOOK and not args[0].is_leaf) or (self._moved and is_transformed()):
            self._give_up()
        elif self._moved or function in _CONVOLUTIONS:
            read = args[:1] if function in _ONLY_FORM_OF_SECOND else (args, kwargs)
            tensors = _tensors_in(read, [])
            self._restore_aliases(tensors)
            moved = [each for each in tensors if self._is_moved(each)]
            may_start = function in _CONVOLUTIONS and self._gain >= 0
            is_wanted = moved or (may_start and _is_large(*args[:2]))
            if is_wanted and self._may_move(function, args, kwargs, tensors):
                return self._call(function, args, kwargs)
            if moved and function == _GET_NODE:  # A hook on the node would see its gradients.
                self._give_up()
            for each in moved:
                self._gain -= 2 * each.numel()
                self._restore(each)
                if each.grad_fn is not None and not self._has_given_up:
                    # After the tensor's own hooks. Most operators are slow on mixed orders.
                    each.grad_fn.register_prehook(_in_channels_last)
        return function(*args, **kwargs)

    def before_hidden_code(self, arguments: Any) -> None:
        if any(map(self._is_moved, _tensors_in(arguments, []))):
            self._give_up()

    def _give_up(self) -> None:
        self._has_given_up = True
        self._announcing.close()
        for each in list(self._moved.values()):
            if (tensor := each()) is not None:
                self._restore(tensor)
        self._moved.clear()

    def _is_moved(self, tensor: Tensor) -> bool:
        return (known := self._moved.get(id(tensor))) is not None and known() is tensor

    def _may_move(self, function: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> bool:
        if function not in _ANY_ORDER or not args or kwargs.get("out") is not None:
            return False
        writes = function.__name__.endswith("_") and not function.__name__.endswith("__")
        return (
            all(self._is_moved(each) or _gives_usual_order(each) for each in tensors)
            and not (writes and not self._is_moved(args[0]))
            and not (function in _CONVOLUTIONS and args[0].ndim != 4)
            and not any(each.ndim == 4 for each in _tensors_in(kwargs, []))
            and not (is_transformed() or may_be_recomputed())
        )

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        args = [self._guarded(each) for each in args]
        if function in _CONVOLUTIONS:
            args[1] = args[1].to(memory_format=torch.channels_last)
        result = batch_norm(*args, **kwargs) if function is _BATCH_NORM else None
        if result is None:
            result = function(*args, **kwargs)
        if function in _CONVOLUTIONS:
            self._gain += result.numel()
        for each in _tensors_in(result, []):
            if each.ndim == 4:
                if not self._moved:
                    self._announcing.close()
                    self._announcing.enter_context(announcing_hidden_code())
                self._moved[id(each)] = weakref.ref(each)
        return result

    def _guarded(self, value: Any) -> Any:
        """A tensor in the usual order gets its gradient in that order."""
        if type(value) in (list, tuple):
            return type(value)(map(self._guarded, value))
        is_image = isinstance(value, Tensor) and value.ndim == 4
        if (
            is_image
            and value.requires_grad
            and torch.is_grad_enabled()
            and not self._is_moved(value)
        ):
            value = value.view_as(value)
            value.register_hook(_in_usual_order)
        return value

    def _restore_aliases(self, tensors: list[Tensor]) -> None:
        """`as_subclass` makes one unseen."""
        for each in tensors:
            with as_plain_tensors():
                base = base_of(each)
                if base is None or not self._is_moved(base) or not each.is_set_to(base):
                    continue
            self._restore(base)
            with outside_transforms(each):
                each.data = base.data

    def _restore(self, tensor: Tensor) -> None:
        if self._moved.pop(id(tensor), None) is not None:
            with outside_transforms(tensor):
                tensor.data = _in_usual_order(tensor.data)
                if tensor.grad_fn is not None:
                    add_hidden_hook(tensor, _in_usual_order)


def _tensors_in(value: Any, found: list[Tensor]) -> list[Tensor]:
    if isinstance(value, Tensor):
        found.append(value)
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _tensors_in(each, found)
    return found


def _is_large(input: Any = None, weight: Any = None) -> bool:
    if not (isinstance(weight, Tensor) and input.ndim == 4 and weight.dtype is torch.float32):
        return False
    return input.numel() * weight.numel() >= _LEAST_WORK * max(input.shape[1], 1)


def _gives_usual_order(tensor: Tensor) -> bool:
    """Whether a plain loop's result would be in the usual order, as far as this operand goes."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if not tensor.is_cpu or tensor.is_nested:
        return False
    if tensor.ndim != 4:
        return tensor.ndim < 4 and tensor.is_contiguous()
    strides = tensor.stride()
    sizes = [size if stride else 1 for size, stride in zip(tensor.shape, strides, strict=True)]
    usual = _usual_strides(sizes)  # Of what an expanded tensor was made from.
    return all(stride in (0, wanted) for stride, wanted in zip(strides, usual, strict=True))


def _usual_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    """Even the strides of axes of size 1 decide the order of an operator's result."""
    _, channels, height, width = sizes
    return channels * height * width, height * width, width, 1


def _in_channels_last(gradients: Any) -> Any:
    return tuple(
        each.contiguous(memory_format=torch.channels_last)
        if is_dense(each) and each.ndim == 4
        else each
        for each in gradients
    )


def _in_usual_order(tensor: Any) -> Any:
    if tensor is None or tensor.layout is not torch.strided:
        return tensor
    if tensor.stride() == _usual_strides(tensor.shape):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
