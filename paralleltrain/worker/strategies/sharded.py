"""The synchronous mode on one host: one copy of the weights, and each worker steps a slice."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from paralleltrain.compat.tensor_internals import write_count
from paralleltrain.diagnostics.timing import Phase
from paralleltrain.errors import NotSplitError
from paralleltrain.state.model_state import Key
from paralleltrain.state.shared_weights import SharedWeights
from paralleltrain.system.shared_memory import map_block
from paralleltrain.worker.exchange import Tag
from paralleltrain.worker.strategies.base import Context, RoundEnd
from paralleltrain.worker.strategies.replicated import Replicated


class Sharded(Replicated):
    """The weights and the optimizer's state are the driver's own, in shared memory.

    A round commits once all gradients are there, before any weight has moved. If a worker dies
    after that, the driver finishes its slice, so no snapshot of the weights is ever taken.
    """

    steps_weights = shares_weights = True

    @property
    def snapshots_in_exchange(self) -> bool:
        return True

    def setup(self, context: Context, state: Mapping[Key, torch.Tensor]) -> None:
        super().setup(context, state)
        layout, self._rank = self._memory.weights, context.collective.rank
        assert layout is not None
        self._shared = shared = SharedWeights(layout, map_block(context.fd, layout.block))
        found = context.state.scan(with_placed=True)
        self._weights = [found[each.key] for each in layout.entries]
        for weight, view in zip(self._weights, shared.views(0), strict=True):
            weight.data = view
        for optimizer in context.optimizers:
            optimizer.state.clear()
        averages = [(found[key], view) for key, view in shared.averages().items()]
        for average, view in averages:
            average.data = view
        context.state.leave_out([*self._weights, *(each for each, _ in averages)])
        self.shared_weights = self._numbers = {id(w): n for n, w in enumerate(self._weights)}
        self._rows = shared.gradients_of(self._rank)
        self._writes = sum(map(write_count, self._weights))
        #: Which weights have a gradient in this step, and which had one in the last.
        self._has_gradient = bytearray(len(self._weights))
        self._had_gradient = bytes([True]) * len(self._weights)
        self._is_stepped: Any = np.zeros(len(self._weights), bool)
        self._scale = 0.0
        self._hooks = contextlib.ExitStack()
        self._is_collecting = False
        for weight in self._weights:
            self._hooks.enter_context(weight.register_post_accumulate_grad_hook(self._collect))
        with context.status.loading():
            self._kernels = shared.kernels

    def close(self) -> None:
        self._hooks.close()

    @contextlib.contextmanager
    def collecting_gradients(self) -> Iterator[None]:
        self._is_collecting = True
        try:
            yield
        finally:
            self._is_collecting = False

    def _collect(self, weight: torch.Tensor) -> None:
        """Move a gradient to shared memory as soon as it is made, so that few exist twice."""
        if not self._is_collecting:
            return
        number, gradient = self._numbers[id(weight)], weight.grad
        if type(gradient) is not torch.Tensor or gradient.layout is not torch.strided:
            raise NotSplitError("A gradient is sparse.", NotSplitError.NEEDS_REPLICAS)
        if gradient.stride() != weight.stride():
            gradient = torch.empty_like(weight).copy_(gradient)
        adds = bool(self._has_gradient[number])
        if not self._kernels.store(self._rows[number], gradient.data_ptr(), adds):
            self.context.finite.check_gradient(weight, gradient)
        self._has_gradient[number], weight.grad = True, None

    def step_weights(self, max_grad_norm: float | None, factor: float) -> bool:
        """Only decide the step. `after_exchange` takes it."""
        if sum(map(write_count, self._weights)) != self._writes:
            raise NotSplitError("The model writes to its weights.", NotSplitError.NEEDS_REPLICAS)
        own, self._has_gradient = bytes(self._has_gradient), bytearray(len(self._weights))
        if own != self._had_gradient:
            for row, has, had in zip(self._rows, own, self._had_gradient, strict=True):
                if had and not has:
                    row.fill(0)
        self._had_gradient, self._scale = own, factor / self.exchange.workers
        offered = b"".join(self.exchange.gather(Tag.GRADIENTS, own))
        self._is_stepped = np.frombuffer(offered, bool).reshape(-1, len(own)).any(0)
        if max_grad_norm is not None:
            square = self._shared.square_of_gradient(self._rank)
            total = sum(each for (each,) in self.exchange.numbers(Tag.GRADIENTS, square))
            self._scale *= min(max_grad_norm / (math.sqrt(total) * self._scale + 1e-6), 1.0)
        return True

    def end_round(self, round: RoundEnd) -> None:
        if self._rank == 0 and not self._shared.plan_step(
            round.half, self.context.optimizers, self._is_stepped, self._scale, round.ema_share
        ):
            raise NotSplitError("The optimizer has new settings.", NotSplitError.NEEDS_REPLICAS)
        if self._is_stepped.any():
            round.metrics.bytes_sent += self._shared.bytes_exchanged
        self._is_stepped = np.zeros_like(self._is_stepped)
        self.snapshot(round)

    def after_exchange(self, round: RoundEnd) -> None:
        with self.context.timer.during(Phase.OPTIMIZER):
            self._shared.step_slice(round.half, self._rank)
        self._collective.all_gather(b"")
