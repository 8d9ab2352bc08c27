"""What `tune` prints."""

import math
from collections.abc import Mapping, Sequence

from paralleltrain.diagnostics import tables
from paralleltrain.tuning.trials import Trial


def explain_speeds(tried: Sequence[Trial], best: Trial, refusals: Mapping[int, Exception]) -> str:
    """For the synchronous mode. A trial without settings is of the default."""
    names = ("workers", "threads_per_worker")
    rows = [
        [
            *(str(each.settings.get(name, "default")) for name in names),
            f"{each.samples_per_second:,.0f}" if each.loss < math.inf else "diverged",
            "chosen" if each is best else "",
        ]
        for each in tried
    ]
    lines = [tables.text([[*names, "samples/s", ""], *rows], left_columns=0), *_refused(refusals)]
    if len(tried) > 1:
        lines.append("All rows train alike, so the fastest won. Within 5%, the earlier row wins.")
    if not best.settings:
        lines.append("The default, which begins in your own process, is best here. Nothing is set.")
        return "\n".join(lines)
    return "\n".join([*lines, *_outcome(tried, best, "train")])


def explain(
    tried: Sequence[Trial],
    best: Trial,
    refusals: Mapping[int, Exception],
    by_speed: bool,
    frequencies: Sequence[int],
) -> str:
    rows = [
        [
            *(str(each.settings[name]) for name in best.settings),
            f"{each.samples_per_second:,.0f}" if each.samples_per_second else "",
            f"{each.loss:.4g}" if each.loss < math.inf else "diverged",
            "chosen" if each is best else "",
        ]
        for each in tried
    ]
    lines = [tables.text([[*best.settings, "samples/s", "loss", ""], *rows], left_columns=0)]
    lines += _refused(refusals)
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
    return "\n".join([*lines, *_outcome(tried, best, "learn")])


def _refused(refusals: Mapping[int, Exception]) -> list[str]:
    return [f"{count} worker(s) could not be tried: {why}" for count, why in refusals.items()]


def _outcome(tried: Sequence[Trial], best: Trial, verb: str) -> list[str]:
    lines, tried = [], [each for each in tried if each.settings]
    # Trials go by rising numbers of workers, and one worker has a single trial.
    alone, workers = tried[0], best.settings["workers"]
    if alone.settings["workers"] == 1 and len(tried) > 1:
        if best is alone:
            lines.append(f"One process is best here: more workers did not {verb} faster.")
        elif alone.samples_per_second:
            speed = best.samples_per_second / alone.samples_per_second
            lines.append(f"{workers} workers trained {speed:.2f} times as many samples/s as one.")
    calls = "".join(f".{name}({value!r})" for name, value in best.settings.items())
    return [*lines, f"To skip the trial next time: {calls}"]
