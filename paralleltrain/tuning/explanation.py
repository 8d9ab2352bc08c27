"""What `tune` prints."""

import math
from collections.abc import Mapping, Sequence

from paralleltrain import tables
from paralleltrain.tuning.trials import Trial

_SETTINGS = ("workers", "threads_per_worker", "averaging_frequency", "lr_scaling")


def explain(
    tried: Sequence[Trial], best: Trial, refusals: Mapping[int, Exception], by_speed: bool
) -> str:
    rows = [
        [
            *(str(each.settings[name]) for name in _SETTINGS),
            f"{each.samples_per_second:,.0f}" if each.samples_per_second else "",
            f"{each.loss:.4g}" if each.loss < math.inf else "diverged",
            "chosen" if each is best else "",
        ]
        for each in tried
    ]
    lines = [tables.text([[*_SETTINGS, "samples/s", "loss", ""], *rows], left_columns=0)]
    lines += [f"{count} worker(s) could not be tried: {why}" for count, why in refusals.items()]
    if by_speed:
        reason = "Several optimizers may pull against each other, so speed alone decided."
    else:
        reason = "The lowest training loss after equal time decided; within 1%, the earlier row."
    lines += [reason, *_against_one_process(tried, best)]
    calls = "".join(f".{name}({best.settings[name]!r})" for name in _SETTINGS)
    return "\n".join([*lines, f"To skip the trial next time: {calls}"])


def _against_one_process(tried: Sequence[Trial], best: Trial) -> list[str]:
    alone = [each for each in tried if each.settings["workers"] == 1]
    if not alone or len(alone) == len(tried):
        return []
    if best in alone:
        return ["One process is best here: more workers did not learn faster."]
    if not alone[0].samples_per_second:
        return []
    speed = best.samples_per_second / alone[0].samples_per_second
    return [
        f"{best.settings['workers']} workers trained {speed:.2f} times as many samples/s as one."
    ]
