"""`ProfilingConfig`: a Profiler that writes what it found."""

import csv
import io
import logging
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from paralleltrain import checks
from paralleltrain.errors import ParallelTrainError
from paralleltrain.estimator.arguments import by_name, set_fields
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


class _Options(NamedTuple):
    output: Path | None
    task_trace: bool
    training_trace: bool


@dataclass(frozen=True)
class ProfilingConfig:
    """Times 100 steps of each call to `train`, after its first round, and writes summary.txt.

    Attributes:
        profiling_options: JSON, or a dict. `output` is the folder, by default "profile" in
            `model_dir`. `task_trace` "on" adds operators.csv, and `training_trace` trace.json.
    """

    enable_profiling: bool = False
    profiling_options: str | Mapping[str, Any] | None = None
    _options: _Options = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        checks.flag("enable_profiling", self.enable_profiling)
        given, name = self.profiling_options, "profiling_options"
        options = parse_object(name, given) if isinstance(given, str) else by_name(name, given)
        for key, value in options.items():
            if key in _REFUSED and value not in ("", "off", False):
                raise ValueError(f"The profiling option {key} is refused, as {_REFUSED[key]}.")
            if key not in (*_REFUSED, *_Options._fields):
                raise ValueError(
                    f"There is no profiling option {reprlib.repr(key)}. Use "
                    f"{', '.join(_Options._fields)}."
                )
        output = checks.folder("output", options["output"]) if "output" in options else None
        switches = (_switch(key, options.get(key, False)) for key in _Options._fields[1:])
        set_fields(self, _options=_Options(output, *switches))


def _switch(name: str, value: Any) -> bool:
    return value if isinstance(value, bool) else checks.choice(name, value, ["on", "off"]) == "on"


class WritingProfiler(Profiler):
    def __init__(self, config: ProfilingConfig, model_dir: Path, wrapper: ParallelWrapper) -> None:
        settings, workers = wrapper.settings, wrapper.placement.awaited_workers
        round_steps = workers * settings.averaging_frequency * settings.accumulate
        self._options = options = config._options
        super().__init__(
            first_batches_to_skip=round_steps,
            max_batch_num=round_steps + _TIMED_STEPS,
            operators=options.task_trace,
        )
        self._summary = Output((options.output or model_dir / "profile") / "summary.txt")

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
            if self._options.training_trace:
                found.save_trace(folder / "trace.json")
            if self._options.task_trace:
                csv.writer(table := io.StringIO()).writerows([Operator._fields, *found.operators])
                Output(folder / "operators.csv").replace(table.getvalue().encode())
