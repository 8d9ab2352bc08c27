"""Optimizers' steps on some rows of a table, which have been gathered with their state.

No operator here fuses a product with a sum. Those round otherwise in vector code than in its
remainder, and a row's bits would then depend on the shard or cache that holds it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

#: A parameter group's hyperparameters, and under "step" the number of this step, from 1.
Settings = Mapping[str, Any]
_Apply = Callable[[Sequence[torch.Tensor], torch.Tensor, Settings], None]


class RowUpdate(NamedTuple):
    #: Changes the weights, and then each of the `state`, in place.
    apply: _Apply
    #: The tensors that are shaped like the weights, each with the setting that fills it, or None.
    state: Mapping[str, str | None]
    #: Settings that must be off, as they would move rows that no batch has touched.
    refused: tuple[str, ...] = ()

    def initial_values(self, settings: Settings) -> dict[str, float]:
        return {name: settings[fill] if fill else 0.0 for name, fill in self.state.items()}


def _sgd(rows: Sequence[torch.Tensor], gradient: torch.Tensor, settings: Settings) -> None:
    rows[0].sub_(gradient * _rate(settings))


def _adagrad(rows: Sequence[torch.Tensor], gradient: torch.Tensor, settings: Settings) -> None:
    weights, squares = rows
    rate = _rate(settings) / (1 + (settings["step"] - 1) * settings["lr_decay"])
    squares.add_(gradient * gradient)
    weights.sub_((gradient / squares.sqrt().add_(settings["eps"])).mul_(rate))


def _sparse_adam(rows: Sequence[torch.Tensor], gradient: torch.Tensor, settings: Settings) -> None:
    _adam(rows, -gradient if settings.get("maximize") else gradient, settings, settings["eps"])


def _lazy_adam(rows: Sequence[torch.Tensor], gradient: torch.Tensor, settings: Settings) -> None:
    if settings["weight_decay"]:
        rows[0].mul_(1 - settings["lr"] * settings["weight_decay"])
    # Adam adds eps after correcting the bias, and SparseAdam before.
    eps = settings["eps"] * math.sqrt(1 - settings["betas"][1] ** settings["step"])
    _adam(rows, gradient, settings, eps)


def _adam(
    rows: Sequence[torch.Tensor], gradient: torch.Tensor, settings: Settings, eps: float
) -> None:
    weights, mean, square = rows
    (first, second), step = settings["betas"], settings["step"]
    mean.add_((gradient - mean).mul_(1 - first))
    square.add_((gradient * gradient).sub_(square).mul_(1 - second))
    size = settings["lr"] * math.sqrt(1 - second**step) / (1 - first**step)
    weights.sub_((mean / square.sqrt().add_(eps)).mul_(size))


def _ftrl(rows: Sequence[torch.Tensor], gradient: torch.Tensor, settings: Settings) -> None:
    weights, squares, linear = rows
    if not (rate := settings["lr"]):  # As a warm-up begins.
        return
    old_root = squares.sqrt()
    root = squares.add_(gradient * gradient).sqrt()
    linear.add_(gradient - (root - old_root).div_(rate).mul_(weights))
    excess = linear.clamp(-settings["l1"], settings["l1"]).sub_(linear)
    # Where the excess is 0, the divisor may be too.
    divisor = root.div_(rate).add_(2 * settings["l2"]).clamp_(min=torch.finfo(root.dtype).tiny)
    torch.div(excess, divisor, out=weights)


def _rate(settings: Settings) -> float:
    return -settings["lr"] if settings.get("maximize") else settings["lr"]


_MOMENTS = {"exp_avg": None, "exp_avg_sq": None}
#: By the name of the optimizer's class.
ROW_UPDATES = {
    "SGD": RowUpdate(_sgd, {}, ("momentum", "weight_decay")),
    "Adagrad": RowUpdate(_adagrad, {"sum": "initial_accumulator_value"}, ("weight_decay",)),
    "SparseAdam": RowUpdate(_sparse_adam, _MOMENTS),
    "LazyAdam": RowUpdate(_lazy_adam, _MOMENTS),
    "FTRL": RowUpdate(_ftrl, {"accumulator": "initial_accumulator_value", "linear": None}),
}


def update_name(optimizer: torch.optim.Optimizer) -> str | None:
    """Its key in ROW_UPDATES. A subclass has none, as its step could do anything."""
    kind = type(optimizer)
    is_known = kind.__module__.startswith(("torch.optim.", "paralleltrain.optim."))
    return kind.__name__ if is_known and kind.__name__ in ROW_UPDATES else None


def plain_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter group's numbers, with none of them in a tensor."""
    found: dict[str, Any] = {}
    for name, value in group.items():
        if name == "betas":
            found[name] = [float(each) for each in value]
        elif isinstance(value, int | float) or name == "lr":
            found[name] = float(value)
    return found
