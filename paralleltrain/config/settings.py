"""The Builder's plain settings: their defaults, their checks, and what follows from them."""

import enum
import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from paralleltrain import checks
from paralleltrain.config.placement import Listening, Placement
from paralleltrain.job.precision import COMPUTE_TYPES
from paralleltrain.system.resources import MOST_WORKERS, divide_cores, usable_cores, visible_gpus

_MOST_THREADS = 1024
_MOST_ACCUMULATED = 65_536
_MOST_PREFETCHED = 1_000_000
_RATE_EXPONENTS = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}


class TrainingMode(enum.Enum):
    """How the replicas stay in step."""

    #: They become their mean, or take an outer optimizer's step towards it.
    AVERAGING = "averaging"
    #: They send each other encoded updates, by the `gradients_accumulator` or the default one.
    SHARED_GRADIENTS = "shared_gradients"
    #: By the rules that the `trainer_factory` creates, or by the `gradients_accumulator`.
    CUSTOM = "custom"


class WorkspaceMode(enum.Enum):
    """What happens to the workers' buffers between calls."""

    #: They are kept, so that the next call starts sooner.
    SINGLE = "single"
    #: They are given back to the system.
    NONE = "none"


@dataclass(frozen=True)
class Settings:
    workers: int | None = None
    devices: tuple[str, ...] | None = None
    threads_per_worker: int | None = None
    prefetch_buffer: int | None = None
    averaging_frequency: int = 1
    average_updaters: bool | None = None
    load_balancing: bool = False
    channels_last: bool = False
    full_batch: bool = False
    row_averaging: str = "all"
    training_mode: TrainingMode = TrainingMode.AVERAGING
    warm_start: int = 0
    report_score_after_averaging: bool = False
    workspace_mode: WorkspaceMode = WorkspaceMode.SINGLE
    lr_scaling: str = "none"
    precision: str = "fp32"
    accumulate: int = 1
    clip_grad_norm: float | None = None
    transport: str = "auto"
    progress: bool = True
    seed: int | None = None
    timeout: float = 600.0
    max_worker_failures: int = 3

    def placement(self, listening: Listening | None = None) -> Placement:
        devices = self.devices or visible_gpus()
        workers, threads = divide_cores(
            usable_cores(), len(devices), self.workers, self.threads_per_worker
        )
        if self.devices and workers < len(self.devices):
            raise ValueError(
                f"workers is {workers}, which leaves some of the {len(self.devices)} devices "
                "unused. Name fewer devices, or leave workers unset."
            )
        return Placement(
            devices=tuple(devices[i % len(devices)] if devices else "cpu" for i in range(workers)),
            threads=threads,
            transport="shm" if self.transport == "auto" else self.transport,
            timeout_seconds=self.timeout,
            listening=listening,
        )

    def lr_factor(self, workers: int) -> float:
        return workers ** _RATE_EXPONENTS[self.lr_scaling]


def _devices(name: str, value: Any) -> tuple[str, ...]:
    example = "such as ['cpu', 'cpu'] or ['cuda:0', 'cuda:1']"
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"{name} takes a list, {example}, not {value!r}.")
    devices = []
    for each in value:
        try:
            device = torch.device("cuda", each) if type(each) is int else torch.device(each)
        except (RuntimeError, TypeError):
            raise ValueError(f"{name} takes devices {example}; {each!r} is not one.") from None
        if device.type != "cpu":
            _check_present(name, device)
        devices.append("cpu" if device.type == "cpu" else f"{device.type}:{device.index or 0}")
    if not 0 < len(devices) <= MOST_WORKERS:
        raise ValueError(f"{name} takes 1 to {MOST_WORKERS} devices, not {len(devices)}.")
    return tuple(devices)


def _check_present(name: str, device: torch.device) -> None:
    module = getattr(torch, device.type, None)
    if not all(hasattr(module, each) for each in ("device_count", "set_device")):
        raise ValueError(
            f"{name} takes 'cpu' and 'cuda' devices, and those of an accelerator that is "
            f"installed, not {str(device)!r}."
        )
    if (device.index or 0) >= (count := torch.get_device_module(device).device_count()):
        raise ValueError(
            f"{name} names {device}, but torch sees {count} {device.type.upper()} device(s) here. "
            "Name one that exists, or 'cpu'."
        )


def _precision(name: str, value: Any) -> str:
    named = next((each for each, dtype in COMPUTE_TYPES.items() if dtype is value), value)
    return checks.choice(name, named, list(COMPUTE_TYPES))


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} takes a number of seconds, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, not {value}.")
    return float(value)


#: For each setting, a function of (name to blame, value) that returns the value to keep.
CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "workers": partial(checks.whole_number, minimum=1, maximum=MOST_WORKERS),
    "devices": _devices,
    "threads_per_worker": partial(checks.whole_number, minimum=1, maximum=_MOST_THREADS),
    "prefetch_buffer": partial(checks.whole_number, minimum=0, maximum=_MOST_PREFETCHED),
    "averaging_frequency": partial(checks.whole_number, minimum=1),
    "average_updaters": checks.flag,
    "load_balancing": checks.flag,
    "channels_last": checks.flag,
    "full_batch": checks.flag,
    "row_averaging": partial(checks.choice, options=["all", "touched"]),
    "report_score_after_averaging": checks.flag,
    "training_mode": partial(checks.member, TrainingMode),
    "warm_start": partial(checks.whole_number, minimum=0),
    "workspace_mode": partial(checks.member, WorkspaceMode),
    "lr_scaling": partial(checks.choice, options=list(_RATE_EXPONENTS)),
    "precision": _precision,
    "accumulate": partial(checks.whole_number, minimum=1, maximum=_MOST_ACCUMULATED),
    "clip_grad_norm": partial(checks.number, above=0),
    "transport": partial(checks.choice, options=["auto", "shm", "zmq", "torch"]),
    "progress": checks.flag,
    "seed": partial(checks.whole_number, minimum=0),
    "timeout": _seconds,
    "max_worker_failures": partial(checks.whole_number, minimum=0),
}
