"""The synchronous mode on devices: reduce-scatter, a step on each worker's share, all-gather."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from paralleltrain.compat.tensor_internals import copy_each
from paralleltrain.diagnostics.timing import Phase
from paralleltrain.errors import NotSplitError
from paralleltrain.state.model_state import Key
from paralleltrain.worker.on_device.buckets import Bucket
from paralleltrain.worker.on_device.gradients import UNFIT, ScatteredGradients
from paralleltrain.worker.strategies.base import Context
from paralleltrain.worker.strategies.replicated import Replicated


class DeviceSharded(Replicated):
    """Each of several workers has all the weights, and 1/W of the gradients and optimizer state."""

    steps_weights = shards_optimizer = True

    def __init__(self) -> None:
        super().__init__(is_on_devices=True)

    def setup(self, context: Context, state: Mapping[Key, torch.Tensor]) -> None:
        super().setup(context, state)
        assert context.shards is not None
        self._shards = shards = context.shards
        self._slices = list(shards.all_slices())
        self._group, self._device = context.collective.on_device, context.model_device
        self._scattered = ScatteredGradients(
            shards.weights, shards.buckets, shards.scratch, self._device, self.exchange, self._group
        )
        self._scattered.sums = shards.sums
        self._follow_backward(self._scattered)
        dtypes = (each.dtype for each in shards.buckets)
        self._wide = functools.reduce(torch.promote_types, dtypes, torch.float32)
        #: For each weight, whether any worker has a gradient in this step.
        self._is_stepped: list[int] = []

    @contextlib.contextmanager
    def collecting_gradients(self) -> Iterator[None]:
        with self._scattered.collecting():
            yield
        self._shards.follow_weights()
        left = (n for n, each in enumerate(self._shards.weights) if each.grad is not None)
        with self.context.timer.during(Phase.EXCHANGE):
            flags = self._is_stepped = self._scattered.finish(left)
        if any(each & UNFIT for each in flags):
            raise NotSplitError("A gradient is sparse.", NotSplitError.NEEDS_REPLICAS)
        for each in self._slices:
            each.holder.grad = each.gradient if flags[each.piece.number] else None

    def gradient_holders(self) -> list[torch.Tensor]:
        # One more, whose gradient is finite only if every worker's share is.
        witness = torch.zeros((), dtype=self._wide, device=self._device)
        witness.grad = self._sum_over_workers(self._own_norm(math.inf) * 0)
        return [*(each.holder for each in self._slices), witness]

    @torch.no_grad()
    def step_weights(self, max_grad_norm: float | None, factor: Any) -> bool:
        shards, factor = self._shards, factor / self._group.size
        if max_grad_norm is not None:
            norm = self._sum_over_workers(self._own_norm(2).square()).sqrt() * factor
            factor = factor * (max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
        for bucket in shards.buckets:
            if any(self._is_stepped[each.number] for each in bucket.pieces):
                shards.sums[bucket.number].mul_(factor)
                shards.step(bucket)
                self._gather(bucket)
        with self.context.timer.during(Phase.EXCHANGE):
            shards.scratch.finish()
        return True

    def _own_norm(self, order: float) -> torch.Tensor:
        if gradients := [each.gradient for each in self._slices if each.holder.grad is not None]:
            return torch.nn.utils.get_total_norm(gradients, order).to(self._wide)
        return torch.zeros((), dtype=self._wide, device=self._device)

    def _sum_over_workers(self, value: torch.Tensor) -> torch.Tensor:
        self._group.all_reduce(value).wait()
        return value

    def _gather(self, bucket: Bucket) -> None:
        """It travels while the next bucket is stepped."""
        shards = self._shards
        flat, places = shards.scratch.take(bucket)
        # The sums have been used, so their memory can hold what is sent.
        if own := shards.slices[bucket.number]:
            copy_each([each.gradient for each in own], [each.holder for each in own])
        parts = shards.parts[bucket.number]
        pending = self._group.all_gather(flat, shards.sums[bucket.number])
        shards.scratch.send(pending, lambda: copy_each(parts, places))
