"""What `tune` prints."""

import math
from collections.abc import Mapping, Sequence

from paralleltrain.diagnostics import tables
from paralleltrain.tuning.trials import Trial

SETTINGS = ("workers", "threads_per_worker", "averaging_frequency", "lr_scaling")


def explain(
    tried: Sequence[Trial],
    best: Trial,
    refusals: Mapping[int, Exception],
    by_speed: bool,
    frequencies: Sequence[int],
) -> str:
    rows = [
        [
            *(str(each.settings[name]) for name in SETTINGS),
            f"{each.samples_per_second:,.0f}" if each.samples_per_second else "",
            f"{each.loss:.4g}" if each.loss < math.inf else "diverged",
            "chosen" if each is best else "",
        ]
        for each in tried
    ]
    lines = [tables.text([[*SETTINGS, "samples/s", "loss", ""], *rows], left_columns=0)]
    lines += [f"{count} worker(s) could not be tried: {why}" for count, why in refusals.items()]
    if len(frequencies) > 1:
        among = ", ".join(map(str, frequencies))
        lines.append(f"Of the frequencies {among}, a higher one was taken only where 5% faster.")
    if by_speed:
        lines.append("Several optimizers may pull against each other, so speed alone decided.")
    elif len(tried) > 1:
        lines.append(
            "Each row trained for about equally long, and the lowest training loss won. Within 1%, "
            "fewer workers and the lower rate win."
        )
    # Trials go by rising numbers of workers, and one worker has a single trial.
    alone, workers = tried[0], best.settings["workers"]
    if alone.settings["workers"] == 1 and len(tried) > 1:
        if best is alone:
            lines.append("One process is best here: more workers did not learn faster.")
        elif alone.samples_per_second:
            speed = best.samples_per_second / alone.samples_per_second
            lines.append(f"{workers} workers trained {speed:.2f} times as many samples/s as one.")
    calls = "".join(f".{name}({best.settings[name]!r})" for name in SETTINGS)
    return "\n".join([*lines, f"To skip the trial next time: {calls}"])
