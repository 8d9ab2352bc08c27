"""`self.log`: means become a step's metrics, and the driver keeps what else is logged."""

import numbers
import operator
from collections.abc import Mapping
from typing import Any

import torch

from paralleltrain.integrations.lightning.metrics import value_of_batch
from paralleltrain.integrations.sending import needs_driver
from paralleltrain.metrics.functions import is_stateful

#: A result has these of its own.
_RESERVED = ("loss", "samples", "batches", "steps", "epoch", "seconds")
_JOINS: dict[str, Any] = {"mean": operator.add, "sum": operator.add, "max": max, "min": min}
#: Ends the name of a validation metric that holds another's weight.
WEIGHT = " (weight)"


def reported_name(name: str) -> str:
    return f"logged_{name}" if name in _RESERVED else name


def logged_name(reported: str) -> str:
    bare = reported.removeprefix("logged_")
    return bare if bare in _RESERVED else reported


class Totals:
    """What one epoch of training or of validation has logged in the driver."""

    def __init__(self) -> None:
        #: By name: the reduction, the total and its weight.
        self.numbers: dict[str, list[Any]] = {}
        #: TorchMetrics objects.
        self.metrics: dict[str, Any] = {}

    def add(self, name: str, value: Any, reduction: str = "mean", weight: float = 1) -> None:
        if is_stateful(value):
            self.metrics[name] = value
            return
        value = float(value) * (weight if reduction == "mean" else 1)
        if (before := self.numbers.get(name)) is not None:
            value, weight = _JOINS[reduction](before[1], value), before[2] + weight
        self.numbers[name] = [reduction, value, weight]

    def figures(self) -> dict[str, float]:
        found = {name: float(_number(name, each.compute())) for name, each in self.metrics.items()}
        for name, (reduction, total, weight) in self.numbers.items():
            found.setdefault(name, total / weight if reduction == "mean" else total)
        return found

    def reset(self) -> None:
        for each in self.metrics.values():
            each.reset()
        self.numbers, self.metrics = {}, {}


class Log:
    """For a hook between epochs. `totals` is None where there is no epoch to log to."""

    #: Whether a value counts for the epoch, unless the call says.
    _is_for_epoch = True

    def __init__(self, totals: Totals | None, samples: int = 1) -> None:
        self._totals, self._samples = totals, samples

    def __call__(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        reduction = getattr(reduce_fx, "__name__", str(reduce_fx)).lower().replace("avg", "mean")
        if reduction not in _JOINS:
            raise ValueError(f"self.log({name!r}) has reduce_fx={reduce_fx!r}. Use {[*_JOINS]}.")
        weight = self._samples if batch_size is None else batch_size
        on_epoch = self._is_for_epoch if on_epoch is None else on_epoch
        if is_stateful(value):
            self._add_metric(name, value, on_epoch)
        else:
            self._add(name, _number(name, value), on_epoch, reduction, weight)

    def _add_metric(self, name: str, metric: Any, on_epoch: bool) -> None:
        self._keep(name, metric, "as a TorchMetrics object", "mean", 1)

    def _add(self, name: str, value: Any, on_epoch: bool, reduction: str, weight: float) -> None:
        self._keep(name, value, "", reduction, weight)

    def _keep(self, name: str, value: Any, how: str, reduction: str, weight: float) -> None:
        if self._totals is None:
            raise ValueError(
                f"self.log({name!r}) is called outside of training and validation, where nothing "
                "would record it. Log it in a step, or in a hook of an epoch."
            )
        self._totals.add(name, value, reduction, weight)


class _StepLog(Log):
    """On a worker, there are no `totals`."""

    def __init__(self, totals: Totals | None, samples: int) -> None:
        super().__init__(totals, samples)
        #: For the StepResult.
        self.means: dict[str, Any] = {}

    def _keep(self, name: str, value: Any, how: str, reduction: str, weight: float) -> None:
        if self._totals is None:
            needs_driver(f"logs {name!r} {how}", "Log a mean over the batch instead.")
        super()._keep(name, value, how, reduction, weight)


class TrainingLog(_StepLog):
    _is_for_epoch = False

    def __init__(self, totals: Totals | None, samples: int, paths: Mapping[int, str]) -> None:
        """`paths` are those of the module's TorchMetrics objects, by their ids."""
        super().__init__(totals, samples)
        self._paths = paths
        self.for_epoch: set[str] = set()
        self.metrics: set[str] = set()

    def _add_metric(self, name: str, metric: Any, on_epoch: bool) -> None:
        if id(metric) not in self._paths:
            raise ValueError(
                f"self.log({name!r}) needs its metric to be an attribute of the module."
            )
        self.metrics.add(f"{name}\t{self._paths[id(metric)]}")
        if on_epoch:
            self.for_epoch.add(name)
        if (value := value_of_batch(metric)) is not None:
            self.means[reported_name(name)] = _number(name, value)

    def _add(self, name: str, value: Any, on_epoch: bool, reduction: str, weight: float) -> None:
        if not on_epoch:
            self.means[reported_name(name)] = value
            return
        if reduction != "mean":
            self._keep(name, value, f"with reduce_fx={reduction!r}", reduction, weight)
        elif weight != self._samples:
            self._keep(name, value, "with a batch_size other than its batch's", reduction, weight)
        elif name in self.for_epoch:
            self._keep(name, value, "twice", reduction, weight)
        else:
            self.means[reported_name(name)] = value
        self.for_epoch.add(name)

    def keep_all(self) -> None:
        """For a step that trains nothing, and so has no result to report them in."""
        for name, value in self.means.items():
            self._keep(logged_name(name), value, "for a batch that it skips", "mean", self._samples)


class ValidationLog(_StepLog):
    """Metrics count by samples, so another weight travels as a metric of its own."""

    def _add(self, name: str, value: Any, on_epoch: bool, reduction: str, weight: float) -> None:
        if reduction != "mean":
            self._keep(name, value, f"with reduce_fx={reduction!r}", reduction, weight)
            return
        name, share = reported_name(name), weight / max(self._samples, 1)
        self.means[name] = self.means.get(name, 0) + value * share
        self.means[name + WEIGHT] = self.means.get(name + WEIGHT, 0) + share


def validation_means(scores: Mapping[str, Any]) -> dict[str, float]:
    """What `ValidationLog` has reported, by the names under which it was logged."""
    names = [name for name in scores if name + WEIGHT in scores]
    return {logged_name(name): scores[name] / scores[name + WEIGHT] for name in names}


def _number(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach().reshape(())
    if isinstance(value, numbers.Real):
        return float(value)
    kind = (
        f"tensor of shape {tuple(value.shape)}" if torch.is_tensor(value) else type(value).__name__
    )
    raise ValueError(f"self.log({name!r}) takes one number, not a {kind}.")
