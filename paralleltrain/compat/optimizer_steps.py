"""The hooks around an optimizer's step, and the operators behind `fused=True`."""

from typing import Any

import torch
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_STATE = ("exp_avg", "exp_avg_sq", "step")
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


def try_fused_step(optimizer: Optimizer, may_fuse: bool) -> bool:
    """SGD's or Adam's. Does nothing, and returns False, unless all is plain and has its state.

    Args:
        may_fuse: Also for groups that have not asked for it, though it rounds differently.
    """
    is_sgd, calls = type(optimizer) is SGD, []
    if hasattr(optimizer, "found_inf"):
        return False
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


def _fused_sgd(group: dict[str, Any], *tensors: Any) -> None:
    names = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")
    torch._fused_sgd_(*tensors, is_first_step=False, **{name: group[name] for name in names})


def _fused_adam(group: dict[str, Any], *tensors: Any) -> None:
    *others, counts = tensors
    options = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")}
    options["beta1"], options["beta2"] = group["betas"]
    step: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    torch._foreach_add_(counts, 1)
    step(*others, [], counts, amsgrad=False, **options)


def stages_of(scheduler: Any) -> list[tuple[Any, int]]:
    """The schedulers within a SequentialLR or a ChainedScheduler, each with its first step."""
    stages = getattr(scheduler, "_schedulers", ())
    starts = [0, *getattr(scheduler, "_milestones", [0] * len(stages))]
    return list(zip(stages, starts, strict=False))
