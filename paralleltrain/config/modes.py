"""From the Builder's training mode and its parts to the workers' `Strategy`."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from paralleltrain.config.settings import Settings, TrainingMode
from paralleltrain.optim.views import with_views
from paralleltrain.state.strategy_state import WHOLE_BATCHES
from paralleltrain.sync import decaying_top_k, encoded, outer
from paralleltrain.sync.contexts import SymmetricTrainerContext, TrainerContext
from paralleltrain.sync.decaying_top_k import DecayingTopKAccumulator
from paralleltrain.sync.encoded import (
    EncodedGradientsAccumulator,
    ResidualClipping,
    ThresholdAlgorithm,
)
from paralleltrain.sync.mean_gradient import MeanGradient
from paralleltrain.sync.outer import BlockMomentum, OuterNesterov
from paralleltrain.sync.rule import GradientRule, SyncRule
from paralleltrain.sync.top_k import TopKAccumulator
from paralleltrain.worker.strategies.auto_scaled import (
    AutoScaled,
    AutoScaledAveraging,
    AutoScaledJointSteps,
)
from paralleltrain.worker.strategies.averaging import Averaging
from paralleltrain.worker.strategies.base import Strategy
from paralleltrain.worker.strategies.joint_steps import JointSteps
from paralleltrain.worker.strategies.replicated import Replicated
from paralleltrain.worker.strategies.rules import RuleStrategy

logger = logging.getLogger("paralleltrain")

# Left apart, each worker's networks settle on an equilibrium, and the mean of those is none.
_ADVERSARIAL_FLUSH_ROUNDS = 25

#: By the names of the Builder's methods. "strategy" was given to `training_mode`.
Parts = Mapping[str, Any]

#: For each Builder method, the type that it takes and words for that.
_PARTS: dict[str, tuple[Any, str]] = {
    "gradients_accumulator": (SyncRule, "a sync.SyncRule, such as sync.OneBitAccumulator()"),
    "threshold_algorithm": (
        ThresholdAlgorithm,
        "sync.FixedThreshold(t), sync.AdaptiveThreshold() or sync.TargetSparsity()",
    ),
    "residual_post_processor": (ResidualClipping, "sync.ResidualClipping()"),
    "trainer_factory": (TrainerContext, "a TrainerContext, such as SymmetricTrainerContext()"),
    "outer_optimizer": (
        BlockMomentum | OuterNesterov,
        "sync.BlockMomentum() or sync.OuterNesterov()",
    ),
}


def check_part(name: str, value: Any) -> Any:
    kind, wanted = _PARTS[name]
    if isinstance(value, kind):
        return value
    if isinstance(value, type):
        raise TypeError(f"{name} takes {wanted}, not the class {value.__name__}.")
    hints = (f" That goes to {n}()." for n, (k, _) in _PARTS.items() if isinstance(value, k))
    raise TypeError(f"{name} takes {wanted}, not {type(value).__name__}.{next(hints, '')}")


def with_default_parts(settings: Settings, parts: Parts, is_adversarial: bool) -> Parts:
    """`is_adversarial` says that networks may train against each other, as in a GAN."""
    if is_adversarial and not parts and settings.training_mode is TrainingMode.SHARED_GRADIENTS:
        return {"gradients_accumulator": TopKAccumulator(flush_every=_ADVERSARIAL_FLUSH_ROUNDS)}
    return parts


def with_default_frequency(settings: Settings, parts: Parts) -> Settings:
    """For a job that names no `averaging_frequency`."""
    has_rule = settings.training_mode in (TrainingMode.SHARED_GRADIENTS, TrainingMode.CUSTOM)
    context = parts.get("trainer_factory") or SymmetricTrainerContext()
    is_default = type(context) is SymmetricTrainerContext and set(parts) <= {"trainer_factory"}
    is_named = isinstance(parts.get("gradients_accumulator"), DecayingTopKAccumulator)
    if has_rule and (is_default or is_named):
        return replace(settings, averaging_frequency=decaying_top_k.ROUND_STEPS)
    return settings


def choose_strategy(settings: Settings, parts: Parts, workers: int) -> Callable[[int], Strategy]:
    """For a group of any size. Raises ValueError for a part that the mode would leave unused."""
    _check_mode(settings, parts)
    strategy_for = functools.cache(functools.partial(_strategy, settings, parts))
    strategy = strategy_for(workers)
    rules = strategy.rules if isinstance(strategy, RuleStrategy) else ()
    for rule in (parts.get("gradients_accumulator"), *rules):
        if isinstance(rule, EncodedGradientsAccumulator) and rule.parties not in (None, workers):
            raise ValueError(
                f"The EncodedGradientsAccumulator is for {rule.parties} parties, but there are "
                f"{workers} workers. Give it and workers(n) the same number."
            )
    if settings.lr_scaling == "auto" and not isinstance(strategy, AutoScaled):
        raise ValueError(
            f'lr_scaling("auto") does not go with {strategy.name}, which decides how far a round '
            "moves the weights. Leave lr_scaling out."
        )
    if settings.load_balancing and isinstance(strategy, JointSteps):
        raise ValueError(
            f"load_balancing has no effect under {strategy.name}, as all workers take every step "
            "together. Leave one of them out."
        )
    has_momentum = "outer_optimizer" in parts and parts["outer_optimizer"].momentum != 0
    if has_momentum and settings.averaging_frequency == 1:
        logger.warning(
            "The outer optimizer steps after every batch, which often diverges. "
            "Set averaging_frequency to 8 or more."
        )
    return strategy_for


def suit_to_views(
    strategy_for: Callable[[int], Strategy], settings: Settings, optimizers: list[Any]
) -> Callable[[int], Strategy]:
    """An optimizer with `eval()` makes the result from its state, so workers must agree on that."""
    if not (found := with_views(optimizers)):
        return strategy_for
    if settings.average_updaters is False:
        raise ValueError(
            f"{type(found[0]).__name__}.eval() makes the weights from the optimizer's state, which "
            "average_updaters(False) leaves different on each worker. Leave that setting out."
        )

    def with_common_state(workers: int) -> Strategy:
        strategy = strategy_for(workers)
        strategy.private_optimizer &= isinstance(strategy, JointSteps)
        return strategy

    return with_common_state


def _strategy(settings: Settings, parts: Parts, workers: int) -> Strategy:
    strategy: Strategy
    if "strategy" in parts:
        strategy = copy.copy(parts["strategy"])
    elif (outer_optimizer := parts.get("outer_optimizer")) is not None:
        rules = [outer.rule_for(outer_optimizer, workers) for _ in range(workers)]
        name = outer.name_of(outer_optimizer)
        strategy = RuleStrategy(rules, name, outer.inner_momentum(outer_optimizer))
    elif settings.training_mode is TrainingMode.AVERAGING:
        is_scaled = settings.lr_scaling == "auto"
        strategy = AutoScaledAveraging(is_split=settings.full_batch) if is_scaled else Averaging()
    elif settings.is_exact:
        strategy = Replicated()  # Where it can, SynchronousState puts Sharded in its place.
    elif settings.training_mode is TrainingMode.SYNCHRONOUS:
        strategy = _joint_steps(settings, [MeanGradient()] * workers, WHOLE_BATCHES)
    else:
        strategy = _by_rules(settings, _created_rules(parts, workers))
    if settings.average_updaters is not None:
        strategy.private_optimizer = not settings.average_updaters
    strategy.private_optimizer &= workers > 1
    return strategy


def _by_rules(settings: Settings, rules: list[SyncRule]) -> Strategy:
    name = type(rules[0]).__name__
    if isinstance(rules[0], GradientRule):
        return _joint_steps(settings, rules, name)
    if isinstance(rules[0], DecayingTopKAccumulator):
        inner_momentum = decaying_top_k.inner_momentum(settings.averaging_frequency, len(rules))
        return RuleStrategy(rules, name, inner_momentum)
    return RuleStrategy(rules, name)


def _joint_steps(settings: Settings, rules: Sequence[SyncRule], name: str) -> Strategy:
    if settings.lr_scaling == "auto":
        return AutoScaledJointSteps(rules, name, is_split=settings.full_batch)
    return JointSteps(rules, name)


@functools.cache
def warm_start_strategy(settings: Settings, workers: int) -> Strategy:
    strategy = _joint_steps(settings, [MeanGradient()] * workers, "warm start")
    strategy.private_optimizer = workers > 1
    return strategy


def _check_mode(settings: Settings, parts: Parts) -> None:
    mode, context = settings.training_mode, parts.get("trainer_factory")
    if mode is TrainingMode.SYNCHRONOUS:
        _check_synchronous(settings)
    if settings.load_balancing and settings.full_batch:
        raise ValueError(
            "load_balancing has no effect under full_batch, as all workers share every batch. "
            "Leave one of them out."
        )
    is_own_context = context is not None and type(context) is not SymmetricTrainerContext
    if is_own_context and mode is not TrainingMode.CUSTOM:
        raise ValueError(
            f"A trainer_factory of your own has no effect under {mode.name}. "
            "Add .training_mode(TrainingMode.CUSTOM)."
        )
    if (strategy := parts.get("strategy")) is not None:
        for name in (name for name in parts if name != "strategy"):
            raise ValueError(f"{name} has no effect under {strategy.name}. Leave it out.")
    elif "outer_optimizer" in parts and mode is not TrainingMode.AVERAGING:
        raise ValueError(
            f"outer_optimizer works on the average of the replicas, and {mode.name} takes none. "
            "Use TrainingMode.AVERAGING, or leave it out."
        )
    elif mode in (TrainingMode.SYNCHRONOUS, TrainingMode.AVERAGING):
        for name in (name for name in parts if name != "outer_optimizer"):
            raise ValueError(
                f"{name} has no effect under {mode.name}. "
                "Add .training_mode(TrainingMode.SHARED_GRADIENTS) or CUSTOM, or leave it out."
            )
    elif mode is TrainingMode.CUSTOM and not parts:
        raise ValueError(
            "TrainingMode.CUSTOM needs a trainer_factory or a gradients_accumulator. Add one, or "
            "use TrainingMode.SHARED_GRADIENTS for the default rule."
        )
    elif mode is TrainingMode.SHARED_GRADIENTS and settings.average_updaters:
        raise ValueError(
            "average_updaters(True) would send all optimizer state in every round, which undoes "
            "SHARED_GRADIENTS. Leave it out, or use TrainingMode.CUSTOM if you mean it."
        )


def _check_synchronous(settings: Settings) -> None:
    unused = ["averaging_frequency", "average_updaters", "load_balancing", "warm_start"]
    unused += ["row_averaging", "lr_scaling"] if settings.full_batch else ["row_averaging"]
    for name in (name for name in unused if getattr(settings, name) != getattr(Settings, name)):
        other = " or full_batch(False)" if name == "lr_scaling" else ""
        raise ValueError(
            f"{name} has no effect under SYNCHRONOUS, in which all workers take each step "
            f"together. Use TrainingMode.AVERAGING{other}, or leave it out."
        )


def _created_rules(parts: Parts, workers: int) -> list[SyncRule]:
    context = parts.get("trainer_factory") or SymmetricTrainerContext()
    accumulator = _accumulator(parts)
    rules = [context.create(rank, workers, accumulator) for rank in range(workers)]
    creator = f"{type(context).__name__}.create"
    for rule in rules:
        if not isinstance(rule, SyncRule):
            raise TypeError(f"{creator} must return a sync.SyncRule, not {rule!r}.")
        names = rule.buffers
        if not isinstance(names, tuple | list) or not all(n and type(n) is str for n in names):
            raise TypeError(
                f"{type(rule).__name__}.buffers must be a tuple of names, such as ('residual',), "
                f"not {names!r}."
            )
    if len({isinstance(rule, GradientRule) for rule in rules}) > 1:
        raise ValueError(
            f"{creator} gave a GradientRule to only some workers, which would wait for the others "
            "in every step. Give one to all, or to none."
        )
    if len({tuple(rule.buffers) for rule in rules}) > 1:
        raise ValueError(f"{creator} gave rules with different buffers. Name the same in each.")
    return rules


def _accumulator(parts: Parts) -> SyncRule | None:
    given = parts.get("gradients_accumulator")
    algorithm, clipping = parts.get("threshold_algorithm"), parts.get("residual_post_processor")
    if algorithm is None and clipping is None:
        return given
    if given is not None and not isinstance(given, EncodedGradientsAccumulator):
        raise ValueError(
            "threshold_algorithm and residual_post_processor belong to an "
            f"EncodedGradientsAccumulator, not to {type(given).__name__}. Leave one side out."
        )
    if given is not None and given.threshold is not None and algorithm is not None:
        raise ValueError(
            f"Both the accumulator ({given.threshold:g}) and the threshold_algorithm "
            f"({algorithm.threshold:g}) set the threshold. Leave the accumulator's out."
        )
    return encoded.configured(given, algorithm, clipping)
