"""Curves by epoch, drawn without pyplot and its global state."""

import io
import os
from collections.abc import Mapping
from typing import Any

from paralleltrain import checks

#: For each label, the value at each epoch.
Curves = dict[str, dict[int, float]]


def draw(
    panels: Mapping[str, Curves], path: str | os.PathLike[str] | None, best_epoch: int = -1
) -> Any:
    """A Figure with a panel for each title, which a notebook shows by itself."""
    if not panels:
        raise ValueError("There is nothing to plot, as no epoch was completed. Train a whole one.")
    figures = checks.optional_module("matplotlib.figure", "plot", extra="plot")
    figure = figures.Figure(figsize=(6.4, 0.8 + 2.6 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, curves) in zip(column, panels.items(), strict=True):
        for label, points in curves.items():
            axes.plot(list(points), list(points.values()), marker=".", label=label)
        if best_epoch >= 0:
            axes.axvline(best_epoch, color="grey", linestyle=":", label="best epoch")
        axes.set_ylabel(title, parse_math=False)
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
        axes.legend()
    column[-1].set_xlabel("epoch")
    figure.__class__ = type("Figure", (figures.Figure,), {"_repr_png_": _png})
    if path is not None:
        file = checks.file("path", path)
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file)
    return figure


def _png(figure: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
