"""`RunConfig`, and the `SessionConfig` in it."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from paralleltrain import checks
from paralleltrain.config.settings import CHECKS
from paralleltrain.estimator import documents
from paralleltrain.estimator.arguments import check_fields, listed
from paralleltrain.estimator.profiling import ProfilingConfig
from paralleltrain.wrapper import Builder

MIXED_PRECISION, _FULL_PRECISION = "allow_mix_precision", "must_keep_origin_dtype"
_REFUSED_PRECISIONS = {
    "force_fp16": "torch cannot force float16 on every operator",
    "allow_fp32_to_fp16": "torch has float32 for every operator, and never falls back to float16",
}
_CHECKPOINT_SECONDS = 600.0
_PERIODS = ("save_checkpoints_steps", "save_checkpoints_secs")
_UNSET: Any = ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class SessionConfig:
    """Workers, their threads and their devices. None leaves a choice to the Builder.

    Attributes:
        intra_op_parallelism_threads: Each worker's threads. 0 is the same as None.
        visible_device_list: The accelerators to use, as "0,2" or [0, 2].
        allow_soft_placement: Train on the CPU, with a warning, if the chip is absent.
        log_device_placement: Print each worker's device to standard error.
    """

    workers: int | None = None
    intra_op_parallelism_threads: int | None = None
    visible_device_list: str | Sequence[int] | None = None
    allow_soft_placement: bool = False
    log_device_placement: bool = False

    def __post_init__(self) -> None:
        threads = CHECKS["threads_per_worker"]
        check_fields(
            self,
            workers=CHECKS["workers"],
            intra_op_parallelism_threads=lambda name, n: n and threads(name, n),
            visible_device_list=_device_numbers,
            allow_soft_placement=checks.flag,
            log_device_placement=checks.flag,
        )


def _device_numbers(name: str, given: Any) -> tuple[int, ...] | None:
    parts = given.split(",") if isinstance(given, str) else listed(name, given)
    return tuple(documents.whole_number(f"One of {name}", n) for n in parts if n != "") or None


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
    iterations_per_loop: int | None = None
    precision_mode: str = _FULL_PRECISION
    enable_data_pre_proc: bool = True
    hcom_parallel: bool = False
    profiling_config: ProfilingConfig | None = None
    job_start_file: str | os.PathLike[str] | None = None
    chip: str | None = None
    configure: Callable[[Builder], Any] | None = None

    def __post_init__(self) -> None:
        whole = partial(checks.whole_number, minimum=0)
        positive = partial(checks.number, above=0)
        unset = [name for name in _PERIODS if getattr(self, name) is _UNSET]
        vars(self).update(dict.fromkeys(unset))
        if len(unset) == len(_PERIODS):
            vars(self).update(save_checkpoints_secs=_CHECKPOINT_SECONDS)
        check_fields(
            self,
            model_dir=lambda name, path: os.fspath(checks.folder(name, path)),
            tf_random_seed=whole,
            save_summary_steps=whole,
            save_checkpoints_steps=checks.count_or_none,
            save_checkpoints_secs=positive,
            keep_checkpoint_max=whole,
            keep_checkpoint_every_n_hours=positive,
            log_step_count_steps=whole,
            session_config=partial(checks.instance, kind=SessionConfig),
            iterations_per_loop=partial(checks.whole_number, minimum=1),
            precision_mode=_precision_mode,
            enable_data_pre_proc=checks.flag,
            hcom_parallel=checks.flag,
            profiling_config=partial(checks.instance, kind=ProfilingConfig),
            job_start_file=lambda name, path: path and os.fspath(checks.file(name, path)),
            chip=partial(checks.choice, options=["cpu", "gpu", "npu"]),
            configure=partial(checks.function, form="f(builder)"),
        )
        if self.save_checkpoints_steps and self.save_checkpoints_secs:
            raise ValueError("Give only one of save_checkpoints_steps and save_checkpoints_secs.")
        if self.keep_checkpoint_every_n_hours and not self.save_checkpoints_secs:
            raise ValueError(
                "keep_checkpoint_every_n_hours needs save_checkpoints_secs, as checkpoints are "
                "kept by their number and not their age. Set that, or leave it out."
            )

    def replace(self, **changes: Any) -> "RunConfig":
        """A changed copy. Either of `save_checkpoints_steps` and `_secs` clears the other."""
        names = [each.name for each in dataclasses.fields(self)]
        for name in changes.keys() - names:
            hint = checks.suggestion(name, names) or f" It has {', '.join(names)}."
            raise ValueError(f"A RunConfig has no {name}.{hint}")
        if any(changes.get(name) is not None for name in _PERIODS):
            changes = dict.fromkeys(_PERIODS) | changes
        return dataclasses.replace(self, **changes)


def _precision_mode(name: str, mode: Any) -> str:
    if reason := _REFUSED_PRECISIONS.get(str(mode).lower()):
        raise ValueError(
            f"{name} {mode!r} is refused, as {reason}. Use {MIXED_PRECISION!r} or "
            f"{_FULL_PRECISION!r}."
        )
    return checks.choice(name, mode, [_FULL_PRECISION, MIXED_PRECISION])
