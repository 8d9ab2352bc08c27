"""SGD with momentum in one pass over memory, where that gives the very bits of torch's three."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_OTHER_PATHS = ("maximize", "foreach", "fused", "differentiable")


def fastest_step(optimizer: Optimizer) -> Callable[[], Any]:
    """`optimizer.step`, or a faster function with the same effect."""
    if (
        type(optimizer) is SGD
        and "step" not in vars(optimizer)
        # The kernel is serial, and torch's operators use every thread.
        and torch.get_num_threads() == 1
        and any(group["momentum"] for group in optimizer.param_groups)
        and _kernel_matches_torch()
    ):
        return functools.partial(_step, optimizer)
    return optimizer.step


def _step(optimizer: SGD) -> None:
    updates = _plain_updates(optimizer)
    if updates is None:
        optimizer.step()
        return
    kernel = _kernel()
    for parameter, arguments in updates:
        kernel(*arguments)
        torch.autograd.graph.increment_version(parameter)


def _plain_updates(optimizer: SGD) -> list[tuple[torch.Tensor, tuple[Any, ...]]] | None:
    """The kernel's arguments for each parameter; None if any part of the step needs torch."""
    if (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    ):
        return None
    updates = []
    for group in optimizer.param_groups:
        numbers = (-group["lr"], group["momentum"], 1 - group["dampening"], group["weight_decay"])
        if (
            not all(isinstance(number, int | float) for number in numbers)
            or not group["momentum"]
            or any(group.get(name) for name in _OTHER_PATHS)
        ):
            return None
        settings = np.array(numbers, np.float32)
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            velocity = optimizer.state[parameter].get("momentum_buffer")
            tensors = (parameter, parameter.grad, velocity)
            if not all(_is_plain(tensor, parameter) for tensor in tensors):
                return None
            flat = [tensor.detach().numpy().ravel("K") for tensor in tensors]
            updates.append((parameter, (*flat, settings, bool(group["nesterov"]))))
    return updates


def _is_plain(tensor: Any, parameter: torch.Tensor) -> bool:
    """Whether it is float32 in one piece of host memory, laid out like the parameter."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype is torch.float32
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last))
        and tensor.shape == parameter.shape
        and tensor.is_contiguous() == parameter.is_contiguous()
    )


@functools.cache
def _kernel() -> Any:
    # Imported late, as numba is slow to load.
    from paralleltrain.sync.kernels import momentum_step

    return momentum_step


@functools.cache
def _kernel_matches_torch() -> bool:
    """Whether torch rounds as the kernel does, which depends on its build and the processor."""
    generator = torch.Generator().manual_seed(0)
    # An odd length reaches both torch's vector code and its scalar remainder.
    start, *gradients = torch.randn(9, 255, generator=generator, dtype=torch.float32)
    results = []
    for step in (SGD.step, _step):
        parameter = start.clone().requires_grad_()
        optimizer = SGD([parameter], lr=0.3, momentum=0.9, dampening=0.1, weight_decay=0.01)
        for gradient in gradients:
            parameter.grad = gradient.clone()
            step(optimizer)
        results.append(parameter)
    return torch.equal(*results)
