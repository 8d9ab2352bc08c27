"""Evaluation and prediction: what a worker makes of a batch, and how the driver joins it up."""

import contextlib
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from paralleltrain.checks import describe
from paralleltrain.errors import DataError
from paralleltrain.input import axes
from paralleltrain.input.batches import join_outputs, rebuild, to_device
from paralleltrain.job import steps
from paralleltrain.job.job import Job
from paralleltrain.job.losses.calls import LossWatcher
from paralleltrain.job.precision import autocast, widened
from paralleltrain.metrics import functions, roc, targets
from paralleltrain.metrics.accumulator import LateAccumulator, MetricAccumulator
from paralleltrain.metrics.late import Late, later, read_later
from paralleltrain.serialization import wire

#: `task(job, batch, samples)` runs on a worker, without gradients, and its result must fit the wire
#: format, or be `Late`. In the driver, an `Evaluation` or a `Prediction` takes them in order.
Task = Callable[[Job, Any, int], Any]
_SKIPPED = [MetricAccumulator(batches=1).to_wire(), None, None]


def encoded(result: Any) -> Any:
    """At once, as a model may reuse its output's memory. What is `Late` holds no output."""
    return later(wire.encode, result)


@dataclass(frozen=True)
class _Score:
    #: Names and functions, which workers compute.
    measures: dict[str, Any]
    #: Whether the driver needs the outputs and targets themselves.
    send_outputs: bool

    def __call__(self, job: Job, batch: Any, samples: int) -> Any:
        totals = (MetricAccumulator if job.device.type == "cpu" else LateAccumulator)(1, samples)
        known: set[str] = set()
        weight = steps.weight_of(job, batch, samples)
        computing = autocast(job.precision, job.device)
        if job.eval_step is None and batch is None:
            return _SKIPPED
        if job.eval_step is not None:
            with computing(), LossWatcher(samples) as watcher:
                result = job.eval_step(job.model, batch)
            if result is None:
                return _SKIPPED
            means, own_weight = steps.reported(result, "eval_step")
            reduction = watcher.reduction_of(getattr(result, "loss", result))
            count = steps.counted(job, reduction, weight)
            weight, count = (weight, count) if own_weight is None else (own_weight, own_weight)
            totals.when_read(totals.record_means, means, weight, count)
            known = {"loss", *((isinstance(result, steps.StepResult) and result.metrics) or ())}
        wanted = {key: each for key, each in self.measures.items() if key not in known}
        for each in wanted.values():
            if isinstance(each, str) and each not in functions.NAMED_METRICS:
                raise DataError(
                    f"The metric {each!r} is neither built in nor among eval_step's metrics. "
                    f"Use one of {sorted({*functions.NAMED_METRICS, *known})}."
                )
        if (
            job.eval_step is not None
            and not self.send_outputs
            and all(map(_ranks, wanted.values()))
        ):
            return _result(totals, None, _rows_beside_eval_step(job, batch, wanted))

        watcher = LossWatcher(samples)
        with computing(), watcher if job.loss is None else contextlib.nullcontext():
            output, target = _forward(job, batch)
        only_metrics = (wanted or self.send_outputs) and job.loss is None
        if job.eval_step is None and not (only_metrics and steps.own_loss(output) is None):
            with computing(), watcher:
                loss = steps.loss_of(job, output, target, "eval_step")
            loss, means = steps.measured(loss)
            reduction = watcher.reduction_of(loss) or steps.reduction_by_labels(job, target)
            means = later(lambda read: {n: v for n, v in read.items() if n not in wanted}, means)
            count = steps.counted(job, reduction, weight)
            totals.when_read(totals.record_means, means, weight, count)
        if not (wanted or self.send_outputs):
            return _result(totals, None, None)
        if output is steps.own_loss(output):  # Only without the target does it give its scores.
            with computing():
                output = steps.forward(job, batch, "eval_step", needs_target=False)[0]
        output, rows = widened(output, job.precision), None
        pair = _lined_up(job, functions.scores_in(output), target, watcher)
        for key, each in wanted.items():
            if _ranks(each):
                rows = rows or functions.rows_to_rank(each, *pair)
            elif isinstance(each, str):
                total, count = functions.measure(each, *pair, job.loss)
                count = read_later(count) if isinstance(count, torch.Tensor) else count
                totals.when_read(totals.record, key, read_later(total), count)
            else:
                with LossWatcher(samples) as watcher:
                    value = each(output, target)
                count = steps.counted(job, watcher.reduction_of(value), weight)
                total = later(operator.mul, _mean(value, key), count)
                totals.when_read(totals.record, key, total, count)
        return _result(totals, list(pair) if self.send_outputs else None, rows)


def _result(totals: MetricAccumulator, outputs: Any, rows: Any) -> Any:
    def read() -> list[Any]:
        totals.settle()
        return [totals.to_wire(), outputs, rows]

    is_late = isinstance(totals, LateAccumulator) and outputs is None and rows is None
    return Late(read) if is_late else read()


def _forward(job: Job, batch: Any) -> tuple[Any, Any]:
    try:
        return steps.forward(job, batch, "eval_step")
    except DataError as error:
        if job.eval_step is None:
            raise
        raise DataError(
            "A metric that eval_step does not return needs the model's output and the target, "
            f"which cannot be had from {describe(batch)}. Compute it in your eval_step, and return "
            "StepResult(loss, metrics={name: value})."
        ) from error


def _lined_up(job: Job, scores: Any, target: Any, watcher: LossWatcher) -> tuple[Any, Any]:
    """As the loss compares them: a causal language model's scores are for the next label."""
    if (getattr(scores, "ndim", 0), getattr(target, "ndim", 0)) != (3, 2):
        return scores, target
    if watcher.labels:
        is_shifted = targets.were_shifted(target, watcher.labels)
    else:
        is_shifted = job.loss is None and targets.is_causal(job.model)
    return targets.next_tokens(scores, target) if is_shifted else (scores, target)


def _ranks(metric: Any) -> bool:
    """Whether it is one of those that rank all samples' scores together."""
    return isinstance(metric, str) and metric in roc.METRICS


def _rows_beside_eval_step(job: Job, batch: Any, wanted: dict[str, str]) -> Any:
    """The batch's scores and labels if any are wanted, or as text why there are none.

    An eval_step with an "auc" of its own has to leave it out for a batch of one class. So a
    failure here counts only once it is known that no batch had one.
    """
    if not wanted:
        return None
    try:
        with autocast(job.precision, job.device)():
            output, target = steps.forward(job, batch, "eval_step")
        name = next(iter(wanted.values()))
        return functions.rows_to_rank(name, widened(output, job.precision), target)
    except Exception as error:
        if isinstance(error, DataError):  # Without its advice to set an eval_step.
            return f"DataError: {str(error).partition('. ')[0]}."
        return f"{type(error).__name__}: {error}"


def _mean(value: Any, key: str) -> Any:
    try:
        return read_later(torch.as_tensor(value, dtype=torch.float64).mean())
    except (TypeError, ValueError) as error:
        raise TypeError(f"The metric {key!r} returned {describe(value)}, not a number.") from error


class Evaluation:
    def __init__(self, requested: Any, job: Job) -> None:
        named = functions.name_metrics(requested, any_name=job.eval_step is not None)
        # These see every output in order, which is exact for any metric.
        self._stateful = {key: each for key, each in named.items() if functions.is_stateful(each)}
        measures = {key: each for key, each in named.items() if key not in self._stateful}
        self.task: Task = _Score(measures, bool(self._stateful))
        self._totals = MetricAccumulator()
        self._ranked = {key: each for key, each in measures.items() if _ranks(each)}
        self._rows: list[Any] = []

    def add(self, result: Any) -> None:
        totals, outputs, rows = result
        self._totals.add(MetricAccumulator(*totals))
        if rows is not None:
            self._rows.append(rows)
        for metric in self._stateful.values() if outputs is not None else ():
            metric.update(*to_device(outputs, getattr(metric, "device", torch.device("cpu"))))

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {**self._totals.means(), "samples": self._totals.samples}
        if not self._totals.samples:  # Every batch was skipped.
            result.setdefault("loss", float("nan"))
        for key, each in self._ranked.items():
            if key not in result:  # An eval_step's own metric of that name comes first.
                result[key] = self._area(each)
        for key, metric in self._stateful.items():
            value = metric.compute()
            for name, part in value.items() if isinstance(value, dict) else [(key, value)]:
                is_number = isinstance(part, torch.Tensor) and part.dim() == 0
                result[name] = part.item() if is_number else part
        return result

    def _area(self, name: str) -> float:
        if failure := next((each for each in self._rows if isinstance(each, str)), None):
            raise DataError(
                f"The metric {name!r} is not among eval_step's, so it needs the model's scores for "
                f"batches of a standard form, such as (inputs, target). That failed with {failure}"
            )
        scores, labels = zip(*self._rows, strict=True)
        return roc.area(name, torch.cat(scores), torch.cat(labels))


def _predict(job: Job, batch: Any, samples: int) -> Any:
    if batch is None and job.predict_step is None:
        return [0, None]
    with autocast(job.precision, job.device)():
        output = steps.predict_on(job, batch)
    return [samples, widened(_without_caches(output), job.precision)]


class _PredictWithAxes:
    """Also finds the axes of the samples, at the first batch whose sizes leave them in doubt."""

    def __init__(self) -> None:
        self._has_looked = False

    def __reduce__(self) -> Any:
        return type(self), ()  # Having looked is no side effect of the user's code.

    def __call__(self, job: Job, batch: Any, samples: int) -> Any:
        _, output = _predict(job, batch, samples)
        if self._has_looked or not axes.is_in_doubt(batch, output, samples):
            return [samples, output]
        # Copied, as a model may reuse its output's memory.
        self._has_looked, output = True, wire.decode(wire.encode(output))
        with axes.leaving_no_trace((job.model, job.predict_step)):
            found = axes.sample_axes(lambda rows: _predict(job, rows, 0)[1], batch, output)
        return [samples, output, found]


def _without_caches(output: Any) -> Any:
    """A Transformers decoder also returns an object that serves only its own next call."""
    if not isinstance(output, Mapping):
        return output
    caches = [name for name, value in output.items() if hasattr(value, "get_seq_length")]
    return rebuild(output, {**output, **dict.fromkeys(caches)}) if caches else output


class Prediction:
    def __init__(self) -> None:
        self.task: Task = _PredictWithAxes()
        self._axes: dict[str, int] = {}
        self._samples: list[int] = []
        self._outputs: list[Any] = []

    def add(self, result: Any) -> None:
        self._samples.append(result[0])
        self._outputs.append(result[1])
        self._axes = self._axes or dict(*result[2:])

    def result(self) -> Any:
        kept = [n for n, output in enumerate(self._outputs) if output is not None] or [0]
        outputs, samples = [self._outputs[n] for n in kept], [self._samples[n] for n in kept]
        return join_outputs(outputs, samples, self._axes)


class BatchPrediction(Prediction):
    def __init__(self) -> None:
        super().__init__()
        self.task = _predict

    def result(self) -> list[Any]:
        return self._outputs


Collector = Evaluation | Prediction
