"""Dropout between a recurrent network's layers, drawn from the device's own generator.

cuDNN draws it from a state of its own, which no checkpoint can hold. torch sets that up again
whenever the generator is seeded or its offset is set, as it is for every step, and waits for the
device to do so. One layer at a time, cuDNN has no dropout to do.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from paralleltrain.compat.compiled import never_compile_alone
from paralleltrain.compat.overrides import unpatched

_NETWORKS = frozenset((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu))
_ARGUMENTS = 9


def layer_by_layer(roots: Iterable[nn.Module], device: torch.device) -> TorchFunctionMode | None:
    """A context for steps, if they need one."""
    if device.type == "cpu":
        return None
    found = (each for each in nn.ModuleList(roots).modules() if isinstance(each, nn.RNNBase))
    return _LayerByLayer() if any(each.dropout and each.num_layers > 1 for each in found) else None


class _LayerByLayer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        never_compile_alone(_LayerByLayer.__torch_function__)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = unpatched(function)
        if function in _NETWORKS and len(args) == _ARGUMENTS and not torch.compiler.is_compiling():
            return _run(function, *args)
        return function(*args, **kwargs or {})


def _run(function: Any, input: torch.Tensor, *rest: Any) -> Any:
    # A packed sequence has its batch sizes first, and any other has `batch_first` last.
    first = int(not isinstance(rest[2], bool))
    sizes, own, last = rest[:first], rest[first : first + 7], rest[first + 7 :]
    start, weights, has_biases, layers, rate, is_training, is_two_way = own
    if layers == 1 or not (rate and is_training):
        return function(input, *rest)
    is_pair, count, ends = not isinstance(start, torch.Tensor), len(weights) // layers, []
    starts = list(
        zip(*(each.chunk(layers) for each in (start if is_pair else [start])), strict=True)
    )
    with warnings.catch_warnings():
        # cuDNN copies one layer's weights together, which costs little beside a sequence.
        warnings.filterwarnings("ignore", "RNN module weights are not part of")
        for layer, state in enumerate(starts):
            input = torch.dropout(input, rate, True) if layer else input
            given = state if is_pair else state[0], weights[layer * count : (layer + 1) * count]
            input, *end = function(
                input, *sizes, *given, has_biases, 1, 0.0, True, is_two_way, *last
            )
            ends.append(end)
    return input, *map(torch.cat, zip(*ends, strict=True))
