"""TorchMetrics objects in a training step that workers share.

Each worker gives its own copy the whole batch, so all change alike. For the length of a fit their
states are buffers, which workers keep in step.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from paralleltrain.compat.modules import own_buffers
from paralleltrain.integrations.refusals import framework_class
from paralleltrain.integrations.sending import lending, needs_driver
from paralleltrain.job.steps import on_whole_batch


def metrics_in(module: nn.Module) -> tuple[str, ...]:
    named = module.named_modules()
    return tuple(path for path, each in named if framework_class(each, "Metric", ["torchmetrics"]))


@contextlib.contextmanager
def states_as_buffers(metrics: Sequence[Any]) -> Iterator[None]:
    """Not for good, as DDP would overwrite each rank's with the first's."""
    states = [
        (metric, name)
        for metric in metrics
        for name in metric.metric_state
        if torch.is_tensor(vars(metric).get(name))
    ]
    for metric, name in states:
        metric.register_buffer(name, vars(metric).pop(name), persistent=False)
    try:
        yield
    finally:
        for metric, name in states:
            value = own_buffers(metric)[name]
            delattr(metric, name)
            setattr(metric, name, value)


@contextlib.contextmanager
def seeing_whole_batches(metrics: Sequence[Any], is_exact: bool) -> Iterator[None]:
    """Around a training step."""
    call = _call if is_exact else _refuse
    with contextlib.ExitStack() as stack:
        for each in metrics:
            methods = {n: functools.partial(call, getattr(each, n)) for n in ("forward", "update")}
            stack.enter_context(lending(each, methods))
        try:
            yield
        finally:
            drop_caches(metrics)


def drop_caches(metrics: Sequence[Any]) -> None:
    """Workers would take them for changes that they cannot keep."""
    for each in metrics:
        vars(each).update(_computed=None, _forward_cache=None)


def value_of_batch(metric: Any) -> Any:
    """What its last call has returned; None if it has only been updated."""
    return vars(metric).get("_forward_cache")


def _refuse(*_: Any, **__: Any) -> None:
    """Each worker would count only its own batches."""
    needs_driver("updates a TorchMetrics object", "Log a mean over the batch instead.")


def _call(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    def call(*values: Any) -> Any:
        named = dict(zip(options, values[len(arguments) :], strict=True))
        return method(*values[: len(arguments)], **named)

    return on_whole_batch(call, *arguments, *options.values())
