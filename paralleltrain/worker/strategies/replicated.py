"""The synchronous mode in general: all replicas get the same gradients, and take the same step."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping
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
from paralleltrain.worker.on_device.buckets import Scratch, cut
from paralleltrain.worker.on_device.gradients import UNFIT, BucketedGradients, MeanGradients
from paralleltrain.worker.strategies.base import Context, RoundEnd, Strategy
from paralleltrain.worker.strategies.gradient_mean import (
    GradientAverager,
    average_by_message,
    changed_since,
    versions_of,
)
from paralleltrain.worker.strategies.overlapped_mean import (
    OverlappingAverager,
    is_worth_overlapping,
)

REPLICAS_DIFFER = (
    "A step has changed a buffer, an attribute or a weight by what its part of a batch holds. "
    "Make the change in a listener, or from means and sums over the batch."
)
_NOTHING = contextlib.nullcontext()


class Replicated(Strategy):
    """A round is one step. Its end exchanges nothing, as the replicas have never parted."""

    are_replicas_equal = True
    #: `step_weights` takes the place of the optimizers' own steps.
    steps_weights = False

    def __init__(self, is_on_devices: bool = False) -> None:
        self.is_on_devices = is_on_devices

    @property
    def name(self) -> str:
        return SYNCHRONOUS

    def setup(self, context: Context, state: Mapping[Key, torch.Tensor]) -> None:
        super().setup(context, state)
        assert context.memory is not None
        self._memory = context.memory
        self._collective = TimedCollective(context.collective, context.timer, Phase.WAITING)
        self.exchange = Exchange(self._collective)
        self._average: GradientAverager | None = None
        self._buckets: BucketedGradients | None = None
        #: Either of those, if it sends gradients during the backward pass.
        self._follower: BucketedGradients | OverlappingAverager | None = None
        self._hooks = contextlib.ExitStack()
        self._parameters = only(context.state.scan(), PARAMETER)
        if context.collective.size == 1 or self.steps_weights:
            return
        if self.is_on_devices:
            self._buckets = self._mean_gradients()
            return self._follow_backward(self._buckets)
        for dtype in {each.dtype for each in self._memory.entries}:
            compile_mean(dtype)
        block = self._memory.gradients
        arguments = (
            self._parameters,
            self._memory.entries,
            block and map_block(context.fd, block),
            context.collective,
            self.exchange,
            context.note_gradient,
        )
        if context.collective.uses_network and is_worth_overlapping(self._memory.entries):
            self._average = OverlappingAverager(
                *arguments, status=context.status, timer=context.timer
            )
            self._follow_backward(self._average)
        else:
            self._average = GradientAverager(*arguments)

    def close(self) -> None:
        self._hooks.close()
        self._buckets = self._follower = None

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
        if self._average is None and self._buckets is None:
            yield
            return
        parameters, context = self._parameters, self.context
        before = versions_of(parameters.values())
        with _NOTHING if self._follower is None else self._follower.collecting():
            yield
        with context.timer.during(Phase.EXCHANGE):
            if self._average is not None:
                self._average(before)
            elif self._buckets is not None:
                flags = self._buckets.finish(changed_since(before, parameters.values()))
                if numbers := [number for number, each in enumerate(flags) if each & UNFIT]:
                    average_by_message(parameters, numbers, self.exchange, context.note_gradient)

    def before_last_backward(self) -> None:
        """Within `collecting_gradients`. From now on, each may leave its `grad` and travel."""
        if self._follower is not None:
            self._follower.overlap()

    def gradient_holders(self) -> list[torch.Tensor] | None:
        """For a GradScaler: the tensors that have the step's gradients, if not the parameters."""
        return None

    def step_weights(self, max_grad_norm: float | None, factor: Any) -> bool:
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
        is_bitwise = host is round.collective and not self.is_on_devices
        checksum = zlib.crc32(changes) if is_bitwise else round.checksum
        for each in round.others:
            values, staged = as_tensor(each.values), as_tensor(each.snapshot)
            staged.tensor_split(host.size)[host.rank].copy_(
                values.tensor_split(host.size)[host.rank]
            )
            if round.collective.size > 1 and (is_bitwise or each.kind is Kind.DISCRETE):
                checksum ^= int(values.view(torch.int64).sum())
        if len(set(self.exchange.gather(Tag.SNAPSHOT, str(checksum).encode()))) > 1:
            raise NotSplitError(REPLICAS_DIFFER)

    def _mean_gradients(self) -> MeanGradients:
        context, numbers = self.context, {key: n for n, key in enumerate(self._parameters)}
        forms = {numbers[each.key]: each for each in self._memory.entries if each.key in numbers}
        buckets, device = cut(forms, context.collective.size), context.model_device
        parameters, group = list(self._parameters.values()), context.collective.on_device
        scratch = Scratch(buckets, device)
        return MeanGradients(parameters, buckets, scratch, device, self.exchange, group)

    def _follow_backward(self, follower: BucketedGradients | OverlappingAverager) -> None:
        self._follower = follower
        follower.add_hooks(self._hooks)
