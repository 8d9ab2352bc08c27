"""Giving lazy layers their shapes in the driver, so that all replicas start from the same ones."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paralleltrain.compat.modules import own_buffers
from paralleltrain.errors import DataError
from paralleltrain.input.batches import count_samples, to_device
from paralleltrain.input.cursor import Cursor, no_batches
from paralleltrain.input.seeds import PrivateRandom
from paralleltrain.job import steps
from paralleltrain.job.job import Job
from paralleltrain.job.tasks import Task
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.state.train_state import TrainState


class _AllShaped(BaseException):
    """Ends the rehearsal, also through a step that catches exceptions."""


def unshaped(job: Job) -> list[str]:
    """The names of the tensors that have no shape yet."""
    return [
        name
        for root in job.modules()
        for name, tensor in (*root.named_parameters(), *root.named_buffers())
        if nn.parameter.is_lazy(tensor)
    ]


def shape_for(
    state: TrainState, cursor: Cursor, first_batch: Callable[[], Any], task: Task | None
) -> None:
    """Shape any lazy layers by the pass's next batch, which `first_batch` leaves in it."""
    if not unshaped(state.job):
        return
    try:
        batch = first_batch()
    except DataError:
        state.passes.after_failure(cursor, None)
        raise
    if batch is None:
        state.passes.discard(cursor)
        raise no_batches(cursor)
    with PrivateRandom(cursor.seed_at(-1)):
        shape_layers(state.job, state.optimizer, batch, task)


def shape_layers(job: Job, optimizer: Any, batch: Any, task: Task | None) -> None:
    """Rehearse the task, or a training step, up to the last lazy layer. Only the shapes stay."""
    with _leaving_no_trace(job, optimizers_in(optimizer)), contextlib.suppress(_AllShaped):
        try:
            _rehearse(job, optimizer, to_device(batch, job.device), task)
        except DataError:
            raise
        except Exception as error:
            raise DataError(
                "Giving the first batch to the model, to shape its lazy layers, raised "
                f"{type(error).__name__}: {error}"
            ) from error
    if names := unshaped(job):
        raise DataError(
            f"{names[0]} belongs to a lazy layer that the first batch did not reach, so it has no "
            "shape. Call that layer once yourself."
        )


def _rehearse(job: Job, optimizer: Any, batch: Any, task: Task | None) -> None:
    if task is not None or not job.model.training:
        job.model.train(task is None)
    with torch.set_grad_enabled(task is None):
        if task is None and job.transform_batch is not None:
            batch = to_device(job.transform_batch(batch), job.device)
        if task is not None:
            task(job, batch, count_samples(batch))
        elif job.train_step is not None:
            job.train_step(job.model, batch, optimizer)
        else:
            steps.loss_of(job, *steps.forward(job, batch, "train_step"), "train_step")


@contextlib.contextmanager
def _leaving_no_trace(job: Job, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    modules = list(nn.ModuleList(job.modules()).modules())
    kept: dict[tuple[nn.Module, str], tuple[torch.Tensor, torch.Tensor]] = {}

    def keep_buffers(module: nn.Module) -> None:
        for name, buffer in own_buffers(module).items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                kept.setdefault((module, name), (buffer, buffer.detach().clone()))

    def before_forward(module: nn.Module, _: Any) -> None:
        keep_buffers(module)
        if not unshaped(job):
            raise _AllShaped

    modes = [module.training for module in modules]
    gradients = [(each, each.grad) for each in job.parameters() if not nn.parameter.is_lazy(each)]
    with contextlib.ExitStack() as undo:
        for module in modules:
            keep_buffers(module)
            if isinstance(module, nn.modules.lazy.LazyModuleMixin):
                undo.enter_context(module.register_forward_pre_hook(before_forward))
        for optimizer in optimizers:
            undo.enter_context(steps.step_replaced(optimizer, _no_step))
        for parameter, _ in gradients:
            parameter.grad = None
        try:
            yield
        finally:
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode
            for (module, name), (buffer, value) in kept.items():
                own_buffers(module)[name] = buffer
                if not torch.equal(buffer, value):
                    buffer.data = value
            nn.ModuleList(job.modules()).zero_grad()
            for parameter, gradient in gradients:
                parameter.grad = gradient


def _no_step(_: Optimizer, closure: Any = None, **__: Any) -> Any:
    return closure and closure()
