"""Giving a batch to the model, whatever its form, and reading what comes back."""

import contextlib
import inspect
import math
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer

from paralleltrain.checks import describe
from paralleltrain.errors import DataError
from paralleltrain.input.batches import is_numeric_array, map_leaves, tensor_of, to_device
from paralleltrain.job.job import Job
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.metrics.functions import check_metric_name
from paralleltrain.serialization.records import record_fields

_FORMS = "(inputs, target), ((input1, input2), target), a mapping, or a dataclass or named tuple"


@dataclass(frozen=True)
class StepResult:
    """What a `train_step`, an `eval_step` or a `loss` reports about its batch.

    Attributes:
        loss: The batch's mean loss.
        weight: What the batch counts for in averages. By default, its `batch_weight`.
        metrics: Other means over the batch, by name.
    """

    loss: torch.Tensor | float
    weight: torch.Tensor | float | None = None
    metrics: Mapping[str, torch.Tensor | float] | None = None


def predict_on(job: Job, batch: Any) -> Any:
    if job.predict_step is not None:
        return job.predict_step(job.model, batch)
    if is_dataclass(batch) and not isinstance(batch, Mapping):
        # It may be the model's one input, or hold inputs and a target. Only trying can tell.
        with contextlib.suppress(TypeError, AttributeError):
            return _call(job, batch)
    batch = _as_standard(batch, job)
    if isinstance(batch, Mapping):
        return forward(job, batch, "predict_step", needs_target=False)[0]
    if isinstance(batch, list | tuple) and not isinstance(batch, PackedSequence):
        if len(batch) not in (1, 2):
            raise _wrong_form(batch, "predict_step")
        batch = batch[0]
    _check_callable(job, "predict_step")
    return _call(job, batch)


def forward(job: Job, batch: Any, step: str, needs_target: bool = True) -> tuple[Any, Any]:
    """The model's output and the batch's target. `step` names the way out of a wrong form."""
    _check_callable(job, step)
    if type(batch) is list and len(batch) == 2 and type(batch[0]) is type(batch[1]) is torch.Tensor:
        return job.model(batch[0]), batch[1]  # The usual case, without the slow tests below.
    batch = _as_standard(batch, job)
    if isinstance(batch, Mapping):
        inputs = {name: _tensors(value, job) for name, value in batch.items()}
        if job.loss is None:
            return job.model(**inputs), inputs.get("labels")
        if needs_target and "labels" not in inputs:
            raise DataError(
                f"The batch is {describe(batch)}, with no 'labels' entry to give to the loss. "
                f"Name the target 'labels', make batches (inputs, target), or set {step}(f)."
            )
        target = inputs.pop("labels", None)
        return job.model(**inputs), target
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise _wrong_form(batch, step)
    return _call(job, batch[0]), _tensors(batch[1], job)


def loss_of(job: Job, output: Any, target: Any, step: str) -> Any:
    if job.loss is not None:
        try:
            return job.loss(output, target)
        except TypeError as error:
            if not hasattr(output, "logits"):
                raise
            raise TypeError(
                f"{error}. The loss gets the model's whole output: have it read output.logits, or "
                "set no loss, so that the model's own is used."
            ) from error
    if (loss := own_loss(output)) is None:
        fix = "Name the batch's target 'labels', or set" if target is None else "Set"
        raise DataError(
            f"No loss is set, and the model's output, {describe(output)}, has no 'loss' of its "
            f"own. {fix} loss(f) or {step}(f) on the Builder."
        )
    return loss


def measured(result: Any) -> tuple[Any, dict[str, float]]:
    """What a loss returned: the loss itself, and the numbers to record, that one included."""
    if not isinstance(result, StepResult):
        return result, {"loss": loss_value(result)}
    if result.weight is not None:
        raise ValueError("A loss's StepResult cannot have a weight. Set batch_weight(f) instead.")
    return result.loss, {"loss": loss_value(result.loss), **_means_in(result)}


def _means_in(result: StepResult) -> dict[str, float]:
    metrics = result.metrics or {}
    for name in metrics:
        check_metric_name(name)
    return {name: as_number(value, f"The metric {name!r}") for name, value in metrics.items()}


def own_loss(output: Any) -> Any:
    """The loss that a model computed itself, or None."""
    if isinstance(output, Mapping):
        return output.get("loss")
    if type(output) in (tuple, list) and output:
        output = output[0]
    if isinstance(output, torch.Tensor):
        return output if output.dim() == 0 else None
    return getattr(output, "loss", None)


def weight_of(job: Job, batch: Any, samples: int) -> float:
    if job.batch_weight is None:
        return samples
    return _as_weight(job.batch_weight(batch), "batch_weight's result")


def record(result: Any, step: str, weight: float, totals: MetricAccumulator) -> float:
    """Add what a user's step returned to the totals, and return the weight that it had."""
    means, own_weight = reported(result, step)
    weight = weight if own_weight is None else own_weight
    totals.record_means(means, weight)
    return weight


def reported(result: Any, step: str) -> tuple[dict[str, float], float | None]:
    """What a user's step returned: its loss and metrics, and its weight if it gave one."""
    if not isinstance(result, StepResult):
        fix = " Return the mean loss, or a StepResult."
        return {"loss": as_number(result, f"{step}'s result", fix)}, None
    weight = None if result.weight is None else _as_weight(result.weight, "StepResult.weight")
    means = _means_in(result)
    return {"loss": as_number(result.loss, "StepResult.loss"), **means}, weight


def loss_value(loss: Any) -> float:
    if type(loss) is torch.Tensor and not loss.ndim:
        return float(loss.item())
    return as_number(loss, "The loss", ' Take its mean, as reduction="mean" does.')


def as_number(value: Any, what: str, fix: str = "") -> float:
    if isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1:
        return float(value.item())
    if isinstance(value, int | float | np.number):
        return float(value)
    raise TypeError(f"{what} must be one number, but is {describe(value)}.{fix}")


def _as_weight(value: Any, what: str) -> float:
    weight = as_number(value, what)
    if not 0 <= weight < math.inf:
        raise ValueError(f"{what} must be finite and not negative, but is {weight}.")
    return weight


def _as_standard(batch: Any, job: Job) -> Any:
    """A dataclass or named tuple as (inputs, target), or as a mapping of its fields."""
    if type(batch) in (list, tuple) or isinstance(batch, Mapping | PackedSequence):
        return batch
    fields = record_fields(batch)
    if fields is None or (isinstance(batch, tuple) and len(fields) <= 2):
        return batch
    if len(fields) <= 2 and job.loss is not None:
        return tuple(fields[name] for name in sorted(fields, key="labels".__eq__))
    inputs = fields.keys() - ({"labels"} if job.loss is not None else set())
    try:
        inspect.signature(job.model.forward).bind(**dict.fromkeys(inputs))
    except TypeError:
        if job.loss is None or "labels" in fields:
            return (batch,), fields.get("labels")
    return fields


def _check_callable(job: Job, step: str) -> None:
    if type(job.model).forward is nn.Module.forward and "forward" not in vars(job.model):
        raise DataError(
            f"The model, a {type(job.model).__name__}, has no forward method to give a batch to. "
            f"Set {step}(f) on the Builder."
        )


def _call(job: Job, inputs: Any) -> Any:
    inputs = _tensors(inputs, job)
    if isinstance(inputs, list | tuple) and not isinstance(inputs, PackedSequence):
        return job.model(*inputs)
    return job.model(inputs)


def _tensors(value: Any, job: Job) -> Any:
    if isinstance(value, torch.Tensor):
        return value

    def convert(leaf: Any) -> Any:
        return to_device(tensor_of(leaf), job.device) if is_numeric_array(leaf) else leaf

    return map_leaves(convert, value)


def _wrong_form(batch: Any, step: str) -> DataError:
    return DataError(
        f"A batch must be {_FORMS}, but this one is {describe(batch)}. "
        f"Change what the data yields (one batch alone is [(inputs, target)]), or set {step}(f) "
        "to handle this form."
    )


@contextlib.contextmanager
def step_replaced(optimizer: Optimizer, step: Callable[..., Any]) -> Iterator[None]:
    """Make `step` this optimizer's method for a while."""
    own = vars(optimizer).get("step")  # A scheduler installs one.
    vars(optimizer)["step"] = types.MethodType(step, optimizer)
    try:
        yield
    finally:
        del vars(optimizer)["step"]
        if own is not None:
            vars(optimizer)["step"] = own
