"""The hooks around an optimizer's step, and the operators behind `fused=True`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import (
    _get_scalar_dtype,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

_STATE = ("exp_avg", "exp_avg_sq", "step")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
#: What the first call of an optimizer's `step` imports, which takes seconds.
SLOW_IMPORTS = ["torch._dynamo"]
#: Schedulers warn unless they find this attribute set on their optimizer.
HAS_STEPPED = "_opt_called"
#: And this one on its `step`, as a sign that the step sets the former.
NOTES_STEPS = "_wrapped_by_lr_sched"
#: What torch, a scheduler or a GradScaler keeps in an optimizer's `__dict__`.
BASE_ATTRIBUTES = frozenset(
    (
        *("defaults", "state", "param_groups", "step", "grad_scale", "found_inf", HAS_STEPPED),
        *("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks", "_zero_grad_profile_name"),
        *("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks"),
        *("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks"),
        "_warned_capturable_if_run_uncaptured",
    )
)


def step_hooks(optimizer: Optimizer) -> list[Any]:
    """Its own."""
    names = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
    return [hook for name in names for hook in vars(optimizer).get(name, {}).values()]


def takes_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that never ran `Optimizer.__init__` does not."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def has_own_step(optimizer: Optimizer) -> bool:
    """Whether the instance has one, other than the wrapper by which a scheduler notes calls."""
    step = vars(optimizer).get("step")
    if hasattr(step, NOTES_STEPS):
        return getattr(step, "__wrapped__", None) is not type(optimizer).step
    return step is not None


def has_pre_hooks(optimizer: Optimizer) -> bool:
    """Of its own."""
    return bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Before or after its step, whether its own or those of all optimizers."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def is_fusable(optimizer: Optimizer) -> bool:
    """Whether `try_fused_step` may take the place of its `step`, for as long as it has no hooks."""
    is_plain = type(optimizer) in (SGD, Adam, AdamW) and not has_own_step(optimizer)
    return is_plain and not optimizer.defaults.get("differentiable")


def fused_where_possible(optimizer: Optimizer) -> Callable[..., Any]:
    """Its `step`. Unfused, Adam's takes as much device memory again as the weights."""
    own = optimizer.step

    def step(*arguments: Any, **options: Any) -> Any:
        if arguments or options or has_step_hooks(optimizer) or not try_fused_step(optimizer, True):
            return own(*arguments, **options)
        return None

    return step if is_fusable(optimizer) else own


class Skip(NamedTuple):
    """Has the device leave a step out if `flag`, a float32 number on it, is 1."""

    flag: torch.Tensor
    #: Gets the counts of steps that lie on the host, as those go up in any case.
    counts: list[torch.Tensor]


def try_fused_step(optimizer: Optimizer, may_fuse: bool, skip: Skip | None = None) -> bool:
    """SGD's or Adam's. Does nothing, and returns False, unless all is plain and has its state.

    Args:
        may_fuse: Also for groups that have not asked for it, though it rounds differently.
    """
    is_sgd, calls = type(optimizer) is SGD, []
    if hasattr(optimizer, "found_inf"):
        return False
    first = next((group["params"][0] for group in optimizer.param_groups if group["params"]), None)
    if first is not None and (skip is not None or not first.is_cpu):
        return _try_on_device(optimizer, first.device, may_fuse, skip)
    for group in optimizer.param_groups:
        is_wanted = group["fused"] or (may_fuse and group["fused"] is None)
        if not is_wanted or group.get("amsgrad") or (is_sgd and not group["momentum"]):
            return False
        parameters = [each for each in group["params"] if each.grad is not None]
        tensors = _tensors_of(parameters, optimizer, ("momentum_buffer",) if is_sgd else _STATE)
        if tensors is None or not all(
            type(n) is float for n in (group["lr"], *group.get("betas", ()))
        ):
            return False
        calls += [(group, tensors)] if parameters else []
    with torch.no_grad():
        for group, tensors in calls:
            (_fused_sgd if is_sgd else _fused_adam)(group, *tensors)
    return True


def _tensors_of(parameters: list[Any], optimizer: Optimizer, names: tuple[str, ...]) -> Any:
    """The parameters, their gradients and each of their states, if the operators suit them all."""
    rows = []
    for each in parameters:
        state, gradient = optimizer.state.get(each, {}), each.grad
        row = [each, gradient, *map(state.get, names)]
        is_plain = type(each) is torch.nn.Parameter and each.is_cpu and not gradient.is_sparse
        if not is_plain or each.dtype is not torch.float32 or row[2] is None:
            return None
        # The operators go through memory in order, whatever the strides.
        strides = each.stride()
        if gradient.stride() != strides or row[2].stride() != strides:
            return None
        if not (each.is_contiguous() or each.is_contiguous(memory_format=torch.channels_last)):
            return None
        rows.append(row)
    return list(zip(*rows, strict=True))


def _try_on_device(
    optimizer: Optimizer, device: torch.device, may_fuse: bool, skip: Skip | None
) -> bool:
    """The host does not wait, and the state stays as the optimizer's own step would have it."""
    calls = []
    if device.type not in _get_fused_kernels_supported_devices() or device.type == "cpu":
        return False
    for group in optimizer.param_groups:
        is_wanted = group["fused"] or (may_fuse and group["fused"] is None)
        are_numbers = all(
            isinstance(n, int | float) for n in (group["lr"], *group.get("betas", ()))
        )
        if not (is_wanted and are_numbers) or group.get("amsgrad"):
            return False
        by_dtype = defaultdict(list)
        for each in (each for each in group["params"] if each.grad is not None):
            if (row := _row_on(device, each, optimizer, group)) is None:
                return False
            by_dtype[each.dtype].append(row)
        calls += [(group, list(zip(*rows, strict=True))) for rows in by_dtype.values()]
    options = {} if skip is None else {"found_inf": skip.flag}
    for number, (group, tensors) in enumerate(calls):
        try:
            with torch.no_grad():
                if type(optimizer) is SGD:
                    _fused_sgd(group, *tensors, *[()] * (3 - len(tensors)), **options)
                else:
                    _adam_on_device(group, tensors, skip, options)
        except NotImplementedError:  # By a device from outside of torch.
            if number:
                raise
            return False
    return True


def _row_on(device: torch.device, weight: Any, optimizer: Optimizer, group: dict[str, Any]) -> Any:
    """The weight, its gradient and its state, if the operators suit them."""
    is_plain = type(weight) is torch.nn.Parameter and weight.dtype in _FLOATS
    if not is_plain or weight.device != device or weight.grad.layout is not torch.strided:
        return None
    names: tuple[str, ...] = _STATE
    if type(optimizer) is SGD:
        names = ("momentum_buffer",) if group["momentum"] else ()
    elif not (optimizer.state.get(weight) or group["fused"] or group["capturable"]):
        # The optimizer's own first step would take as much memory again as the weights.
        moments = {name: torch.zeros_like(weight) for name in _STATE[:2]}
        count = torch.zeros((), dtype=_get_scalar_dtype(), device="cpu")
        optimizer.state[weight] = {"step": count, **moments}
    row = [weight, weight.grad, *map(optimizer.state.get(weight, {}).get, names)]
    if any(each is None for each in row):
        return None
    form = weight.stride(), weight.dtype, device
    is_alike = all((each.stride(), each.dtype, each.device) == form for each in row[1:4])
    has_no_gaps = weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)
    return row if is_alike and has_no_gaps and isinstance(row[-1], torch.Tensor) else None


def _adam_on_device(
    group: dict[str, Any], tensors: list[Any], skip: Skip | None, options: dict[str, Any]
) -> None:
    *others, counts = tensors
    on_host = [each for each in counts if each.is_cpu]
    on_device = [each for each in counts if not each.is_cpu]
    values, device = torch.stack(on_host).tolist() if on_host else [], others[0][0].device
    made = {n: torch.full((), n + 1, dtype=torch.float32, device=device) for n in set(values)}
    from_host = (made[each] for each in values)
    from_device = iter(torch._foreach_add(on_device, 1) if on_device else ())
    given = [next(from_host) if each.is_cpu else next(from_device).float() for each in counts]
    _call_adam(group, *others, [], given, **options)
    if on_host:
        torch._foreach_add_(on_host, 1)
    if on_device:
        torch._foreach_add_(on_device, 1)
    if skip is not None:
        skip.counts.extend(on_host)
        if on_device:
            torch._foreach_sub_(on_device, [skip.flag] * len(on_device))


def _fused_sgd(group: dict[str, Any], *tensors: Any, **options: Any) -> None:
    names = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")
    options |= {name: group[name] for name in names}
    torch._fused_sgd_(*tensors, is_first_step=False, **options)


def _fused_adam(group: dict[str, Any], *tensors: Any) -> None:
    *others, counts = tensors
    torch._foreach_add_(counts, 1)
    _call_adam(group, *others, [], counts)


def _call_adam(group: dict[str, Any], *tensors: Any, **options: Any) -> None:
    options |= {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")}
    options["beta1"], options["beta2"] = group["betas"]
    step: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    step(*tensors, amsgrad=False, **options)


def stages_of(scheduler: Any) -> list[tuple[Any, int]]:
    """The schedulers within a SequentialLR or a ChainedScheduler, each with its first step."""
    stages = getattr(scheduler, "_schedulers", ())
    starts = [0, *getattr(scheduler, "_milestones", [0] * len(stages))]
    return list(zip(stages, starts, strict=False))
