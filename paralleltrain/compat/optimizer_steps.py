"""The hooks around an optimizer's step, and the operator behind Adam's `fused=True`."""

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_STATE = ("exp_avg", "exp_avg_sq", "step")
#: What the first call of an optimizer's `step` imports, which takes seconds.
SLOW_IMPORTS = ["torch._dynamo"]
#: Schedulers warn unless they find this attribute set on their optimizer.
HAS_STEPPED = "_opt_called"


def takes_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that never ran `Optimizer.__init__` does not."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def has_pre_hooks(optimizer: Optimizer) -> bool:
    """Of its own."""
    return bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Before or after its step, whether its own or those of all optimizers."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def try_fused_adam(optimizer: Optimizer) -> bool:
    """Does nothing, and returns False, unless it has one plain group on the CPU, with its state."""
    group, *others = optimizer.param_groups
    if others or not group["fused"] or group["amsgrad"] or hasattr(optimizer, "found_inf"):
        return False
    parameters, (first, second) = group["params"], group["betas"]
    gradients = [each.grad for each in parameters]
    states = list(map(optimizer.state.get, parameters))
    if not all(states) or not all(type(each) is float for each in (group["lr"], first, second)):
        return False
    for each in gradients:
        if each is None or each.dtype is not torch.float32 or not each.is_cpu or each.is_sparse:
            return False
    means, squares, counts = ([state[name] for state in states if state] for name in _STATE)
    step = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    with torch.no_grad():
        torch._foreach_add_(counts, 1)
        step(
            *(parameters, gradients, means, squares, [], counts),
            lr=group["lr"],
            beta1=first,
            beta2=second,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=group["maximize"],
        )
    return True
