"""What `precision("auto")` means for a model on its devices. No clock is read."""

from collections.abc import Iterable

import torch
from torch import nn

from paralleltrain.compat.processors import cpu_has_bf16

# On a CPU, the casts around smaller layers cost more than their products gain. A convolution uses
# each weight at every position, and so needs fewer.
_LEAST_IN_MATRIX, _LEAST_IN_KERNEL = 65_536, 4096


def choose_precision(model: nn.Module, devices: Iterable[str]) -> str:
    weights = model.parameters()
    if any(each.is_floating_point() and each.dtype is not torch.float32 for each in weights):
        return "fp32"  # No autocast: the model's own types were chosen on purpose.
    used = set(map(torch.device, devices))
    if not all(map(has_bf16, used)):
        return "fp32"
    is_on_cpu = all(each.type == "cpu" for each in used)
    return "fp32" if is_on_cpu and not any(map(_is_large, model.modules())) else "bf16"


def has_bf16(device: torch.device) -> bool:
    """In its own instructions. torch also emulates it, which is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and cpu_has_bf16()


def _is_large(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return False
    return any(
        nn.parameter.is_lazy(each)
        or each.numel() >= (_LEAST_IN_KERNEL if hasattr(layer, "kernel_size") else _LEAST_IN_MATRIX)
        for each in layer.parameters(recurse=False)
    )
