"""Which trials to run, and which of them wins."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from paralleltrain import checks
from paralleltrain.config.settings import TrainingMode
from paralleltrain.config.wrapper_config import WrapperConfig
from paralleltrain.errors import DataError, NotEnoughMemoryError, ParallelTrainError
from paralleltrain.system.resources import usable_cores
from paralleltrain.tuning import link
from paralleltrain.tuning.explanation import explain, explain_speeds
from paralleltrain.tuning.trials import LEAST_ROUNDS, FallbackError, Trial, Trials
from paralleltrain.wrapper import Builder

_PLACEMENT = ("workers", "threads_per_worker")
_FREQUENCIES, _OUTER_FREQUENCIES = (1, 3, 8, 24), (24, 64)
_SCALINGS = ("none", "sqrt", "linear")
# Rarer rounds learn less from each sample, so they must be this much faster.
_WORTHWHILE_SPEED = 1.05
# Smaller differences in loss are noise, and go to fewer workers or the lower rate.
_WORTHWHILE_LOSS = 0.01
# Of a trial for loss, the length of one for speed.
_SPEED_SHARE = 0.25
_MOST_SECONDS = 86_400
_FALLBACK = "Nothing was chosen, as the job trains in your own process."


def tune(builder: Builder, data: Iterable[Any], *, seconds: float = 20.0) -> Builder:
    """Choose workers and threads by short trials, and print why.

    Outside the synchronous mode, it also chooses the averaging frequency and lr_scaling. The mode
    is kept, and so is what the Builder has been given of these. The trials train copies, so the
    model, optimizer and scheduler stay as they are.

    After `listen` or `cluster`, it chooses the mode instead: synchronous steps, averaging or
    shared gradients, by which reaches a loss soonest over the link.

    Args:
        data: Batches as for `fit`, which can be read again and again.
        seconds: About how long to train in all. Starting the workers comes on top.

    Returns:
        The same Builder, with the choice set.
    """
    _check(builder, data)
    checks.number("seconds", seconds, above=0, below=_MOST_SECONDS)
    config = dataclasses.replace(builder.config, settings=builder.config.given(), variables={})
    names = tunable(config)
    # The user's own settings, those of the environment included.
    suggested = config.tuned.intersection(names)
    own = {name: value for name, value in config.given().items() if name not in suggested}
    if config.is_distributed:
        return builder.suggest(
            **_over_the_link(dataclasses.replace(config, settings=own), data, seconds)
        )
    own["training_mode"] = config.chosen().training_mode
    kept = [name for name in names if name in own]
    if len(kept) == len(names):
        print(f"Nothing is left to tune, as you have set {', '.join(kept)}.", flush=True)
        return builder
    if kept:
        print(f"Kept as you set them: {', '.join(kept)}.")
    has_default = not config.names_workers
    config = dataclasses.replace(config, settings=own)
    try:
        with contextlib.closing(Trials(config, data)) as trials:
            if config.chosen().is_exact:
                best = _fastest(config, trials, seconds, has_default)
            else:
                best = _best_learner(config, trials, seconds)
    except FallbackError as error:
        print(f"{_FALLBACK} {error}", flush=True)
        return builder
    return builder.suggest(**{n: v for n, v in best.settings.items() if n not in kept})


def tunable(config: WrapperConfig) -> tuple[str, ...]:
    """The settings that `tune` chooses in the config's mode."""
    if config.is_distributed:
        return link.NAMES
    if config.chosen().training_mode is TrainingMode.SYNCHRONOUS:
        return _PLACEMENT
    return (*_PLACEMENT, "averaging_frequency", "lr_scaling")


def _over_the_link(config: WrapperConfig, data: Any, seconds: float) -> dict[str, Any]:
    link.check(config)
    try:
        with contextlib.closing(Trials(config, data)) as trials:
            return link.best_mode(trials, seconds)
    except FallbackError as error:
        print(f"{_FALLBACK} {error}", flush=True)
        return {}


def _fastest(config: WrapperConfig, trials: Trials, seconds: float, has_default: bool) -> Trial:
    """Where all placements train alike. With `has_default`, naming none is among them."""
    placements = _placements(config)
    # It comes last, so that workers have shown the step to change nothing but the copies.
    if has_default and set(config.chosen().placement().devices) == {"cpu"}:
        placements.append({})
    tried, refusals = _try_each(placements, lambda p: [trials.run(p, seconds / len(placements))])
    tried.sort(key=lambda each: each.settings.get("workers", 0))
    best = _best(tried, by_speed=True)
    print(explain_speeds(tried, best, refusals))
    return best


def _best_learner(config: WrapperConfig, trials: Trials, seconds: float) -> Trial:
    placements = _placements(config)
    for_speed = len(_frequencies(config)) * _SPEED_SHARE
    share = seconds / sum(for_speed + len(_scalings(config, each)) for each in placements)
    tried, refusals = _try_each(placements, lambda each: _try(config, trials, each, share))
    best = _best(tried, trials.is_adversarial)
    print(explain(tried, best, refusals, trials.is_adversarial, _frequencies(config)))
    return best


def _try_each(
    placements: Sequence[dict[str, Any]], run: Callable[[dict[str, Any]], list[Trial]]
) -> tuple[list[Trial], dict[int, Exception]]:
    """The trials, and by the number of workers why others could not run."""
    tried: list[Trial] = []
    refusals: dict[int, Exception] = {}
    for placement in placements:
        try:
            tried += run(placement)
        except DataError:
            raise
        except (NotEnoughMemoryError, ValueError) as error:
            refusals[placement.get("workers", 0)] = error
    if not tried:
        raise next(iter(refusals.values()))
    return tried, refusals


def _check(builder: Any, data: Any) -> None:
    if not isinstance(builder, Builder):
        raise TypeError(
            f"tune takes a ParallelWrapper.Builder, before build(), not a {type(builder).__name__}."
        )
    builder.config.check_optimizer()
    checks.check_batches(data)
    checks.repeatable("The data of tune", data)


def _placements(config: WrapperConfig) -> list[dict[str, Any]]:
    """From one worker up to the default number, by doubling."""
    chosen = config.chosen()
    widest = chosen.placement()
    most = widest.workers
    if widest.devices == ("cpu",) and not chosen.workers:  # One device makes one by default.
        most = max(usable_cores() // (chosen.threads_per_worker or 1), 1)
    counts = {most} if chosen.workers else {most, *(2**n for n in range(most.bit_length()))}
    counts = {n for n in counts if n >= min(len(chosen.devices or ()), most)}
    threads = chosen.threads_per_worker
    return [
        {"workers": n, "threads_per_worker": threads or max(usable_cores() // n, 1)}
        for n in sorted(counts)
    ]


def _is_open(config: WrapperConfig, name: str) -> bool:
    return name in tunable(config) and name not in config.given()


def _frequencies(config: WrapperConfig) -> Sequence[int]:
    if not _is_open(config, "averaging_frequency"):
        return [config.chosen().averaging_frequency]
    if config.table_placement:  # A table steps once a round, which speed alone would not show.
        return _FREQUENCIES[:1]
    return _OUTER_FREQUENCIES if "outer_optimizer" in config.parts else _FREQUENCIES


def _scalings(config: WrapperConfig, placement: dict[str, Any]) -> Sequence[str]:
    is_open = placement["workers"] > 1 and _is_open(config, "lr_scaling")
    return _SCALINGS if is_open else [config.chosen().lr_scaling]


def _try(
    config: WrapperConfig, trials: Trials, placement: dict[str, Any], seconds: float
) -> list[Trial]:
    """At the best frequency, a trial of about `seconds` for each scaling."""
    first, *others = _frequencies(config)
    scalings, accumulated = _scalings(config, placement), config.chosen().accumulate

    def run(frequency: int, scaling: str, seconds: float, batches: int | None = None) -> Trial:
        settings = {**placement, "averaging_frequency": frequency, "lr_scaling": scaling}
        return trials.run({name: settings[name] for name in tunable(config)}, seconds, batches)

    def least_batches(frequency: int) -> int:
        return LEAST_ROUNDS * frequency * placement["workers"] * accumulated

    fastest = run(first, scalings[0], seconds * _SPEED_SHARE)
    for frequency in others:
        # With steps this slow, rounds already cost next to nothing.
        if least_batches(frequency) > fastest.batches_per_second * seconds:
            break
        trial = run(frequency, scalings[0], seconds * _SPEED_SHARE)
        if trial.samples_per_second > fastest.samples_per_second * _WORTHWHILE_SPEED:
            fastest = trial
    if trials.is_adversarial:
        return [fastest]
    frequency = fastest.settings.get("averaging_frequency", first)
    batches = max(round(fastest.batches_per_second * seconds), least_batches(frequency))
    return [run(frequency, scaling, seconds, batches) for scaling in scalings]


def _best(tried: Sequence[Trial], by_speed: bool) -> Trial:
    sound = [each for each in tried if each.loss < math.inf]
    if not sound:
        raise ParallelTrainError(
            "Training diverged in every trial, so nothing was chosen. Lower the learning rate."
        )
    best, *others = sound
    for each in others:
        if by_speed:
            is_better = each.samples_per_second > best.samples_per_second * _WORTHWHILE_SPEED
        else:
            is_better = each.loss < best.loss - abs(best.loss) * _WORTHWHILE_LOSS
        best = each if is_better else best
    return best
