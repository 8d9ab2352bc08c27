"""Where a model's weights come from: a checkpoint, or a warm start."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy

from paralleltrain import checks
from paralleltrain.checkpoint import models, weights
from paralleltrain.checkpoint.checkpoint import Checkpoint
from paralleltrain.errors import CheckpointError
from paralleltrain.estimator.arguments import by_name, listed, set_fields
from paralleltrain.estimator.job_file import JobStart
from paralleltrain.estimator.spec import EstimatorSpec

logger = logging.getLogger("paralleltrain")


@dataclass(frozen=True)
class WarmStartSettings:
    """Weights to begin with, for as long as `model_dir` has no checkpoint.

    Attributes:
        ckpt_to_initialize_from: Anything that `load_weights` reads.
        vars_to_warm_start: A regular expression for the beginning of parameters' names. A list
            of them also selects buffers, such as batch normalisation's statistics.
        var_name_to_prev_var_name: For a name in the model, the one that it was saved under.
    """

    ckpt_to_initialize_from: str | os.PathLike[str]
    vars_to_warm_start: str | Sequence[str] = ".*"
    var_name_to_prev_var_name: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.vars_to_warm_start, str):
            set_fields(
                self, vars_to_warm_start=listed("vars_to_warm_start", self.vars_to_warm_start)
            )
        if not self._patterns:
            raise ValueError("vars_to_warm_start is empty. Give it a regular expression.")
        for pattern in self._patterns:
            try:
                re.compile(checks.text("vars_to_warm_start", pattern))
            except re.error as error:
                raise ValueError(
                    f"vars_to_warm_start takes regular expressions; {pattern!r} is none: {error}."
                ) from None
        set_fields(
            self,
            ckpt_to_initialize_from=checks.path(
                "ckpt_to_initialize_from", self.ckpt_to_initialize_from
            ),
            var_name_to_prev_var_name=by_name(
                "var_name_to_prev_var_name", self.var_name_to_prev_var_name
            ),
        )

    @property
    def _patterns(self) -> Sequence[str]:
        given = self.vars_to_warm_start
        return [given] if isinstance(given, str) else given


def warm_start_for(given: Any, job: JobStart | None) -> WarmStartSettings | None:
    if isinstance(given, WarmStartSettings):
        return given
    if given is not None:
        return WarmStartSettings(checks.path("warm_start_from", given))
    if job is None or job.warm_start is None:
        return None
    # A scheduler names this folder for a job's first run as well.
    if job.warm_start.is_dir() and not any(job.warm_start.iterdir()):
        logger.warning("%s is empty, so there is no warm start.", job.warm_start)
        return None
    return WarmStartSettings(job.warm_start)


def warm_start(model: nn.Module, settings: WarmStartSettings) -> None:
    own, renamed = model.state_dict(), settings.var_name_to_prev_var_name or {}
    names = list(own)
    if isinstance(settings.vars_to_warm_start, str):
        names = [name for name, _ in model.named_parameters(remove_duplicate=False) if name in own]
    for pattern in settings._patterns:
        if not any(re.match(pattern, name) for name in names):
            raise ValueError(
                f"vars_to_warm_start's {pattern!r} matches the beginning of none of the model's "
                f"names, such as {names[:5]}. Correct it; buffers need a list of expressions."
            )
    chosen = [name for name in names if any(re.match(p, name) for p in settings._patterns)]
    if unused := sorted(renamed.keys() - set(chosen)):
        raise ValueError(
            f"var_name_to_prev_var_name has {unused}, which are not among those to warm-start, "
            f"such as {chosen[:5]}. Its keys are names in the new model."
        )
    source = settings.ckpt_to_initialize_from
    entries, taken = models.read_weights(source), {}
    for name in chosen:
        if (old := renamed.get(name, name)) not in entries:
            raise CheckpointError(
                f"{source} has no {old!r} to warm-start from; its names begin {list(entries)[:5]}. "
                "Leave it out by vars_to_warm_start, or rename it by var_name_to_prev_var_name."
            )
        if not is_lazy(own[name]) and _shape(entries[old]) != _shape(own[name]):
            raise CheckpointError(
                f"{name} has the shape {_shape(own[name])}, but {old} in {source} has "
                f"{_shape(entries[old])}. Leave it out by vars_to_warm_start."
            )
        taken[name] = entries[old]
    model.load_state_dict(taken, strict=False)
    logger.info("Warm-started %d tensors from %s", len(taken), source)


class Snapshot(NamedTuple):
    """The weights of a model and of its loss, at a global step."""

    source: Path
    global_step: int
    model: Mapping[str, Any]
    loss: Mapping[str, Any]

    @classmethod
    def of(cls, found: Checkpoint) -> "Snapshot":
        entries = models.read_weights(found.path) if found.tables else found.model
        of_loss = found.state["training"]["loss"]
        return cls(found.path, global_step_of(found.state), entries, of_loss[0] if of_loss else {})

    @classmethod
    def at(cls, path: Path) -> "Snapshot":
        if path.is_dir():
            return cls.of(models.checkpoint_at(path))
        return cls(path, 0, models.read_weights(path), {})

    def load_into(self, spec: EstimatorSpec) -> None:
        """A mode's model may leave out what only training uses, such as an auxiliary head."""
        own = spec.model.state_dict().keys() | weights._buffer_places(spec.model).keys()
        entries = {name: value for name, value in self.model.items() if name in own}
        weights.refuse(self.source, weights.differences(entries, spec.model))
        weights.load_into(spec.model, entries)
        if isinstance(spec.loss, nn.Module):
            spec.loss.load_state_dict(self.loss, strict=False)


def global_step_of(state: Mapping[str, Any]) -> int:
    return state["record"]["total"]["batches"]


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))
