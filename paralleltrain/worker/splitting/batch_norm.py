"""Batch normalisation by the statistics of the whole batch, with torch's own kernels."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from paralleltrain.compat.operators import batch_norm_backward
from paralleltrain.kernels.batch_norm import statistics
from paralleltrain.kernels.channels_last import takes_any_order
from paralleltrain.worker.exchange import Exchange, Tag

Optional = torch.Tensor | None


@takes_any_order
def batch_norm(
    exchange: Exchange,
    input: torch.Tensor,
    running_mean: Optional,
    running_var: Optional,
    weight: Optional = None,
    bias: Optional = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    """`F.batch_norm` in training mode."""
    like = next((each for each in (weight, running_mean) if each is not None), input)
    with torch.no_grad():
        count, mean, variance = _statistics(exchange, input, like.dtype)
        if count == 1:
            raise ValueError("Expected more than 1 value per channel when training")
        unbiased = variance * (count / (count - 1))
        for running, value in ((running_mean, mean), (running_var, unbiased)):
            if running is not None:
                running.lerp_(value.to(running), momentum)
    mean, variance = mean.to(like), variance.to(like)
    return _Normalize.apply(input, weight, bias, mean, variance, eps, count, exchange)


def _statistics(
    exchange: Exchange, input: torch.Tensor, dtype: torch.dtype
) -> tuple[float, torch.Tensor, torch.Tensor]:
    own_mean, own_variance = statistics(input, dtype)
    own_count = input.numel() // input.shape[1] if exchange.has_rows else 0
    if exchange.keeps(input):
        count = sum(each for (each,) in exchange.agree(Tag.BATCH_NORM, len(own_mean), own_count))
        own = torch.stack([own_mean, own_variance, own_mean]).double()
        own[2].fill_(own_count / count)
        means, variances, shares = exchange.stacked(own).unbind(1)
        mean = (means * shares).sum(0)
        return count, mean, ((variances + (means - mean).square()) * shares).sum(0)
    own = torch.stack([own_mean, own_variance]).cpu().double()
    table = exchange.table(Tag.BATCH_NORM, torch.cat([own, own.new_full(own[:1].shape, own_count)]))
    return _from_table(table)


def _from_table(table: torch.Tensor) -> tuple[float, torch.Tensor, torch.Tensor]:
    means, variances, counts = table.numpy().transpose(1, 0, 2)
    count = counts[:, 0].sum()
    mean = (means * counts).sum(0) / count
    variance = ((variances + (means - mean) ** 2) * counts).sum(0) / count
    return float(count), torch.from_numpy(mean), torch.from_numpy(variance)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        input: torch.Tensor,
        weight: Optional,
        bias: Optional,
        mean: torch.Tensor,
        variance: torch.Tensor,
        eps: float,
        count: float,
        exchange: Exchange,
    ) -> torch.Tensor:
        context.save_for_backward(input, weight, mean, variance)
        context.constants = eps, count, exchange, exchange.has_rows
        return torch.batch_norm(input, weight, bias, mean, variance, False, 0.0, eps, False)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Optional, ...]:
        input, weight, mean, variance = context.saved_tensors
        eps, count, exchange, has_rows = context.constants
        needs_input, needs_weight, needs_bias = context.needs_input_grad[:3]
        scale = torch.ones_like(mean) if weight is None else weight
        # That takes the statistics for constants. What flows through them is added below.
        for_input, for_weight, for_bias = batch_norm_backward(
            gradient, input, scale, mean, variance, eps, needs_input
        )
        if needs_input:
            own = torch.stack([for_weight, for_bias])
            if exchange.keeps(own):
                exchange.agree(Tag.BATCH_NORM_BACKWARD, own.numel())
                sums = exchange.summed(own)
            else:
                sums = exchange.table(Tag.BATCH_NORM_BACKWARD, own).sum(0)
            means = (sums / count).to(mean)
            inverse = (variance + eps).rsqrt()
            slope = -scale * inverse.square() * means[0]
            offset = -scale * inverse * means[1] - slope * mean
            shape = (1, -1, *[1] * (input.ndim - 2))
            for_input.addcmul_(input, slope.view(shape)).add_(offset.view(shape))
            if not has_rows:
                for_input.zero_()
        return (
            for_input if needs_input else None,
            for_weight if needs_weight else None,
            for_bias if needs_bias else None,
            *[None] * 5,
        )
