"""The suite's pictures."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import accuracy, loops, real
from benchmarks.contenders import OURS, TUNED
from benchmarks.real import tables

_COLOURS = {OURS: "tab:red", loops.LIMIT: "black"}
_HEADLINE_COLOURS = {
    real.TUNED: "#c4c9cf",
    real.DDP: "#858d96",
    real.OURS: "tab:red",
    real.AUTO: "#f08c4b",
    real.COMPILED: "#7a1618",
}


def draw(results: Mapping[str, Any], folder: Path) -> None:
    if found := results.get("accuracy"):
        times = {
            t: {n: accuracy.seconds_of(s) for n, s in each.items()} for t, each in found.items()
        }
        _bars(times, "Seconds to the target, warm (shorter is better)", folder / "accuracy.png")
    if found := results.get("throughput"):
        _bars(found, "Samples/s (longer is better)", folder / "throughput.png")
    if found := results.get("collective"):
        _curves(found, folder / "collective.png")


def headline(runs: tables.Runs, path: Path) -> None:
    """A group of bars for each job, and one for their mean."""
    groups = tables.speed_ups(runs, "seconds")
    names = [name for name in _HEADLINE_COLOURS if any(name in each for each in groups.values())]
    figure = Figure((10, 4.2), layout="constrained")
    axes, width = figure.subplots(), 0.84 / max(len(names), 1)
    for number, name in enumerate(names):
        style = {"color": _HEADLINE_COLOURS[name], "error_kw": {"lw": 0.7}}
        for place, each in enumerate(groups.values()):
            if values := each.get(name):
                at = place + (number - (len(names) - 1) / 2) * width
                median, low, high = statistics.median(values), min(values), max(values)
                bar = axes.bar(at, median, width, yerr=[[median - low], [high - median]], **style)
                axes.bar_label(bar, fmt="%.2f", fontsize=6.5, padding=1)
        bar.set_label(real.CONTENDERS[name])
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="as written", zorder=0)
    axes.set_xticks(range(len(groups)), list(groups))
    axes.get_xticklabels()[-1].set_fontweight("bold")
    axes.set_title("Speed-up over the script as written, from start to exit (higher is better)")
    axes.set_ylabel("times as fast: median and range")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def _bars(panels: Mapping[str, Mapping[str, Sequence[float]]], title: str, path: Path) -> None:
    names = list(dict.fromkeys(name for panel in panels.values() for name in panel))
    figure = Figure((2.6 + 1.9 * len(panels), 1.1 + 0.24 * len(names)), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (task, panel) in zip(row, panels.items(), strict=True):
        for name, values in panel.items():
            if (median := statistics.median(values)) < math.inf:
                highest = max(each for each in values if each < math.inf)
                colour = _COLOURS.get(name, "tab:blue" if name.endswith(TUNED) else "lightgrey")
                spread = [[median - min(values)], [highest - median]]
                axes.barh(names.index(name), median, xerr=spread, color=colour, ecolor="grey")
        axes.set_title(task)
        axes.locator_params(axis="x", nbins=3)
    row[0].set_yticks(range(len(names)), names)
    row[0].invert_yaxis()
    figure.supxlabel(f"{title}: median and range", fontsize="medium")
    figure.savefig(path, dpi=90)


def _curves(times: Mapping[str, Mapping[str, Sequence[float]]], path: Path) -> None:
    figure = Figure((6, 3.6), layout="constrained")
    axes, sizes = figure.subplots(), sorted(times, key=int)
    for name in times[sizes[0]]:
        medians = [statistics.median(times[size][name]) for size in sizes]
        axes.loglog(list(map(int, sizes)), medians, marker=".", label=name)
    axes.set(xlabel="floats", ylabel="milliseconds for an all-reduce")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=90)
