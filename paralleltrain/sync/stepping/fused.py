"""Adam with `fused=True`: torch's own operator, without the Python that leads to it."""

import torch
from torch.optim import Optimizer

_STATE = ("exp_avg", "exp_avg_sq", "step")


def try_fused_adam(optimizer: Optimizer) -> bool:
    """Does nothing, and returns False, unless it has one plain group on the CPU, with its state."""
    group, *others = optimizer.param_groups
    if others or not group["fused"] or group["amsgrad"] or hasattr(optimizer, "found_inf"):
        return False
    parameters, (first, second) = group["params"], group["betas"]
    gradients, states = (
        [each.grad for each in parameters],
        list(map(optimizer.state.get, parameters)),
    )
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
