"""A worker's training step: accumulation, mixed precision, clipping and the update."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from paralleltrain.compat.compiled import between_graphs
from paralleltrain.compat.modules import own_buffers
from paralleltrain.compat.optimizer_steps import HAS_STEPPED, NOTES_STEPS, fused_where_possible
from paralleltrain.compat.tensor_internals import copy_each, multiply_each, sparse_parts
from paralleltrain.diagnostics.timing import Phase, PhaseTimer
from paralleltrain.job import halves, steps
from paralleltrain.job.job import Job
from paralleltrain.job.losses.accumulation import Accumulation
from paralleltrain.job.losses.graph import BackwardWatcher, reduction_of
from paralleltrain.job.losses.held_gradients import HeldGradients
from paralleltrain.job.losses.reduction import Reduction, Term, added
from paralleltrain.job.precision import autocast, outside_autocast
from paralleltrain.job.recurrent import layer_by_layer
from paralleltrain.job.side_effects import watching_for_backward
from paralleltrain.job.training_metrics import TrainingMetrics
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.metrics.late import Late, later, now
from paralleltrain.optim.groups import optimizers_in, parameters_in
from paralleltrain.serialization.tensors import count_not_finite
from paralleltrain.sync.stepping import Stepper
from paralleltrain.worker.inputs import Part, StepInputs
from paralleltrain.worker.strategies.base import Strategy

#: A step's batches, each with what it counts for as far as that is known before its loss.
_Weighed = Sequence[tuple[Any, float]]


class TrainingStep(ABC):
    """Runs the user's model on a step's batches, and calls the strategy's hooks.

    Args:
        before_update: Is given each optimizer that is about to step, with its gradients clipped.
    """

    warnings: Sequence[str] = ()
    #: The last step did what `continue` does in a plain loop.
    has_skipped = False
    #: To enter around each step or rehearsal.
    host_tensors: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    #: The GradScalers that the job refers to.
    scalers: Sequence[Any] = ()

    def __init__(
        self,
        job: Job,
        optimizer: Any,
        strategy: Strategy,
        device: torch.device,
        timer: PhaseTimer,
        before_update: Callable[[Optimizer], None] = lambda _: None,
    ) -> None:
        self._job = job
        self._optimizer = optimizer
        self._optimizers = optimizers_in(optimizer)
        self._strategy = strategy
        self._timer = timer
        self._before_update = before_update
        self._places = {id(each): place for place, each in enumerate(job.model.parameters())}
        self._layout = layer_by_layer(job.modules(), device) or job.fast_layout()
        self._prepare(device)

    @abstractmethod
    def _prepare(self, device: torch.device) -> None: ...

    @abstractmethod
    def __call__(self, inputs: StepInputs, totals: MetricAccumulator) -> Any:
        """Train on the batches, and return the step's weight in the replicas' mean, maybe late."""

    @property
    def saw_all_finite(self) -> bool:
        """Whether the last step has already checked every weight."""
        return False

    def close(self) -> None:  # noqa: B027
        """Leave the optimizers as they were."""

    def _in_order(self, *optimizers: Optimizer) -> list[torch.Tensor]:
        """In the model's order, in which a plain loop sums their norm and so rounds it."""
        held, last = {id(each): each for each in parameters_in(*optimizers)}, len(self._places)
        return [held[key] for key in sorted(held, key=lambda key: self._places.get(key, last))]


class BuiltInStep(TrainingStep):
    """The step of a plain loop.

    A GradScaler takes it for one optimizer, so that an overflow skips the steps of them all.
    """

    def _prepare(self, device: torch.device) -> None:
        job = self._job
        self._autocast = autocast(job.precision, device)
        self._metrics = TrainingMetrics(job)
        self._statistics = _RunningStatistics(job.modules() if job.scaler else ())
        self._steppers = [Stepper(each, job.is_exact) for each in self._optimizers]
        self._parameters = self._in_order(*self._optimizers)
        self.param_groups = [{"params": self._parameters}]
        self._needs_closure = any(isinstance(each, LBFGS) for each in self._optimizers)
        self._is_loss_checked = False

    @property
    def saw_all_finite(self) -> bool:
        return all(each.saw_all_finite for each in self._steppers)

    def __call__(self, inputs: StepInputs, totals: MetricAccumulator) -> Any:
        timer, scaler = self._timer, self._job.scaler
        weighed = list(self._weighed(inputs))
        total = sum([weight for _, weight in weighed])
        timer.count_step(inputs.counted_batches, self._own_part_of(total))
        if not total:
            self.has_skipped = all(each.batch is None for each in inputs.parts)
            return 0.0
        self.has_skipped = False
        self._strategy.before_step(total)
        self._statistics.remember()
        if self._needs_closure:
            self._step_by_closure(inputs, weighed, total, totals)
            return total
        accumulated = self._backward(inputs, weighed, total, totals)
        if not accumulated.has_gradients:
            for stepper in self._steppers:  # A device may have shown that only after `backward`.
                stepper.zero_grad()
            return 0.0
        # Workers that share each batch count alike, so they can do without a late count.
        count = accumulated.count
        if count != total and not (self._job.is_exact and isinstance(count, Late)):
            self._strategy.weigh_step(total := count)
        timer.switch(Phase.OPTIMIZER)
        if scaler is None:
            self.step()
            return total
        has_stepped = scaler.step(self)  # type: ignore[arg-type]
        scaler.update()
        if not has_stepped:
            self._statistics.undo_overflow()
        return total if has_stepped else 0.0

    def step(self) -> bool:
        self._finish_gradients()
        for optimizer, stepper in zip(self._optimizers, self._steppers, strict=True):
            self._before_update(optimizer)
            self._strategy.optimizer_step(optimizer, stepper.step, None)
        return True

    def _weighed(self, inputs: StepInputs) -> Iterator[tuple[Any, float]]:
        for (batch, samples), part in zip(inputs, inputs.parts, strict=True):
            yield part, steps.weight_of(self._job, batch, samples, part.on_host)

    def _own_part_of(self, weight: float) -> float:
        return weight

    def _backward(
        self, inputs: StepInputs, weighed: _Weighed, total: float, totals: MetricAccumulator
    ) -> Accumulation:
        """Leave the gradients of the batch that all the step's batches would make if joined."""
        self._timer.switch(Phase.FORWARD)
        for stepper in self._steppers:
            stepper.zero_grad()
        accumulated = Accumulation(total, self._job.batch_weight is not None, len(weighed))
        for _, (part, weight) in zip(inputs, weighed, strict=True):
            if weight:
                with self._layout:
                    self._add_gradients(part, weight, accumulated, totals)
        if (correction := accumulated.finish()) != 1:
            self._scale_gradients(correction)
        return accumulated

    def _scale_gradients(self, factor: float) -> None:
        for each in self._parameters:
            if each.grad is not None:
                each.grad.mul_(factor)

    def _finish_gradients(self) -> None:
        for optimizer in self._optimizers:
            self._strategy.after_backward(optimizer)
        if self._job.max_grad_norm is not None:
            _clip(self._parameters, self._job.max_grad_norm)

    def _step_by_closure(
        self, inputs: StepInputs, weighed: _Weighed, total: float, totals: MetricAccumulator
    ) -> None:
        reports = iter([totals])  # Only the first loss is that of the weights before the step.

        def closure() -> float:
            loss = self._backward(inputs, weighed, total, next(reports, MetricAccumulator())).loss
            self._finish_gradients()
            self._timer.switch(Phase.OPTIMIZER)
            return loss

        for optimizer in self._optimizers:
            self._strategy.optimizer_step(optimizer, optimizer.step, closure)

    def _add_gradients(
        self, part: Any, weight: float, accumulated: Accumulation, totals: MetricAccumulator
    ) -> None:
        job = self._job
        self._timer.switch(Phase.FORWARD)
        with self._autocast():
            given = self._forward(part.batch, weight, accumulated)
            with self._metrics.watching_loss(*given):
                loss = steps.loss_of(job, *given, "train_step")
        if loss is None and job.loss_step is not None:
            accumulated.skip()
            return
        if job.metrics:
            loss = self._metrics.beside(loss, *given)
        if self._metrics.names:
            self._metrics.record(*given, totals)
        loss, means = steps.measured(loss)
        reduction = reduction_of(loss, part.samples) or steps.reduction_by_labels(job, given[1])
        if part.samples < part.whole_samples and not self._is_loss_checked:
            self._check_loss(part, given, now(reduction))
        del given
        factor, count = accumulated.add(means, reduction, weight)
        totals.when_read(totals.record_means, means, weight, count)
        self._timer.switch(Phase.BACKWARD)
        if factor is not None:
            self._differentiate(loss, factor)

    def _forward(self, batch: Any, weight: float, accumulated: Accumulation) -> tuple[Any, Any]:
        job = self._job
        if job.loss_step is None:
            return steps.forward(job, batch, "train_step")
        context = steps.LossContext(self._optimizer, weight, *accumulated.begin_batch())
        return job.loss_step(job.model, batch, context), None

    def _check_loss(self, part: Part, given: tuple[Any, Any], reduction: Reduction | None) -> None:
        if reduction is not None and reduction.is_sum:
            raise halves.summed_loss_error()
        if part.samples > 1:
            self._is_loss_checked = True
            with self._autocast():
                halves.check(self._job, part.batch, part.samples, *given)

    def _differentiate(self, loss: torch.Tensor, factor: float | torch.Tensor) -> None:
        if isinstance(factor, torch.Tensor) or factor != 1:
            loss = loss * factor
        (loss if self._job.scaler is None else self._job.scaler.scale(loss)).backward()


class UsersStep(TrainingStep):
    """A train_step. It runs under autocast, and its optimizers' `step` methods are wrapped."""

    def _prepare(self, device: torch.device) -> None:
        assert self._job.train_step is not None
        self._step = self._job.train_step
        # A cached copy of a weight would be stale after a step's first update.
        self._autocast = autocast(self._job.precision, device, cache=False)
        self._is_first, self._is_loss_checked = True, False
        self._watcher = BackwardWatcher(self._around_backward)
        #: During a step of several batches.
        self._held: HeldGradients | None = None
        #: Of the current step: its part, and the losses behind its first update.
        self._part = Part(None, 0, 0)
        self._losses: list[Term | None] = []
        self._has_updated = False
        self._unwrap = contextlib.ExitStack()
        for each in self._optimizers:
            step = self._with_hooks(each, self._job.is_exact and device.type != "cpu")
            if self._job.precision != "fp32":
                step = outside_autocast(step, device)
            setattr(step, NOTES_STEPS, True)
            self._unwrap.enter_context(steps.step_replaced(each, step))

    def close(self) -> None:
        self._unwrap.close()

    def __call__(self, inputs: StepInputs, totals: MetricAccumulator) -> Any:
        job, timer = self._job, self._timer
        parts = inputs.parts
        pairs = zip(inputs, parts, strict=True)
        weights = [steps.weight_of(job, *each, part.on_host) for each, part in pairs]
        self._strategy.before_step(sum(weights))

        def run(number: int) -> tuple[Any, Any]:
            result, weight = self._call(parts[number]), weights[number]
            means, own_weight = steps.reported(result, "train_step")
            count = steps.counted(job, self._reduction(result), weight)
            if self.has_skipped or own_weight is not None:
                weight = count = own_weight or 0
            totals.when_read(totals.record_means, means, weight, count)
            return weight, count

        reported, counts = zip(*self._for_each_batch(inputs, weights, run), strict=True)
        if timer.is_on:
            timer.count_step(inputs.counted_batches, sum(map(now, reported)))
        return counts[0] if len(counts) == 1 else later(lambda *each: sum(each), *counts)

    def _for_each_batch(
        self, inputs: StepInputs, weights: Sequence[float], run: Callable[[int], Any]
    ) -> list[Any]:
        """`run(number)` calls the train_step. The calls make one optimizer step together."""
        if len(weights) == 1:
            with self._layout:
                return [run(0)]
        trained = [each for each in self._job.parameters() if each.requires_grad]
        is_weighed, results, has_skipped = self._job.batch_weight is not None, [], True
        held = self._held = HeldGradients(trained, self.scalers, weights, is_weighed)
        try:
            for number, _ in enumerate(inputs):
                with held.batch(number), self._layout:
                    results.append(run(number))
                has_skipped &= self.has_skipped
        finally:
            self._held = None
        self.has_skipped = has_skipped
        return results

    def _call(self, part: Part) -> Any:
        self._part, self._losses, self._has_updated = part, [], False
        with self._watcher:
            result = self._call_timed(part.batch)
        self.has_skipped = result is None and not (self._losses or self._has_updated)
        return result

    def _around_backward(self, loss: Any, run: Callable[[], None]) -> None:
        self._notice_backward(loss)
        if self._held is None:
            return run()
        return self._held.backward(run, lambda: self._reduction_of(loss))

    def _reduction_of(self, loss: Any) -> Term | None:
        reduction, batch = reduction_of(loss, self._part.samples), self._part.batch
        if reduction is None and isinstance(batch, Mapping):
            return steps.reduction_by_labels(self._job, batch.get("labels"))
        return reduction

    def _notice_backward(self, loss: Any) -> None:
        if not self._has_updated:
            self._losses.append(reduction := self._reduction_of(loss))
            is_alone = not self._job.is_exact and self._part.samples < self._part.whole_samples
            if is_alone and reduction is not None and not self._is_loss_checked:
                self._is_loss_checked = isinstance(reduction, Late)  # One wait will do.
                if now(reduction).is_sum:
                    raise halves.summed_loss_error()

    def _reduction(self, result: Any = None) -> Term | None:
        losses = self._losses or [reduction_of(getattr(result, "loss", result), self._part.samples)]
        found = [each for each in losses if each is not None]
        return added(found) if len(found) < 2 else later(_of_chunks, *found)

    def _call_timed(self, batch: Any) -> Any:
        timer = self._timer
        timer.switch(Phase.FORWARD)
        timed = timer.inside_users_step(self._optimizers) if timer.is_on else None
        with timed or contextlib.nullcontext(), self._autocast():
            step = self._watched_step if self._is_first else self._step
            return step(self._job.model, batch, self._optimizer)

    def _update(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        return self._strategy.optimizer_step(optimizer, step, closure)

    def _watched_step(self, *arguments: Any) -> Any:
        self._is_first = False
        with watching_for_backward(parameters_in(*self._optimizers)) as reached:
            result = self._step(*arguments)
        if not reached and getattr(getattr(result, "loss", result), "grad_fn", None) is not None:
            self.warnings = [
                "Your train_step has returned a loss without calling backward, which trains "
                "nothing. It must call optimizer.zero_grad(), loss.backward() and optimizer.step()."
            ]
        return result

    def _with_hooks(self, optimizer: Optimizer, may_fuse: bool) -> Callable[..., Any]:
        own_step = fused_where_possible(optimizer) if may_fuse else optimizer.step
        note_step = between_graphs(
            lambda: setattr(optimizer, HAS_STEPPED, True), "torch 2.11 cannot trace this write"
        )

        def followed(closure: Callable[[], Any]) -> Any:
            loss = closure()
            self._take_gradients(optimizer)
            return loss

        @functools.wraps(type(optimizer).step)
        def step(_: Optimizer, *arguments: Any, closure: Any = None, **options: Any) -> Any:
            if arguments and (arguments[0] is None or callable(arguments[0])):
                closure, arguments = arguments[0], arguments[1:]
            if (held := self._held) is not None and not held.is_last:
                loss, self._has_updated = closure and closure(), True
                held.note_update(optimizer)
                return loss
            if closure is None:
                self._take_gradients(optimizer)
            note_step()
            return self._update(
                optimizer,
                lambda *given: own_step(*given, *arguments, **options),
                closure and functools.partial(followed, closure),
            )

        return step

    def _take_gradients(self, optimizer: Optimizer) -> None:
        if (held := self._held) is not None:
            held.note_update(optimizer)
        if not self._has_updated and self._job.batch_weight is None:
            own = steps.counted(self._job, self._reduction(), self._part.samples)
            self._strategy.weigh_step(own if held is None else held.count)
        self._has_updated = True
        self._strategy.after_backward(optimizer)
        if (max_norm := self._job.max_grad_norm) is not None:
            # A GradScaler leaves it to a fused optimizer to divide by the scale.
            scale = getattr(optimizer, "grad_scale", None)
            if scale is not None:
                max_norm = max_norm * (float(scale) if scale.is_cpu else scale)
            _clip(self._in_order(optimizer), max_norm)
        self._before_update(optimizer)


class _RunningStatistics:
    """Normalisation layers' statistics, which an overflow in a forward pass would ruin for good."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        modules = (module for root in roots for module in root.modules())
        found = (own_buffers(m).get(n) for m in modules for n in ("running_mean", "running_var"))
        self._live = [each for each in found if each is not None]
        self._kept = [each.clone() for each in self._live]

    def remember(self) -> None:
        if self._live:
            copy_each(self._kept, self._live)

    def undo_overflow(self) -> None:
        if any(map(count_not_finite, self._live)):
            copy_each(self._live, self._kept)


def _of_chunks(*found: Reduction) -> Term | None:
    """Several backward passes are those of a batch's chunks, some of which may count nothing."""
    return added([each for each in found if each.denominator != 0] or found)


def _clip(parameters: Sequence[torch.Tensor], max_norm: Any) -> None:
    """`clip_grad_norm_`, which itself refuses sparse gradients."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            gradients.append(sparse_parts(parameter.grad)[1])
        elif parameter.grad is not None:
            gradients.append(parameter.grad)
    if gradients:
        factor = (max_norm / (nn.utils.get_total_norm(gradients) + 1e-6)).clamp(max=1.0)
        multiply_each(gradients, factor)
