"""TensorBoard files, where tensorboard is installed."""

import logging
import numbers
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paralleltrain import checks
from paralleltrain.listeners import Listener, TensorBoardListener

logger = logging.getLogger("paralleltrain")


def eval_folder(name: str | None) -> str:
    if name is not None and re.search(r"[/\\\0]", checks.text("name", name)):
        raise ValueError(f"name is part of a folder's, so it cannot be {name!r}. Use no slash.")
    return f"eval_{name}" if name else "eval"


class _RoundSummaries(TensorBoardListener):
    # After any such hook, the wrapper has to look at the whole data set again.
    on_epoch_end = Listener.on_epoch_end


class Summaries:
    def __init__(self) -> None:
        self._is_missing = False

    def listeners(self, folder: Path, every_steps: int | None) -> list[TensorBoardListener]:
        return self._writers(folder, every_steps) if every_steps else []

    def write_scores(self, folder: Path, scores: Mapping[str, Any], step: int) -> None:
        scalars = {name: float(v) for name, v in scores.items() if isinstance(v, numbers.Real)}
        for writer in self._writers(folder, None):
            # Under training's own tags, TensorBoard draws both in one chart.
            writer.write_figures("round", scalars, step)

    def _writers(self, folder: Path, every_steps: int | None) -> list[TensorBoardListener]:
        if self._is_missing:
            return []
        try:
            return [_RoundSummaries(folder, every_steps)]
        except ImportError:
            self._is_missing = True
            logger.warning("No summaries are written. For those, install tensorboard.")
            return []
