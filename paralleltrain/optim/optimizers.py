"""FTRL and lazy Adam, for dense and sparse gradients alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from paralleltrain import checks
from paralleltrain.optim.updates import ROW_UPDATES, RowUpdate, plain_settings


class _RowOptimizer(Optimizer):
    """A sparse gradient steps the rows that it names, once its duplicates are summed."""

    _update: RowUpdate

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the closure's loss if there is one."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            settings = plain_settings(group)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step_one(parameter, parameter.grad, settings)
        return loss

    def _step_one(
        self, parameter: torch.Tensor, gradient: torch.Tensor, settings: dict[str, Any]
    ) -> None:
        if parameter.is_complex() or (gradient.is_sparse and gradient.sparse_dim() != 1):
            raise ValueError(
                f"{type(self).__name__} takes real gradients that are dense, or sparse by rows as "
                "an embedding's are. Give this parameter to another optimizer."
            )
        state = self.state[parameter]
        if not state:
            state["step"] = 0
            for name, value in self._update.initial_values(settings).items():
                state[name] = torch.full_like(parameter, value)
        state["step"] += 1
        settings["step"] = state["step"]
        whole = [parameter, *(state[name] for name in self._update.state)]
        if not gradient.is_sparse:
            return self._update.apply(whole, gradient, settings)
        gradient = gradient.coalesce()
        ids = gradient.indices()[0]
        rows = [each.index_select(0, ids) for each in whole]
        self._update.apply(rows, gradient.values(), settings)
        for each, changed in zip(whole, rows, strict=True):
            each.index_copy_(0, ids, changed)


class FTRL(_RowOptimizer):
    """FTRL-Proximal (McMahan et al., 2013), whose L1 term makes weights exactly zero.

    With the gradient g, the accumulator n and the linear term z, a step is:

        z += g - w * (sqrt(n + g * g) - sqrt(n)) / lr
        n += g * g
        w = 0 if abs(z) <= l1 else (sign(z) * l1 - z) / (sqrt(n) / lr + 2 * l2)

    So a weight's first step all but forgets its initial value, which suits linear models.
    """

    _update = ROW_UPDATES["FTRL"]

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        l1: float = 0.0,
        l2: float = 0.0,
        initial_accumulator_value: float = 0.1,
    ) -> None:
        given = {"lr": lr, "l1": l1, "l2": l2}
        given["initial_accumulator_value"] = initial_accumulator_value
        super().__init__(params, {n: checks.number(n, v, at_least=0) for n, v in given.items()})


class LazyAdam(_RowOptimizer):
    """AdamW that leaves alone the rows, and their moments, that a sparse gradient does not name.

    Unlike torch's SparseAdam, it also takes dense gradients, and weight decay.
    """

    _update = ROW_UPDATES["LazyAdam"]

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise TypeError(f"betas takes two numbers, such as (0.9, 0.999), not {betas!r}.")
        defaults = {
            "lr": checks.number("lr", lr, at_least=0),
            "betas": tuple(checks.number("betas", each, at_least=0, below=1) for each in betas),
            "eps": checks.number("eps", eps, above=0),
            "weight_decay": checks.number("weight_decay", weight_decay, at_least=0),
        }
        super().__init__(params, defaults)
