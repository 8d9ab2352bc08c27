"""Batch norm in channels-last order, with accurate statistics.

In that order torch adds each channel's values one by one in float32. For a large batch of images
with a plain background, its results are then wrong in the third digit.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from paralleltrain.compat import operators

# With fewer values in a channel, torch's own sums are good enough.
_LEAST_VALUES = 1 << 14
_MOST_TERMS = 512


def has_long_sums(input: Tensor) -> bool:
    return (
        input.is_cpu
        and input.ndim == 4
        and input.numel() >= _LEAST_VALUES * max(input.shape[1], 1)
        and input.is_contiguous(memory_format=torch.channels_last)
    )


def statistics(input: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance, in `dtype`, for an input in any order."""
    if not has_long_sums(input):
        return operators.batch_statistics(input, dtype)
    batch, channels, height, _ = input.shape
    # Each column of this table counts as a channel, so the sums are short.
    table = input.permute(0, 2, 3, 1).view(_terms(batch * height), -1)
    means, variances = (x.view(-1, channels) for x in operators.batch_statistics(table, dtype))
    mean = means.mean(0)
    return mean, (variances + (means - mean).square_()).mean(0)


@functools.cache
def _terms(lines: int) -> int:
    return next(each for each in range(_MOST_TERMS, 0, -1) if lines % each == 0)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    """As `F.batch_norm`, or None for a call that is left to torch."""
    given = [each for each in (running_mean, running_var, weight, bias) if each is not None]
    if not (training and eps > 0 and has_long_sums(input)):
        return None
    if any(each.dtype is not torch.float32 or each.shape != input.shape[1:2] for each in given):
        return None
    if input.dtype is torch.float64 or (running_mean is None) != (running_var is None):
        return None
    mean, variance = statistics(input.detach(), torch.float32)
    if running_mean is not None and running_var is not None:
        count = input.numel() // input.shape[1]
        # Through `data`, as torch's own writes do not count against an earlier pass's graph.
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance * (count / (count - 1)), momentum)
    return _Normalize.apply(input, weight, bias, mean, variance, eps)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        eps: float,
    ) -> Tensor:
        context.save_for_backward(input, weight, mean, (variance + eps).rsqrt_())
        context.eps = eps
        return torch.batch_norm(input, weight, bias, mean, variance, False, 0.0, eps, False)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, *saved = context.saved_tensors
        needed = list(context.needs_input_grad[:3])
        gradients = torch.ops.aten.native_batch_norm_backward(
            gradient, input, weight, None, None, *saved, True, context.eps, needed
        )
        return *gradients, None, None, None
