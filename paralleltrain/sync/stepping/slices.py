"""SGD and Adam on a slice of flat weights, in a way that another process can take over."""

from collections.abc import Mapping
from typing import Any

from torch.optim import SGD, Adam, AdamW, Optimizer

from paralleltrain.compat.optimizer_steps import has_step_hooks

#: The columns of a step's table, which has a row for each parameter. FIRST and SECOND are Adam's
#: betas, or SGD's momentum and dampening. VARIANT is Nesterov's momentum, or decoupled decay.
KIND, RATE, DECAY, FIRST, SECOND, EPSILON, VARIANT, SIGN, SCALE, COUNT = range(10)
#: The new weights' share in their moving average; 0 if there is none.
EMA_SHARE = 10
COLUMNS = 11
#: The kinds of update.
SKIP, PLAIN, MOMENTUM, ADAM = range(4)
#: The state that each keeps for every weight, under torch's names.
MOMENTS = {PLAIN: (), MOMENTUM: ("momentum_buffer",), ADAM: ("exp_avg", "exp_avg_sq")}
#: Weights that are stepped at a time. They and their moments stay in the first-level cache.
BLOCK = 1024


def settings_row(optimizer: Optimizer, group: Mapping[str, Any]) -> list[float] | None:
    """A group's columns up to SIGN; None if only torch can take its step."""
    if type(optimizer) not in (SGD, Adam, AdamW) or has_step_hooks(optimizer):
        return None
    if any(map(group.get, ("amsgrad", "differentiable", "capturable"))):
        return None
    if type(optimizer) is SGD:
        kind = MOMENTUM if group["momentum"] else PLAIN
        own = group["momentum"], group["dampening"], 0, group["nesterov"]
    else:
        kind, own = ADAM, (*group["betas"], group["eps"], group["decoupled_weight_decay"])
    sign = -1 if group["maximize"] else 1
    return list(map(float, (kind, group["lr"], group["weight_decay"], *own, sign)))
