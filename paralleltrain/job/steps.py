"""Giving a batch to the model, whatever its form, and reading what comes back."""

import contextlib
import functools
import inspect
import math
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer
from torch.overrides import handle_torch_function, has_torch_function

from paralleltrain.checks import describe
from paralleltrain.compat.compiled import original_of
from paralleltrain.errors import DataError
from paralleltrain.input.batches import is_numeric_array, map_leaves, tensor_of, to_device
from paralleltrain.job.job import Job
from paralleltrain.job.losses.reduction import Source, Term, count_in, mean_over
from paralleltrain.metrics import targets
from paralleltrain.metrics.functions import check_metric_name
from paralleltrain.metrics.late import later, now, read_later, together
from paralleltrain.serialization.records import record_fields

_FORMS = "(inputs, target), (input1, input2, target), a mapping, or a dataclass or named tuple"
#: A parameter of `forward` that has one of these names takes the target, though it is optional.
_TARGET_NAMES = ("labels", "label", "targets", "target", "y")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class StepResult:
    """What a `train_step`, an `eval_step` or a `loss` reports about its batch.

    Attributes:
        loss: The batch's mean loss.
        weight: What the batch counts for in averages. By default, what its loss is a mean over.
        metrics: Other means over the batch, by name.
    """

    loss: torch.Tensor | float
    weight: torch.Tensor | float | None = None
    metrics: Mapping[str, torch.Tensor | float] | None = None


class LossContext(NamedTuple):
    """What a `loss_step` is told of its step. It gets None if its batch is only tried out."""

    optimizer: Any
    #: What the whole batch counts for, and all the step's batches together.
    weight: float
    total_weight: float
    batches: int
    is_first: bool


def on_whole_batch(function: Callable[..., Any], *values: Any) -> Any:
    """Call it with all workers' rows of the tensors among these. Those then have no gradient."""
    if has_torch_function(values):
        return handle_torch_function(on_whole_batch, values, function, *values)
    return function(*values)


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
    if _is_sequence(batch):
        return forward(job, batch, "predict_step", needs_target=False)[0]
    _check_callable(job, "predict_step")
    return _call(job, batch)


def forward(job: Job, batch: Any, step: str, needs_target: bool = True) -> tuple[Any, Any]:
    """The model's output and the batch's target. `step` names the way out of a wrong form.

    Args:
        needs_target: If not, a model gets a sequence's last part only if it requires that.
    """
    if job.loss_step is not None and step == "train_step":
        return job.loss_step(job.model, batch, None), None
    _check_callable(job, step)
    is_pair = type(batch) is list and len(batch) == 2 and needs_target and job.loss is not None
    if is_pair and type(batch[0]) is type(batch[1]) is torch.Tensor:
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
    if not _is_sequence(batch) or len(batch) < 1 + (needs_target and job.loss is not None):
        raise _wrong_form(batch, step)
    return _forward_sequence(job, batch, step, needs_target)


def _forward_sequence(job: Job, batch: Any, step: str, needs_target: bool) -> tuple[Any, Any]:
    """Its last part is the target. With no loss set, a model that takes the target gets it."""
    if len(batch) == 1:
        return _call(job, batch[0]), None
    *inputs, target = (_tensors(each, job) for each in batch)
    if len(inputs) == 1 and _is_sequence(inputs[0]):
        inputs = list(inputs[0])
    method = original_of(job.model).forward
    required, most, names = _parameters_of(getattr(method, "__func__", None))
    if len(batch) > 2 and len(inputs) > most:
        raise _wrong_form(batch, step)
    if required == len(inputs) + 1 and (job.loss is None or not needs_target):
        return job.model(*inputs, target), target
    name = next((each for each in names[len(inputs) :] if each in _TARGET_NAMES), None)
    if name and job.loss is None and needs_target:
        return job.model(*inputs, **{name: target}), target
    return job.model(*inputs), target


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) and not isinstance(value, PackedSequence)


@functools.lru_cache(64)
def _parameters_of(forward: Any) -> tuple[int, float, list[str]]:
    """How many positional arguments a method requires and takes, and its parameters' names."""
    if not isinstance(forward, types.FunctionType):
        return 0, math.inf, []
    _, *parameters = inspect.signature(forward).parameters.values()
    positional = [each for each in parameters if each.kind in _POSITIONAL]
    takes_any = not parameters or any(each.kind is each.VAR_POSITIONAL for each in parameters)
    required = sum(each.default is each.empty for each in positional)
    return required, math.inf if takes_any else len(positional), [p.name for p in parameters]


def loss_of(job: Job, output: Any, target: Any, step: str) -> Any:
    if job.loss_step is not None and step == "train_step":
        return output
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


def measured(result: Any) -> tuple[Any, Any]:
    """What a loss returned: the loss itself, and the numbers to record, that one included.

    Here and below, numbers that lie on a device are `Late`, and so is what holds them.
    """
    if type(result) is torch.Tensor and result.is_cpu and not result.ndim:
        return result, {"loss": float(result.item())}
    if not isinstance(result, StepResult):
        return result, together({"loss": _loss_value(result)})
    if result.weight is not None:
        raise ValueError("A loss's StepResult cannot have a weight. Set batch_weight(f) instead.")
    return result.loss, together({"loss": _loss_value(result.loss), **_means_in(result)})


def _means_in(result: StepResult) -> dict[str, Any]:
    metrics = result.metrics or {}
    for name in metrics:
        check_metric_name(name)
    return {name: as_number(value, f"The metric {name!r}") for name, value in metrics.items()}


def own_loss(output: Any) -> Any:
    """The loss that a model computed itself, or None."""
    if isinstance(output, Mapping):
        return output.get("loss")
    if type(output) in (tuple, list):
        # Of several numbers, only the first part of the output is known to be the loss.
        numbers = [each for each in output if _is_scalar(each) and each.is_floating_point()]
        if len(numbers) == 1:
            return numbers[0]
        output = output[0] if output else None
    if isinstance(output, torch.Tensor):
        return output if output.dim() == 0 else None
    return getattr(output, "loss", None)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() == 0


def weight_of(job: Job, batch: Any, samples: int, on_host: Any = None) -> float:
    """What a batch counts for, as far as that is known before its loss.

    Args:
        on_host: The batch from before it went to a device, which can be read without a wait.
    """
    if batch is None:
        return 0
    if job.batch_weight is None:
        return samples
    if on_host is not None:
        with contextlib.suppress(RuntimeError):  # It may use a tensor on the device.
            return weight_of(job, on_host, samples)
    return now(_as_weight(job.batch_weight(batch), "batch_weight's result"))


def counted(job: Job, reduction: Term | None, weight: float) -> Any:
    """What a batch of that `weight_of` counts for, now that its loss is known."""
    return weight if job.batch_weight is not None else later(count_in, reduction, weight)


def reduction_by_labels(job: Job, target: Any) -> Term | None:
    """For a model's own loss that cannot be looked into, as it is compiled or one fused kernel."""
    if job.loss is not None or not torch.is_tensor(target) or target.dtype is not torch.int64:
        return None
    if target.ndim > 1 and targets.is_causal(job.model):
        target = target[..., 1:]
    return mean_over(Source.CLASS_LOSS, (target != targets.IGNORED_LABEL).sum(), target.numel())


def reported(result: Any, step: str) -> tuple[Any, Any]:
    """What a user's step returned: its loss and metrics, and its weight if it gave one."""
    if result is None:
        return {}, None
    if not isinstance(result, StepResult):
        fix = " Return the mean loss, a StepResult, or None for a batch that it skips."
        return together({"loss": as_number(result, f"{step}'s result", fix)}), None
    weight = None if result.weight is None else _as_weight(result.weight, "StepResult.weight")
    means = _means_in(result)
    return together({"loss": as_number(result.loss, "StepResult.loss"), **means}), weight


def _loss_value(loss: Any) -> Any:
    return as_number(loss, "The loss", ' Take its mean, as reduction="mean" does.')


def as_number(value: Any, what: str, fix: str = "") -> Any:
    if isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1:
        if type(value) is torch.Tensor and not value.is_cpu:
            return later(float, read_later(value.detach().reshape(())))
        return float(value.item())
    if isinstance(value, int | float | np.number):
        return float(value)
    raise TypeError(f"{what} must be one number, but is {describe(value)}.{fix}")


def _as_weight(value: Any, what: str) -> Any:
    return later(_checked_weight, as_number(value, what), what)


def _checked_weight(weight: float, what: str) -> float:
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
    return job.model(*inputs) if _is_sequence(inputs) else job.model(inputs)


def _tensors(value: Any, job: Job) -> Any:
    if isinstance(value, torch.Tensor):
        return value

    def convert(leaf: Any) -> Any:
        return to_device(tensor_of(leaf), job.device) if is_numeric_array(leaf) else leaf

    return map_leaves(convert, value)


def _wrong_form(batch: Any, step: str) -> DataError:
    return DataError(
        f"A batch must be {_FORMS}, with the inputs that the model takes, but this one is "
        f"{describe(batch)}. "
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
