"""The synchronous mode in general: all replicas get the same gradients, and take the same step."""

import contextlib
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from paralleltrain.diagnostics.timing import Phase, TimedCollective
from paralleltrain.errors import NotSplitError
from paralleltrain.state.layout import as_tensor
from paralleltrain.state.model_state import PARAMETER, Key, only
from paralleltrain.state.strategy_state import SYNCHRONOUS
from paralleltrain.sync.averaging import compile_mean
from paralleltrain.sync.flat_buffers import Kind
from paralleltrain.sync.stepping import is_torchs_own
from paralleltrain.system.shared_memory import map_block
from paralleltrain.transport.tiered import on_this_host
from paralleltrain.worker.exchange import Exchange, Tag
from paralleltrain.worker.strategies.base import Context, RoundEnd, Strategy
from paralleltrain.worker.strategies.gradient_mean import GradientAverager


class Replicated(Strategy):
    """A round is one step. Its end exchanges nothing, as the replicas have never parted."""

    are_replicas_equal = True
    #: `step_weights` takes the place of the optimizers' own steps.
    steps_weights = False
    #: The ids of the parameters of which all workers use one copy.
    shared_weights: Collection[int] = ()

    @property
    def name(self) -> str:
        return SYNCHRONOUS

    def setup(self, context: Context, state: Mapping[Key, torch.Tensor]) -> None:
        super().setup(context, state)
        assert context.memory is not None
        self._memory = context.memory
        self._collective = TimedCollective(context.collective, context.timer, Phase.WAITING)
        self.exchange = Exchange(self._collective)
        self._is_rehearsing = False
        self._average: GradientAverager | None = None
        if context.collective.size > 1 and not self.steps_weights:
            for dtype in {each.dtype for each in self._memory.entries}:
                compile_mean(dtype)
            block = self._memory.gradients
            self._average = GradientAverager(
                only(context.state.scan(), PARAMETER),
                self._memory.entries,
                block and map_block(context.fd, block),
                context.collective,
                self.exchange,
                context.note_gradient,
            )

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Around a trial, which is no part of the training."""
        bytes_sent = self.context.collective.bytes_sent
        with self.context.timer.paused():
            yield
        self.context.collective.bytes_sent = bytes_sent

    @contextlib.contextmanager
    def collecting_gradients(self) -> Iterator[None]:
        """Around backward passes, whose gradients are combined afterwards."""
        before = self._average.versions() if self._average else None
        yield
        if self._average is not None:
            with self.context.timer.during(Phase.EXCHANGE):
                self._average(before)

    def step_weights(self, max_grad_norm: float | None, factor: float) -> bool:
        """`factor` multiplies the gradients first."""
        raise NotImplementedError

    def optimizer_step(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        # Another optimizer may add noise to the weights.
        is_plain = closure is not None or is_torchs_own(optimizer)
        with contextlib.nullcontext() if is_plain else self.exchange.drawing_alike():
            return super().optimizer_step(optimizer, step, closure)

    def end_round(self, round: RoundEnd) -> None:
        pass

    def snapshot(self, round: RoundEnd) -> None:
        host, changes = on_this_host(round.collective), self.context.encode_changes()
        if round.collective.rank == 0:
            self._memory.changes.write(self.context.fd, round.half, changes)
        # Other processors and GPUs may round an optimizer's step differently.
        is_bitwise = host is round.collective and self.context.model_device.type == "cpu"
        checksum = zlib.crc32(changes) if is_bitwise else 0
        for each in round.others:
            values, staged = as_tensor(each.values), as_tensor(each.snapshot)
            staged.tensor_split(host.size)[host.rank].copy_(
                values.tensor_split(host.size)[host.rank]
            )
            if round.collective.size > 1 and (is_bitwise or each.kind is Kind.DISCRETE):
                checksum ^= int(values.view(torch.int64).sum())
        if len(set(self.exchange.gather(Tag.SNAPSHOT, str(checksum).encode()))) > 1:
            raise NotSplitError(
                "A step has changed a buffer, an attribute or a weight by what its part of a batch "
                "holds. Make the change in a listener, or from means and sums over the batch."
            )
