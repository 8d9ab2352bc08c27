"""`model_dir`: the checkpoints in it, what stands in for them, and what else is written there."""

import logging
import math
import numbers
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from paralleltrain import checks
from paralleltrain.checkpoint import checkpoint, locations, models, weights
from paralleltrain.estimator.config import RunConfig
from paralleltrain.estimator.profiling import WritingProfiler
from paralleltrain.estimator.spec import EstimatorSpec
from paralleltrain.estimator.warm_start import WarmStartSettings, warm_start
from paralleltrain.listeners import CheckpointListener, Listener, TensorBoardListener
from paralleltrain.system import urls
from paralleltrain.wrapper import ParallelWrapper

logger = logging.getLogger("paralleltrain")

_Path = str | os.PathLike[str]


class SavedWeights(NamedTuple):
    """The weights of a model and of its loss, at a global step."""

    source: urls.Location
    global_step: int
    model: Mapping[str, Any]
    loss: Mapping[str, Any]


class _RoundSummaries(TensorBoardListener):
    # After any such hook, the wrapper has to look at the whole data set again.
    on_epoch_end = Listener.on_epoch_end


class ModelDirectory:
    def __init__(self, path: Path, warm_start: WarmStartSettings | None) -> None:
        self.path = path
        self._warm_start = warm_start
        self._has_tensorboard = True

    def progress(self, verify: bool) -> tuple[int, int]:
        """The global step and the whole epochs so far. Only `verify` reads more than an index."""
        if verify:
            state = found.state if (found := locations.newest_checkpoint(self.path)) else None
        else:
            state = checkpoint.newest_outline(self.path)
        return (_global_step(state), len(state["record"]["history"])) if state else (0, 0)

    def load(self, checkpoint_path: _Path | None = None) -> SavedWeights | None:
        """The weights at that path, or else those of the newest checkpoint here."""
        path = (
            None
            if checkpoint_path is None
            else urls.path_or_url("checkpoint_path", checkpoint_path)
        )
        if path and not locations.is_folder(path):
            return SavedWeights(path, 0, models.read_weights(path), {})
        found = models.checkpoint_at(path) if path else locations.newest_checkpoint(self.path)
        if found is None:
            return None
        entries = models.weights_in(found)
        of_loss = found.state["training"]["loss"]
        return SavedWeights(found.path, _global_step(found.state), entries, (of_loss or [{}])[0])

    def warm_start_if_new(self, spec: EstimatorSpec) -> None:
        if self._warm_start and not checkpoint.numbered(self.path):
            warm_start(spec.model, self._warm_start)

    def restore(self, spec: EstimatorSpec, saved: SavedWeights | None) -> int:
        """To evaluate or predict. Returns the global step."""
        if saved is None:
            if self._warm_start:
                warm_start(spec.model, self._warm_start)
            else:
                logger.warning("%s has no checkpoint, so the model is untrained.", self.path)
            return 0
        # A mode's model may leave out what only training uses, such as an auxiliary head.
        wanted = {name: saved.model.get(name) for name in spec.model.state_dict()}
        weights.refuse(saved.source, weights.differences(wanted, spec.model))
        weights.load_into(spec.model, saved.model)
        if isinstance(spec.loss, nn.Module):
            spec.loss.load_state_dict(saved.loss, strict=False)
        return saved.global_step

    def writers(self, config: RunConfig, wrapper: ParallelWrapper) -> list[Listener]:
        """The listeners that write here during training."""
        hours, seconds = config.keep_checkpoint_every_n_hours, config.save_checkpoints_secs
        saving = CheckpointListener(
            self.path,
            every_batches=config.save_checkpoints_steps,
            every_seconds=seconds,
            keep=config.keep_checkpoint_max or None,
            keep_every=math.ceil(hours * 3600 / seconds) if hours and seconds else None,
        )
        found: list[Listener] = [saving]
        if config.save_summary_steps:
            found += self._summary_writers(self.path, config.save_summary_steps)
        if config.profiling_config and config.profiling_config.enable_profiling:
            found.append(WritingProfiler(config.profiling_config, self.path, wrapper))
        return found

    def write_scores(self, name: str | None, scores: Mapping[str, Any], step: int) -> None:
        scalars = {key: float(v) for key, v in scores.items() if isinstance(v, numbers.Real)}
        for writer in self._summary_writers(self.path / (f"eval_{name}" if name else "eval"), None):
            # Under training's own tags, TensorBoard draws both in one chart.
            writer.write_figures("round", scalars, step)

    def _summary_writers(self, folder: Path, every_steps: int | None) -> list[TensorBoardListener]:
        try:
            return [_RoundSummaries(folder, every_steps)] if self._has_tensorboard else []
        except ImportError:
            self._has_tensorboard = False
            logger.warning("No summaries are written. For those, install tensorboard.")
            return []


def _global_step(state: Mapping[str, Any]) -> int:
    return state["record"]["total"]["batches"]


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
