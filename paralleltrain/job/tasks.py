"""Evaluation and prediction: what a worker makes of a batch, and how the driver joins it up."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from paralleltrain.checks import describe
from paralleltrain.errors import DataError
from paralleltrain.input.batches import join_outputs, rebuild, to_device
from paralleltrain.job import steps
from paralleltrain.job.job import Job
from paralleltrain.job.precision import autocast, widened
from paralleltrain.metrics import functions, roc
from paralleltrain.metrics.accumulator import MetricAccumulator

#: `task(job, batch, samples)` runs on a worker, without gradients, and its result must fit the wire
#: format. In the driver, an `Evaluation` or a `Prediction` takes those results in input order.
Task = Callable[[Job, Any, int], Any]


@dataclass(frozen=True)
class _Score:
    #: Names and functions, which workers compute.
    measures: dict[str, Any]
    #: Whether the driver needs the outputs and targets themselves.
    send_outputs: bool

    def __call__(self, job: Job, batch: Any, samples: int) -> Any:
        totals = MetricAccumulator(1, samples)
        weight = steps.weight_of(job, batch, samples)
        computing = autocast(job.precision, job.device)
        if job.eval_step is not None:
            with computing():
                result = job.eval_step(job.model, batch)
            weight = steps.record(result, "eval_step", weight, totals)
        wanted = {key: each for key, each in self.measures.items() if key not in totals.sums}
        for each in wanted.values():
            if isinstance(each, str) and each not in functions.NAMED_METRICS:
                raise DataError(
                    f"The metric {each!r} is neither built in nor among eval_step's metrics. "
                    f"Use one of {sorted({*functions.NAMED_METRICS, *totals.sums})}."
                )
        if (
            job.eval_step is not None
            and not self.send_outputs
            and all(map(_ranks, wanted.values()))
        ):
            return [totals.to_wire(), None, _rows_beside_eval_step(job, batch, wanted)]

        with computing():
            output, target = steps.forward(job, batch, "eval_step")
        only_metrics = (wanted or self.send_outputs) and job.loss is None
        if job.eval_step is None and not (only_metrics and steps.own_loss(output) is None):
            with computing():
                _, means = steps.measured(steps.loss_of(job, output, target, "eval_step"))
            for name in (name for name in means if name not in wanted):
                totals.record(name, means[name] * weight, weight)
        if wanted or self.send_outputs:
            output = widened(output, job.precision)
        rows = None
        for key, each in wanted.items():
            if _ranks(each):
                rows = rows or functions.rows_to_rank(each, output, target)
            elif isinstance(each, str):
                values = functions.measure(each, output, target, job.loss)
                totals.record(key, values.double().sum().item(), values.numel())
            else:
                totals.record(key, _mean(each(output, target), key) * weight, weight)
        outputs = [functions.scores_in(output), target] if self.send_outputs else None
        return [totals.to_wire(), outputs, rows]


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
        return f"{type(error).__name__}: {error}"


def _mean(value: Any, key: str) -> float:
    try:
        return torch.as_tensor(value, dtype=torch.float64).mean().item()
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
        #: Whether outputs meet targets other than through a function of the user's.
        self.compares_positions = bool(self._stateful) or (
            job.eval_step is None and (bool(self._ranked) or "accuracy" in measures.values())
        )

    def add(self, result: Any) -> None:
        totals, outputs, rows = result
        self._totals.add(MetricAccumulator(*totals))
        if rows is not None:
            self._rows.append(rows)
        for metric in self._stateful.values():
            metric.update(*to_device(outputs, getattr(metric, "device", torch.device("cpu"))))

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {**self._totals.means(), "samples": self._totals.samples}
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
    with autocast(job.precision, job.device)():
        output = steps.predict_on(job, batch)
    return [samples, widened(_without_caches(output), job.precision)]


def _without_caches(output: Any) -> Any:
    """A Transformers decoder also returns an object that serves only its own next call."""
    if not isinstance(output, Mapping):
        return output
    caches = [name for name, value in output.items() if hasattr(value, "get_seq_length")]
    return rebuild(output, {**output, **dict.fromkeys(caches)}) if caches else output


class Prediction:
    def __init__(self) -> None:
        self.task: Task = _predict
        self._samples: list[int] = []
        self._outputs: list[Any] = []

    def add(self, result: Any) -> None:
        self._samples.append(result[0])
        self._outputs.append(result[1])

    def result(self) -> Any:
        return join_outputs(self._outputs, self._samples)


class BatchPrediction(Prediction):
    def result(self) -> list[Any]:
        return self._outputs


Collector = Evaluation | Prediction
