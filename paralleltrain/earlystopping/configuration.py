"""`EarlyStoppingConfiguration` and its Builder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from paralleltrain import checks
from paralleltrain.earlystopping.calculators import FunctionScore, ScoreCalculator
from paralleltrain.earlystopping.conditions import (
    EpochTerminationCondition,
    IterationTerminationCondition,
)
from paralleltrain.earlystopping.savers import InMemoryModelSaver, ModelSaver

_KINDS = {
    "epoch_termination_conditions": EpochTerminationCondition,
    "iteration_termination_conditions": IterationTerminationCondition,
}


class Builder:
    """Each method returns the Builder. A wrong setting raises ValueError or TypeError."""

    def __init__(self) -> None:
        self._given: dict[str, Any] = {}

    def score_calculator(
        self,
        calculator: ScoreCalculator | Callable[[nn.Module], float],
        direction: str | None = None,
    ) -> Builder:
        """Required. A function `f(model)` also needs a `direction`, "minimize" or "maximize"."""
        if isinstance(calculator, ScoreCalculator):
            if direction is not None:
                raise ValueError(
                    f"{type(calculator).__name__} has its own direction. Leave it out."
                )
            return self._set("score_calculator", calculator)
        function = checks.function("score_calculator", calculator, "f(model)")
        if direction is None:
            raise TypeError(
                'A function needs a direction: score_calculator(f, "minimize"), or "maximize".'
            )
        minimize = checks.choice("direction", direction, ["minimize", "maximize"]) == "minimize"
        return self._set("score_calculator", FunctionScore(function, minimize))

    def epoch_termination_conditions(self, *conditions: EpochTerminationCondition) -> Builder:
        """Add any of MaxEpochs, ScoreImprovement and BestScore. The first to hold is named."""
        return self._add("epoch_termination_conditions", conditions)

    def iteration_termination_conditions(
        self, *conditions: IterationTerminationCondition
    ) -> Builder:
        """Add any of MaxTime, MaxScore and InvalidScore."""
        return self._add("iteration_termination_conditions", conditions)

    def evaluate_every_n_epochs(self, epochs: int) -> Builder:
        """Score epochs 0, n, 2n and so on. Default: 1."""
        name = "evaluate_every_n_epochs"
        return self._set(name, checks.whole_number(name, epochs, 1))

    def model_saver(self, saver: ModelSaver) -> Builder:
        """Default: an InMemoryModelSaver."""
        if not isinstance(saver, ModelSaver):
            raise TypeError(
                "model_saver takes LocalFileModelSaver(directory), InMemoryModelSaver() or a "
                f"ModelSaver of your own, not {saver!r}."
            )
        return self._set("model_saver", saver)

    def save_last_model(self, save: bool) -> Builder:
        """Also save the latest weights, after each epoch and at the end. Default: False."""
        return self._set("save_last_model", checks.flag("save_last_model", save))

    def build(self) -> EarlyStoppingConfiguration:
        """Raises ValueError without a score calculator, or without any condition."""
        if "score_calculator" not in self._given:
            raise ValueError(
                "No score is set. Add .score_calculator(DataSetLoss(loader)), or another."
            )
        if not any(self._given.get(name) for name in _KINDS):
            raise ValueError(
                "No termination condition is set, so training would never end. Add "
                ".epoch_termination_conditions(MaxEpochs(30)), or another."
            )
        return EarlyStoppingConfiguration(**{"model_saver": InMemoryModelSaver(), **self._given})

    def _add(self, name: str, conditions: tuple[Any, ...]) -> Builder:
        if len(conditions) == 1 and isinstance(conditions[0], list | tuple):
            conditions = tuple(conditions[0])
        for each in conditions:
            if isinstance(each, type):
                raise TypeError(
                    f"{name} takes instances: pass {each.__name__}(...), with brackets."
                )
            if not isinstance(each, _KINDS[name]):
                homes = (
                    f" That goes to {n}()." for n, kind in _KINDS.items() if isinstance(each, kind)
                )
                wanted = f"instances of {_KINDS[name].__name__}"
                raise TypeError(f"{name} takes {wanted}, not {each!r}.{next(homes, '')}")
        return self._set(name, self._given.get(name, ()) + conditions)

    def _set(self, name: str, value: Any) -> Builder:
        self._given[name] = value
        return self


@dataclass(frozen=True, kw_only=True)
class EarlyStoppingConfiguration:
    """What is scored, when to stop, and what is kept. `Builder` makes one."""

    Builder = Builder

    score_calculator: ScoreCalculator
    model_saver: ModelSaver
    epoch_termination_conditions: tuple[EpochTerminationCondition, ...] = ()
    iteration_termination_conditions: tuple[IterationTerminationCondition, ...] = ()
    evaluate_every_n_epochs: int = 1
    save_last_model: bool = False
