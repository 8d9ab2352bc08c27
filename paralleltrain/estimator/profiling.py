"""`ProfilingConfig`: a Profiler that writes what it found."""

import csv
import io
import logging
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paralleltrain import checks
from paralleltrain.errors import ParallelTrainError
from paralleltrain.estimator.arguments import by_name
from paralleltrain.estimator.documents import parse_object
from paralleltrain.listeners.base import Event
from paralleltrain.listeners.output import Output
from paralleltrain.profiler import Profiler
from paralleltrain.profiler.report import Operator
from paralleltrain.wrapper import ParallelWrapper

logger = logging.getLogger("paralleltrain")

_TIMED_STEPS = 100
#: Ascend's other options, and why they must be off or empty.
_REFUSED = {
    "aicpu": "torch has no AI CPU, and task_trace times all operators",
    "aic_metrics": "torch has no AI Core counters",
    "fp_point": "the forward pass is found without being named",
    "bp_point": "the backward pass is found without being named",
}


@dataclass(frozen=True)
class ProfilingConfig:
    """Times 100 steps of each call to `train`, after its first round, and writes summary.txt.

    Attributes:
        profiling_options: JSON, or a dict. `output` is the folder, by default "profile" in
            `model_dir`. `task_trace` "on" adds operators.csv, and `training_trace` trace.json.
    """

    enable_profiling: bool = False
    profiling_options: str | Mapping[str, Any] | None = None
    _options: dict[str, Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        checks.flag("enable_profiling", self.enable_profiling)
        vars(self)["_options"] = _checked_options("profiling_options", self.profiling_options)


def _checked_options(name: str, given: Any) -> dict[str, Any]:
    options = parse_object(name, given) if isinstance(given, str) else by_name(name, given)
    for key, value in options.items():
        if key == "output":
            options[key] = checks.folder(key, value)
        elif key in ("task_trace", "training_trace"):
            is_flag = isinstance(value, bool)
            options[key] = value if is_flag else checks.choice(key, value, ["on", "off"]) == "on"
        elif key not in _REFUSED:
            raise ValueError(
                f"There is no profiling option {reprlib.repr(key)}. Use output, task_trace or "
                "training_trace."
            )
        elif value not in ("", "off", False):
            raise ValueError(f"The profiling option {key} is refused, as {_REFUSED[key]}.")
    return options


class WritingProfiler(Profiler):
    def __init__(self, config: ProfilingConfig, model_dir: Path, wrapper: ParallelWrapper) -> None:
        settings = wrapper.settings
        turns = 1 if settings.full_batch else wrapper.placement.awaited_workers
        round_steps = turns * settings.averaging_frequency * settings.accumulate
        self._options = options = config._options
        super().__init__(
            first_batches_to_skip=round_steps,
            max_batch_num=round_steps + _TIMED_STEPS,
            operators=options.get("task_trace", False),
        )
        self._summary = Output(options.get("output", model_dir / "profile") / "summary.txt")

    def on_fit_start(self, event: Event) -> None:
        with self._summary.preparing():
            super().on_fit_start(event)

    def on_fit_end(self, event: Event) -> None:
        try:
            found = self.result
        except ParallelTrainError:
            logger.warning("Nothing was profiled, as training ended with its first round.")
            return
        folder = self._summary.path.parent
        with self._summary.tolerating_failure():
            self._summary.replace(f"{found}\n".encode())
            if self._options.get("training_trace"):
                found.save_trace(folder / "trace.json")
            if self._options.get("task_trace"):
                csv.writer(table := io.StringIO()).writerows([Operator._fields, *found.operators])
                Output(folder / "operators.csv").replace(table.getvalue().encode())
