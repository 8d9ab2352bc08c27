"""`WarmStartSettings`: some of a model's first weights, from another model's file."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from paralleltrain import checks
from paralleltrain.checkpoint.models import read_weights
from paralleltrain.errors import CheckpointError
from paralleltrain.estimator.arguments import by_name, check_fields, listed
from paralleltrain.estimator.job_file import JobStart
from paralleltrain.system import urls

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
        check_fields(
            self,
            ckpt_to_initialize_from=urls.path_or_url,
            vars_to_warm_start=_expressions,
            var_name_to_prev_var_name=by_name,
        )


def _expressions(name: str, given: Any) -> str | tuple[str, ...]:
    if not (patterns := (given,) if isinstance(given, str) else listed(name, given)):
        raise ValueError(f"{name} is empty. Give it a regular expression.")
    for pattern in patterns:
        try:
            re.compile(checks.text(name, pattern))
        except re.error as error:
            raise ValueError(
                f"{name} takes regular expressions; {pattern!r} is none: {error}."
            ) from None
    return given if isinstance(given, str) else patterns


def warm_start_for(given: Any, job: JobStart | None) -> WarmStartSettings | None:
    if isinstance(given, WarmStartSettings):
        return given
    if given is not None:
        urls.path_or_url("warm_start_from", given)
        return WarmStartSettings(given)
    if job is None or job.warm_start is None:
        return None
    # A scheduler names this folder for a job's first run as well.
    if job.warm_start.is_dir() and not any(job.warm_start.iterdir()):
        logger.warning("%s is empty, so there is no warm start.", job.warm_start)
        return None
    return WarmStartSettings(job.warm_start)


def warm_start(model: nn.Module, settings: WarmStartSettings) -> None:
    own, renamed = model.state_dict(), settings.var_name_to_prev_var_name or {}
    names, patterns = list(own), settings.vars_to_warm_start
    if isinstance(patterns, str):
        patterns = [patterns]
        names = [name for name, _ in model.named_parameters(remove_duplicate=False) if name in own]
    for pattern in patterns:
        if not any(re.match(pattern, name) for name in names):
            raise ValueError(
                f"vars_to_warm_start's {pattern!r} matches the beginning of none of the model's "
                f"names, such as {names[:5]}. Correct it; buffers need a list of expressions."
            )
    chosen = [name for name in names if any(re.match(p, name) for p in patterns)]
    if unused := sorted(renamed.keys() - set(chosen)):
        raise ValueError(
            f"var_name_to_prev_var_name has {unused}, which are not among those to warm-start, "
            f"such as {chosen[:5]}. Its keys are names in the new model."
        )
    source = settings.ckpt_to_initialize_from
    entries, taken = read_weights(source), {}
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


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))
