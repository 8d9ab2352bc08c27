"""Interleaving trials, and putting their figures into words."""

import statistics
from collections.abc import Callable, Mapping, Sequence


def interleave(
    trials: Mapping[str, Callable[[int], float]], repeats: int
) -> dict[str, list[float]]:
    """Each trial's figure for each repeat, whose number it is given."""
    figures: dict[str, list[float]] = {name: [] for name in trials}
    for repeat in range(repeats):
        # Back and forth, so that a drift in the machine's speed favours no one.
        for name in list(trials)[:: -1 if repeat % 2 else 1]:
            figures[name].append(trials[name](repeat))
    return figures


def spread(values: Sequence[float], form: str) -> str:
    """The median, and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratios(numerators: Sequence[float], denominators: Sequence[float], form: str = ".2f") -> str:
    """Each ratio is taken within one repeat."""
    return spread([a / b for a, b in zip(numerators, denominators, strict=True)], form)


def table(rows: Sequence[Sequence[str]]) -> str:
    """In Markdown, with the first row as the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [map(str.ljust, row, widths) for row in rows]
    lines.insert(1, ("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def verdict(is_met: bool, target: str) -> None:
    print(f"{'Met' if is_met else 'MISSED'}: {target}", end="\n\n", flush=True)
