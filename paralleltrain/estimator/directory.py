"""`model_dir`: the checkpoints in it, what stands in for them, and what else is written there."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from paralleltrain import checks
from paralleltrain.checkpoint import checkpoint
from paralleltrain.checkpoint.models import newest_checkpoint
from paralleltrain.estimator.config import RunConfig
from paralleltrain.estimator.profiling import WritingProfiler
from paralleltrain.estimator.restoring import (
    Snapshot,
    WarmStartSettings,
    global_step_of,
    warm_start,
)
from paralleltrain.estimator.spec import EstimatorSpec
from paralleltrain.estimator.summaries import Summaries
from paralleltrain.listeners import CheckpointListener
from paralleltrain.wrapper import ParallelWrapper

logger = logging.getLogger("paralleltrain")

_Path = str | os.PathLike[str]


class Progress(NamedTuple):
    step: int = 0
    #: Whole ones, over the input.
    passes: int = 0

    @classmethod
    def of(cls, state: dict[str, Any] | None) -> "Progress":
        return cls(global_step_of(state), len(state["record"]["history"])) if state else cls()


class ModelDirectory:
    def __init__(self, path: Path, warm_start: WarmStartSettings | None) -> None:
        self.path = path
        self.summaries = Summaries()
        self._warm_start = warm_start

    def progress(self) -> Progress:
        """By the newest checkpoint's index alone, as the fit will read the rest."""
        return Progress.of(checkpoint.newest_outline(self.path))

    def verified_progress(self) -> Progress:
        found = newest_checkpoint(self.path)
        return Progress.of(found.state if found else None)

    def snapshot(self, checkpoint_path: _Path | None = None) -> Snapshot | None:
        if checkpoint_path is not None:
            return Snapshot.at(checks.path("checkpoint_path", checkpoint_path))
        found = newest_checkpoint(self.path)
        return None if found is None else Snapshot.of(found)

    def warm_start_if_new(self, spec: EstimatorSpec) -> None:
        if self._warm_start and not checkpoint.numbered(self.path):
            warm_start(spec.model, self._warm_start)

    def restore(self, spec: EstimatorSpec, snapshot: Snapshot | None) -> int:
        """To evaluate or predict. Returns the global step."""
        if snapshot is not None:
            snapshot.load_into(spec)
            return snapshot.global_step
        if self._warm_start:
            warm_start(spec.model, self._warm_start)
        else:
            logger.warning("%s has no checkpoint, so the model is untrained.", self.path)
        return 0

    def writers(self, config: RunConfig, wrapper: ParallelWrapper) -> list[Any]:
        """The listeners that write here during training."""
        saving = CheckpointListener(
            self.path,
            every_batches=config.save_checkpoints_steps,
            every_seconds=config.save_checkpoints_secs,
            keep=config.keep_checkpoint_max or None,
            keep_every=config._keep_every,
        )
        found = [saving, *self.summaries.listeners(self.path, config.save_summary_steps)]
        if config.profiling_config and config.profiling_config.enable_profiling:
            settings = wrapper.settings
            steps = (
                wrapper.placement.awaited_workers
                * settings.averaging_frequency
                * settings.accumulate
            )
            found.append(WritingProfiler(config.profiling_config, self.path, steps))
        return found


def folder_for(model_dir: _Path | None, config: RunConfig) -> Path:
    given = [checks.folder("model_dir", d) for d in (model_dir, config.model_dir) if d is not None]
    if len(set(given)) > 1:
        raise ValueError(
            f"model_dir is {given[0]}, but the config's is {given[1]}. Give only one of them."
        )
    if given:
        return given[0]
    folder = Path(tempfile.mkdtemp(prefix="paralleltrain-model-")).resolve()
    logger.warning("No model_dir was given, so the temporary folder %s is used.", folder)
    return folder
