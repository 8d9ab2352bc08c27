"""With workers on other hosts: which mode reaches a loss soonest over the link to them."""

import math
from collections.abc import Sequence
from typing import Any

from paralleltrain.config.settings import TrainingMode
from paralleltrain.config.wrapper_config import AVERAGING_SETTINGS, WrapperConfig
from paralleltrain.diagnostics import tables
from paralleltrain.errors import DataError, NotEnoughMemoryError, ParallelTrainError
from paralleltrain.sync.decaying_top_k import ROUND_STEPS
from paralleltrain.tuning.trials import Trial, Trials

NAMES = ("training_mode", "averaging_frequency", "lr_scaling")
# From the closest to a plain loop's result to the least traffic.
_CANDIDATES = {
    "synchronous steps": (TrainingMode.SYNCHRONOUS, 1, "none"),
    "averaging every 8 steps": (TrainingMode.AVERAGING, 8, "auto"),
    "averaging every 32 steps": (TrainingMode.AVERAGING, 32, "auto"),
    "shared gradients": (TrainingMode.SHARED_GRADIENTS, ROUND_STEPS, "none"),
}
# Short trials flatter the modes that send less, which cost accuracy later on.
_WORTHWHILE_SPEED = 1.5


def check(config: WrapperConfig) -> None:
    """`config` has only the user's own settings."""
    named = [each for each in config.given() if each in {"training_mode", *AVERAGING_SETTINGS}]
    named += [*config.parts, *["table_placement"] * (config.table_placement is not None)]
    if named:
        raise ValueError(
            f"With other hosts, tune chooses the mode, but {named[0]} has settled that. Leave it "
            "out, or call tune before listen() or cluster() to tune this machine."
        )
    if config.cluster is None and config.listening is not None:
        own = config.chosen().placement(config.listening).workers
        if config.listening.min_workers <= own:
            raise ValueError(
                f"tune would not wait for other hosts, as this machine has {own} worker(s) itself. "
                "Give listen() the min_workers that you expect on all hosts together."
            )


def best_mode(trials: Trials, seconds: float) -> dict[str, Any]:
    """The settings to choose. They are the same on every rank."""
    found: dict[str, Trial] = {}
    refusals: dict[str, Exception] = {}
    length = seconds / len(_CANDIDATES)
    # A few long rounds may outlast that. They come first, so that the others get as long.
    for name in sorted(_CANDIDATES, key=lambda each: -_CANDIDATES[each][1]):
        settings = dict(zip(NAMES, _CANDIDATES[name], strict=True))
        try:
            found[name] = trials.run(settings, length, notice=f"Trying {name}.")
        except DataError:
            raise
        except (NotEnoughMemoryError, ValueError) as error:
            refusals[name] = error
            continue
        if trials.is_adversarial:
            print("Nothing was chosen, as several optimizers may pull against each other.")
            return {}
        length = max(length, found[name].seconds)
    if not found:
        raise next(iter(refusals.values()))
    tried = {name: found[name] for name in _CANDIDATES if name in found}
    notes = [f"{name.capitalize()} could not be tried: {why}" for name, why in refusals.items()]
    best, contests = _soonest(tried)
    if not trials.is_following:
        print(_explain(tried, best, [*notes, *contests]), flush=True)
    return tried[best].settings


def _soonest(tried: dict[str, Trial]) -> tuple[str, list[str]]:
    """Each mode races the best so far to the loss at which that one ended."""
    if not (sound := [name for name, each in tried.items() if each.loss < math.inf]):
        raise ParallelTrainError(
            "Training diverged in every trial, so nothing was chosen. Lower the learning rate."
        )
    best, contests = sound[0], []
    for name in sound[1:]:
        target = tried[best].loss
        own, needed = tried[name].seconds_to(target), tried[best].seconds_to(target)
        took = f"{own:.2g} s" if own < math.inf else "longer than its trial"
        contests.append(
            f"To a loss of {target:.4g}, {best} took {needed:.2g} s, and {name} {took}."
        )
        best = name if own * _WORTHWHILE_SPEED < needed else best
    return best, contests


def _explain(tried: dict[str, Trial], best: str, notes: Sequence[str]) -> str:
    rows = [
        [
            name,
            f"{each.samples_per_second:,.0f}" if each.samples_per_second else "",
            f"{each.loss:.4g}" if each.loss < math.inf else "diverged",
            "chosen" if name == best else "",
        ]
        for name, each in tried.items()
    ]
    mode, frequency, scaling = tried[best].settings.values()
    calls = f".training_mode({mode})"
    if mode is TrainingMode.AVERAGING:
        calls += f".averaging_frequency({frequency}).lr_scaling({scaling!r})"
    return "\n".join(
        [
            tables.text([["mode", "samples/s", "loss at its end", ""], *rows], left_columns=1),
            *notes,
            f"A later row was taken only where it was {_WORTHWHILE_SPEED} times as fast.",
            f"To skip the trial next time: {calls}",
        ]
    )
