"""Which trials to run, and which of them wins."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

from paralleltrain import checks
from paralleltrain.config.wrapper_config import WrapperConfig
from paralleltrain.errors import DataError, NotEnoughMemoryError, ParallelTrainError
from paralleltrain.system.resources import usable_cores
from paralleltrain.tuning.explanation import SETTINGS, explain
from paralleltrain.tuning.trials import LEAST_ROUNDS, Trial, Trials
from paralleltrain.wrapper import Builder

_FREQUENCIES, _OUTER_FREQUENCIES = (1, 3, 8, 24), (24, 64)
_SCALINGS = ("none", "sqrt", "linear")
# Rarer rounds learn less from each sample, so they must be this much faster.
_WORTHWHILE_SPEED = 1.05
# Smaller differences in loss are noise, and go to fewer workers or the lower rate.
_WORTHWHILE_LOSS = 0.01
# Of a trial for loss, the length of one for speed.
_SPEED_SHARE = 0.25
_MOST_SECONDS = 86_400


def tune(builder: Builder, data: Iterable[Any], *, seconds: float = 20.0) -> Builder:
    """Choose workers, threads, averaging frequency and lr_scaling by short trials, and print why.

    What the Builder has been given of these is kept. The trials train copies, so the model,
    optimizer and scheduler stay as they are.

    Args:
        data: Batches as for `fit`, which can be read again and again.
        seconds: About how long to train in all. Starting the workers comes on top.

    Returns:
        The same Builder, with the choice set.
    """
    _check(builder, data)
    checks.number("seconds", seconds, above=0, below=_MOST_SECONDS)
    config = builder.config
    # The user's own settings, those of the environment included.
    own = {name: value for name, value in config.given().items() if name not in config.tuned}
    kept = [name for name in SETTINGS if name in own]
    if len(kept) == len(SETTINGS):
        print(f"Nothing is left to tune, as you have set {', '.join(kept)}.", flush=True)
        return builder
    if kept:
        print(f"Kept as you set them: {', '.join(kept)}.")
    best = _search(dataclasses.replace(config, settings=own, variables={}), data, seconds)
    return builder.suggest(**{name: best.settings[name] for name in SETTINGS if name not in kept})


def _search(config: WrapperConfig, data: Iterable[Any], seconds: float) -> Trial:
    placements = _placements(config)
    for_speed = len(_frequencies(config)) * _SPEED_SHARE
    shares = sum(for_speed + len(_scalings(config, each)) for each in placements)
    tried: list[Trial] = []
    refusals: dict[int, Exception] = {}
    with contextlib.closing(Trials(config, data)) as trials:
        for placement in placements:
            try:
                tried += _try(config, trials, placement, seconds / shares)
            except DataError:
                raise
            except (NotEnoughMemoryError, ValueError) as error:
                refusals[placement["workers"]] = error
    if not tried:
        raise next(iter(refusals.values()))
    best = _best(tried, trials.is_adversarial)
    print(explain(tried, best, refusals, trials.is_adversarial, _frequencies(config)))
    return best


def _check(builder: Any, data: Any) -> None:
    if not isinstance(builder, Builder):
        raise TypeError(
            f"tune takes a ParallelWrapper.Builder, before build(), not a {type(builder).__name__}."
        )
    builder.config.check_optimizer()
    if builder.config.listening or builder.config.cluster:
        raise ValueError("tune tries this machine alone. Call it before listen() or cluster().")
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


def _frequencies(config: WrapperConfig) -> Sequence[int]:
    if "averaging_frequency" in config.given():
        return [config.chosen().averaging_frequency]
    if config.table_placement:  # A table steps once a round, which speed alone would not show.
        return _FREQUENCIES[:1]
    return _OUTER_FREQUENCIES if "outer_optimizer" in config.parts else _FREQUENCIES


def _scalings(config: WrapperConfig, placement: dict[str, Any]) -> Sequence[str]:
    is_open = placement["workers"] > 1 and "lr_scaling" not in config.given()
    return _SCALINGS if is_open else [config.chosen().lr_scaling]


def _try(
    config: WrapperConfig, trials: Trials, placement: dict[str, Any], seconds: float
) -> list[Trial]:
    """At the best frequency, a trial of about `seconds` for each scaling."""
    first, *others = _frequencies(config)
    scalings, accumulated = _scalings(config, placement), config.chosen().accumulate
    base = {**placement, "lr_scaling": scalings[0]}

    def least_batches(frequency: int) -> int:
        return LEAST_ROUNDS * frequency * placement["workers"] * accumulated

    fastest = trials.run({**base, "averaging_frequency": first}, seconds * _SPEED_SHARE)
    for frequency in others:
        # With steps this slow, rounds already cost next to nothing.
        if least_batches(frequency) > fastest.batches_per_second * seconds:
            break
        trial = trials.run({**base, "averaging_frequency": frequency}, seconds * _SPEED_SHARE)
        if trial.samples_per_second > fastest.samples_per_second * _WORTHWHILE_SPEED:
            fastest = trial
    if trials.is_adversarial:
        return [fastest]
    least = least_batches(fastest.settings["averaging_frequency"])
    batches = max(round(fastest.batches_per_second * seconds), least)
    return [trials.run({**fastest.settings, "lr_scaling": s}, seconds, batches) for s in scalings]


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
