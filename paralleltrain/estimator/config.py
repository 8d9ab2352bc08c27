"""`RunConfig`."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from paralleltrain import checks
from paralleltrain.estimator.arguments import set_fields
from paralleltrain.estimator.placement import CHIPS, SessionConfig
from paralleltrain.estimator.profiling import ProfilingConfig
from paralleltrain.wrapper import Builder

MIXED_PRECISION, _FULL_PRECISION = "allow_mix_precision", "must_keep_origin_dtype"
_REFUSED_PRECISIONS = {
    "force_fp16": "torch cannot force float16 on every operator",
    "allow_fp32_to_fp16": "torch has float32 for every operator, and never falls back to float16",
}
_CHECKPOINT_SECONDS = 600.0


class _Unset:
    def __repr__(self) -> str:
        return "<unset>"


_UNSET: Any = _Unset()


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """How an Estimator runs. It is immutable; `replace` makes a changed copy.

    A step is one batch, counted over all workers. docs/reference/estimator.md describes each field.
    """

    model_dir: str | os.PathLike[str] | None = None
    tf_random_seed: int | None = None
    save_summary_steps: int | None = 100
    save_checkpoints_steps: int | None = _UNSET
    save_checkpoints_secs: float | None = _UNSET
    keep_checkpoint_max: int | None = 5
    keep_checkpoint_every_n_hours: float | None = None
    log_step_count_steps: int | None = 100
    session_config: SessionConfig | None = None
    iterations_per_loop: int = 1
    precision_mode: str = _FULL_PRECISION
    enable_data_pre_proc: bool = True
    hcom_parallel: bool = False
    profiling_config: ProfilingConfig | None = None
    job_start_file: str | os.PathLike[str] | None = None
    chip: str | None = None
    configure: Callable[[Builder], Any] | None = None

    def __post_init__(self) -> None:
        if self.model_dir is not None:
            set_fields(self, model_dir=os.fspath(checks.folder("model_dir", self.model_dir)))
        job_file = self.job_start_file
        if job_file not in (None, ""):
            set_fields(self, job_start_file=os.fspath(checks.file("job_start_file", job_file)))
        counts = ("save_summary_steps", "keep_checkpoint_max", "log_step_count_steps")
        for name in ("tf_random_seed", *counts):
            if getattr(self, name) is not None:
                set_fields(self, **{name: checks.whole_number(name, getattr(self, name), 0)})
        checks.whole_number("iterations_per_loop", self.iterations_per_loop, 1)
        checks.flag("enable_data_pre_proc", self.enable_data_pre_proc)
        checks.flag("hcom_parallel", self.hcom_parallel)
        if self.session_config is not None:
            checks.instance("session_config", self.session_config, SessionConfig)
        if self.profiling_config is not None:
            checks.instance("profiling_config", self.profiling_config, ProfilingConfig)
        if self.chip is not None:
            set_fields(self, chip=checks.choice("chip", self.chip, CHIPS))
        if self.configure is not None:
            checks.function("configure", self.configure, "f(builder)")
        self._check_precision()
        self._check_checkpoints()

    def replace(self, **changes: Any) -> "RunConfig":
        """A changed copy. Either of `save_checkpoints_steps` and `_secs` clears the other."""
        names = [each.name for each in dataclasses.fields(self)]
        for name in changes.keys() - names:
            hint = checks.suggestion(name, names) or f" It has {', '.join(names)}."
            raise ValueError(f"A RunConfig has no {name}.{hint}")
        periods = ("save_checkpoints_steps", "save_checkpoints_secs")
        if any(changes.get(name) is not None for name in periods):
            changes = dict.fromkeys(periods) | changes
        return dataclasses.replace(self, **changes)

    def _check_precision(self) -> None:
        mode = self.precision_mode
        if reason := _REFUSED_PRECISIONS.get(str(mode).lower()):
            raise ValueError(
                f"precision_mode {mode!r} is refused, as {reason}. Use {MIXED_PRECISION!r} or "
                f"{_FULL_PRECISION!r}."
            )
        options = [_FULL_PRECISION, MIXED_PRECISION]
        set_fields(self, precision_mode=checks.choice("precision_mode", mode, options))

    def _check_checkpoints(self) -> None:
        steps, seconds = self.save_checkpoints_steps, self.save_checkpoints_secs
        if steps is _UNSET and seconds is _UNSET:
            seconds = _CHECKPOINT_SECONDS
        steps = None if steps is _UNSET else steps
        seconds = None if seconds is _UNSET else seconds
        if steps is not None and seconds is not None:
            raise ValueError("Give only one of save_checkpoints_steps and save_checkpoints_secs.")
        if seconds is not None:
            seconds = checks.number("save_checkpoints_secs", seconds, above=0)
        steps = checks.count_or_none("save_checkpoints_steps", steps)
        set_fields(self, save_checkpoints_steps=steps, save_checkpoints_secs=seconds)
        if (hours := self.keep_checkpoint_every_n_hours) is not None:
            checks.number("keep_checkpoint_every_n_hours", hours, above=0)
            if seconds is None:
                raise ValueError(
                    "keep_checkpoint_every_n_hours needs save_checkpoints_secs, as checkpoints are "
                    "kept by their number and not their age. Set that, or leave it out."
                )
