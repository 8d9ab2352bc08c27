"""The built-in step and a train_step, on a part of each batch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from paralleltrain.diagnostics.timing import Phase
from paralleltrain.errors import NotSplitError
from paralleltrain.job import steps
from paralleltrain.job.losses.accumulation import Accumulation
from paralleltrain.job.losses.graph import reduction_of
from paralleltrain.job.losses.reduction import LateMean, Reduction, Source, Term
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.metrics.late import Late, later, now
from paralleltrain.worker.exchange import Tag
from paralleltrain.worker.inputs import Part, StepInputs
from paralleltrain.worker.splitting import outputs
from paralleltrain.worker.splitting.whole_batch import WholeBatch
from paralleltrain.worker.step import BuiltInStep, TrainingStep, UsersStep
from paralleltrain.worker.strategies.replicated import Replicated

_NOTHING = contextlib.nullcontext()
#: What a worker says in place of a reduction that is late.
_OWN, _HAS_DIVISOR, _JOINED = "own", "has a divisor", "joined"


class SplitStep(TrainingStep):
    _strategy: Replicated

    @functools.cached_property
    def whole_batch(self) -> WholeBatch:
        return WholeBatch(self._strategy.exchange)

    def rehearse(self, part: Part, observe: Callable[[], None]) -> MetricAccumulator:
        """Go through the step, but call `observe` in place of each update of the weights."""
        raise NotImplementedError

    def _weigh(self, part: Part) -> tuple[float, float]:
        """What the whole batch counts for, and this worker's share of that."""
        exchange = self._strategy.exchange
        exchange.has_rows = part.samples > 0
        share = exchange.share = part.samples / max(part.whole_samples, 1)
        if part.batch is None and self._job.train_step is None:
            raise _skips("A batch is None")
        if self._job.batch_weight is None:
            return part.whole_samples, share
        own = steps.weight_of(self._job, part.batch, part.samples, part.on_host)
        total = self._total("batch_weight", own)
        return (own, share) if total is None else (total, bool(share and total) and own / total)

    def _total(self, name: str, weight: Any) -> float | None:
        if self._strategy.exchange.workers == 1:
            return None
        weight = now(weight)
        return self.whole_batch.total(name, weight, weight)

    def _joined(self, means: Any, reduction: Term | None = None) -> tuple[Any, Term | None]:
        """The whole batch's, the same on every worker."""
        exchange = self._strategy.exchange
        if exchange.is_alone:
            return means, reduction
        if exchange.is_direct:
            shared = exchange.values_later(later(_listed, exchange.share, means))
            return Late(_joined_means, shared), self._joined_on_device(reduction)
        own = [exchange.share, now(means), _sendable(now(reduction))]
        received = exchange.values(Tag.METRICS, own)
        return _joined_means(received), _joined_reduction(received)

    def _joined_on_device(self, reduction: Term | None) -> Term | None:
        """What kind it is must be agreed now, as that decides when the workers ask for it."""
        exchange = self._strategy.exchange
        if not isinstance(reduction, Late):
            kind = _sendable(reduction)
        elif isinstance(reduction, LateMean) and reduction.is_joined:
            kind = _JOINED
        else:
            kind = _HAS_DIVISOR if reduction.has_divisor else _OWN
        received = exchange.values(Tag.METRICS, [exchange.share, kind])
        if not (late := [each for _, each in received if isinstance(each, str)]):
            return _joined_reduction(received)
        if late == [_JOINED] * exchange.workers:
            return reduction
        own = later(_listed, exchange.share, later(_sendable, reduction))
        joined = Late(_joined_reduction, exchange.values_later(own))
        joined.has_divisor = _HAS_DIVISOR in late
        return joined

    def _record(self, means: Any, weight: Any, count: Any, totals: MetricAccumulator) -> None:
        # Every worker reports the whole batch's means, so that none is lost with a worker.
        exchange = self._strategy.exchange
        workers = 1 if exchange.is_alone else exchange.workers
        totals.when_read(_record_share, totals, workers, means, weight, count)

    def _spanning_parts(self) -> contextlib.AbstractContextManager[Any]:
        return _NOTHING if self._strategy.exchange.workers == 1 else self.whole_batch


class SplitBuiltInStep(SplitStep, BuiltInStep):
    #: What the gradients that the strategy has taken have yet to be multiplied by.
    _gradient_scale = 1.0
    _last_part: Any = None
    #: A trial's totals, which it compares between the parts and the whole.
    _rehearsed: MetricAccumulator | None = None

    def rehearse(self, part: Part, observe: Callable[[], None]) -> MetricAccumulator:
        totals = self._rehearsed = MetricAccumulator()
        weight, share = self._weigh(part)
        if weight:
            accumulated = Accumulation(weight, is_weighed=self._job.batch_weight is not None)
            self._add_gradients((part, share), weight, accumulated, totals)
            observe()
        return totals

    def _weighed(self, inputs: StepInputs) -> Iterator[tuple[Any, float]]:
        for part in inputs.parts:
            weight, share = self._weigh(part)
            yield (part, share), weight

    def _own_part_of(self, weight: float) -> float:
        return weight / self._strategy.exchange.workers

    def _backward(self, inputs: StepInputs, weighed: Any, *arguments: Any) -> Accumulation:
        strategy, self._gradient_scale, self._last_part = self._strategy, 1.0, weighed[-1][0]
        with strategy.collecting_gradients():
            accumulated = super()._backward(inputs, weighed, *arguments)
        self._last_part = None
        if not strategy.steps_weights and self._gradient_scale != 1:
            super()._scale_gradients(self._gradient_scale)
        if self._job.scaler is not None:
            self.param_groups = [{"params": strategy.gradient_holders() or self._parameters}]
        return accumulated

    def _scale_gradients(self, factor: float) -> None:
        self._gradient_scale = factor

    def _add_gradients(
        self, part: Any, weight: float, accumulated: Accumulation, totals: MetricAccumulator
    ) -> None:
        job, exchange, method = self._job, self._strategy.exchange, self.whole_batch.method
        if part is self._last_part:
            self._strategy.before_last_backward()
        part, exchange.share = part
        exchange.has_rows = part.samples > 0
        gathers = method.gathers and not exchange.is_alone
        self._timer.switch(Phase.FORWARD)
        with self._autocast():
            with self._spanning_parts():
                given = self._forward(part.batch, weight, accumulated)
            seen = outputs.gathered(given, method, exchange) if gathers else given
            with self._metrics.watching_loss(*seen):
                loss = self._loss(seen, gathers)
        if loss is None and job.loss_step is not None:
            raise _skips("The step has returned None")
        if job.metrics:
            with _NOTHING if gathers else self._spanning_parts():
                loss = self._metrics.beside(loss, *seen)
        del seen
        if self._metrics.names and exchange.has_rows and totals is not self._rehearsed:
            self._metrics.record(*given, totals)
        loss, means = steps.measured(loss)
        reduction = reduction_of(loss, part.whole_samples if gathers else part.samples)
        reduction = reduction or steps.reduction_by_labels(job, given[1])
        if not gathers:
            means, reduction = self._joined(means, reduction)
        factor, count = accumulated.add(means, reduction, weight)
        self._record(means, weight, count, totals)
        self._timer.switch(Phase.BACKWARD)
        if factor is not None:
            self._differentiate(loss, factor if gathers else factor * exchange.root_gradient)

    def _loss(self, given: tuple[Any, Any], gathers: bool) -> Any:
        job, exchange, whole = self._job, self._strategy.exchange, self.whole_batch
        if exchange.workers == 1 or job.loss is None:
            return steps.loss_of(job, *given, "train_step")
        with (
            exchange.drawing_alike() if gathers or exchange.is_alone else _NOTHING,
            _NOTHING if gathers else whole,
        ):
            loss = steps.loss_of(job, *given, "train_step")
        if exchange.is_alone:
            whole.shapes.outputs = outputs.shapes_of(given)
            whole.shapes.is_loss_standard, whole.last_loss = loss is whole.last_loss, None
        return loss

    def step(self) -> bool:
        if self._strategy.steps_weights:
            return self._strategy.step_weights(self._job.max_grad_norm, self._gradient_scale)
        return super().step()


class SplitUsersStep(SplitStep, UsersStep):
    """Gradients are combined as each `backward` ends, so the step's code sees the whole batch's."""

    _observe: Callable[[], None] | None = None

    def rehearse(self, part: Part, observe: Callable[[], None]) -> MetricAccumulator:
        totals, self._observe = MetricAccumulator(), observe
        try:
            self._run(part, *self._weigh(part), totals)
        finally:
            self._observe = None
        return totals

    def __call__(self, inputs: StepInputs, totals: MetricAccumulator) -> float:
        parts = inputs.parts
        weighed = list(map(self._weigh, parts))

        def run(number: int) -> float:
            return self._run(parts[number], *weighed[number], totals)

        weight = sum(self._for_each_batch(inputs, [each for each, _ in weighed], run))
        self._timer.count_step(inputs.counted_batches, weight / self._strategy.exchange.workers)
        return weight

    def _run(self, part: Part, weight: float, share: float, totals: MetricAccumulator) -> float:
        exchange, whole = self._strategy.exchange, self.whole_batch
        exchange.has_rows = part.samples > 0
        exchange.share = share if weight else part.samples / max(part.whole_samples, 1)
        whole.on_backward = None if exchange.is_alone else self._backward
        with self._spanning_parts():
            result = self._call(part)
        if self.has_skipped:  # Only the whole batch can tell whether that is right.
            raise _skips("The train_step has returned None")
        means, own_weight = steps.reported(result, "train_step")
        if own_weight is not None:
            total = self._total("StepResult.weight", own_weight)
            own_weight = own_weight if total is None else total
        means, reduction = self._joined(means, self._reduction(result))
        if own_weight is None:
            self._record(means, weight, steps.counted(self._job, reduction, weight), totals)
            return weight
        self._record(means, own_weight, own_weight, totals)
        return weight if isinstance(own_weight, Late) else own_weight

    def _backward(self, backward: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        def run() -> None:
            with self._strategy.collecting_gradients():
                self._strategy.before_last_backward()
                backward(loss * self._strategy.exchange.root_gradient, *args, **kwargs)

        if self._held is None:
            return run()
        return self._held.backward(run, lambda: self._joined({}, self._reduction_of(loss))[1])

    def _update(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        closure = closure and functools.partial(self._evaluate, closure)
        if self._observe is not None:
            loss = closure and closure()
            with self._paused(True):
                self._observe()
            return loss
        with self._paused(True):
            return super()._update(optimizer, step, closure)

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """An optimizer may decide by a closure's loss, so all workers must see the same."""
        with self._paused(False):
            loss = closure()
        if loss is None:
            return None
        own = now(steps.as_number(loss, "A closure's result"))
        joined = now(self._joined({"loss": own})[0])["loss"]
        return torch.full_like(loss, joined) if isinstance(loss, torch.Tensor) else joined

    @contextlib.contextmanager
    def _paused(self, is_paused: bool) -> Iterator[None]:
        whole = self.whole_batch
        before, whole.is_paused = whole.is_paused, is_paused
        try:
            yield
        finally:
            whole.is_paused = before


def _listed(*values: Any) -> list[Any]:
    return list(values)


def _sendable(reduction: Reduction | None) -> Any:
    return reduction and [int(reduction.source), *reduction[1:]]


def _joined_means(received: list[Any]) -> dict[str, float]:
    """From each worker's share and means."""
    parts = [each for each in received if each[0]]
    first = parts[0][1]
    if all(each[1] == first for each in parts):
        return first
    return {name: sum(each[0] * each[1][name] for each in parts) for name in first}


def _joined_reduction(received: list[Any]) -> Reduction | None:
    """From lists that begin with a worker's share, and end with its reduction."""
    parts = [each[-1] for each in received if each[0]]
    reductions = [Reduction(Source(own[0]), *own[1:]) for own in parts if own]
    reduction = reductions[0] if len(reductions) == len(parts) else None
    if reduction and reduction.denominator is not None and not reduction.is_joined:
        return reduction._replace(denominator=sum(each.denominator or 0 for each in reductions))
    return reduction


def _record_share(
    totals: MetricAccumulator, workers: int, means: dict[str, float], weight: float, count: float
) -> None:
    totals.record_means(means, weight / workers, count / workers)


def _skips(cause: str) -> NotSplitError:
    return NotSplitError(f"{cause}, and workers that share each batch cannot skip one.")
