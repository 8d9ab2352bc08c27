"""The Builder's plain settings: their defaults, their checks, and what follows from them."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, get_args, get_type_hints

import torch

from paralleltrain import checks
from paralleltrain.checks import member
from paralleltrain.config.placement import Listening, Placement
from paralleltrain.job.precision import COMPUTE_TYPES
from paralleltrain.system.resources import (
    MOST_WORKERS,
    divide_cores,
    usable_cores,
    usable_devices,
    visible_gpus,
)

#: Takes the name to blame and a value, and returns the value to keep.
Check = Callable[[str, Any], Any]
# Under "auto", the workers scale each step themselves.
_RATE_EXPONENTS = {"none": 0.0, "sqrt": 0.5, "linear": 1.0, "auto": 0.0}


class TrainingMode(enum.Enum):
    """How the replicas stay in step."""

    #: They share each batch, and take the step that a plain loop would take on it.
    SYNCHRONOUS = "synchronous"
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
    if not usable_devices(device.type):
        raise ValueError(
            f"{name} names {device}, which torch sees but cannot use. Check that its driver is new "
            "enough for this build of torch, or name 'cpu'."
        )


def _precision(name: str, value: Any) -> str:
    named = next((each for each, dtype in COMPUTE_TYPES.items() if dtype is value), value)
    return checks.choice(name, named, [*COMPUTE_TYPES, "auto"])


def _whole(minimum: int, maximum: int | None = None) -> Check:
    return partial(checks.whole_number, minimum=minimum, maximum=maximum)


def _one_of(*options: str) -> Check:
    return partial(checks.choice, options=list(options))


@dataclass(frozen=True)
class Settings:
    """Each field is annotated with its check. The Builder's method of that name explains it."""

    workers: Annotated[int | None, _whole(1, MOST_WORKERS)] = None
    devices: Annotated[tuple[str, ...] | None, _devices] = None
    threads_per_worker: Annotated[int | None, _whole(1, 1024)] = None
    prefetch_buffer: Annotated[int | None, _whole(0, 1_000_000)] = None
    averaging_frequency: Annotated[int, _whole(1)] = 1
    average_updaters: Annotated[bool | None, checks.flag] = None
    load_balancing: Annotated[bool, checks.flag] = False
    channels_last: Annotated[bool, checks.flag] = False
    full_batch: Annotated[bool, checks.flag] = True
    row_averaging: Annotated[str, _one_of("all", "touched")] = "all"
    report_score_after_averaging: Annotated[bool, checks.flag] = False
    training_mode: Annotated[TrainingMode, partial(member, TrainingMode)] = TrainingMode.SYNCHRONOUS
    warm_start: Annotated[int, _whole(0)] = 0
    workspace_mode: Annotated[WorkspaceMode, partial(member, WorkspaceMode)] = WorkspaceMode.SINGLE
    lr_scaling: Annotated[str, _one_of(*_RATE_EXPONENTS)] = "none"
    precision: Annotated[str, _precision] = "fp32"
    compile: Annotated[bool, checks.flag] = False
    accumulate: Annotated[int, _whole(1, 65_536)] = 1
    clip_grad_norm: Annotated[float | None, partial(checks.number, above=0)] = None
    ema: Annotated[float | None, partial(checks.number, at_least=0, below=1)] = None
    transport: Annotated[str, _one_of("auto", "shm", "zmq", "torch")] = "auto"
    progress: Annotated[bool, checks.flag] = True
    seed: Annotated[int | None, _whole(0)] = None
    timeout: Annotated[float, partial(checks.number, above=0)] = 600.0
    max_worker_failures: Annotated[int, _whole(0)] = 3

    @property
    def is_exact(self) -> bool:
        """Whether training is to give a plain loop's result, and so can always be left to one."""
        return self.training_mode is TrainingMode.SYNCHRONOUS and self.full_batch

    def placement(self, listening: Listening | None = None) -> Placement:
        transport = "shm" if self.transport == "auto" else self.transport
        if listening is not None and not listening.local_workers:
            if self.workers or self.devices or self.threads_per_worker:
                raise ValueError(
                    "With local_workers=False, there is no worker here for workers, devices or "
                    "threads_per_worker to describe. Give those to `paralleltrain worker`."
                )
            return Placement((), 1, transport, self.timeout, listening)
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
            transport=transport,
            timeout_seconds=self.timeout,
            listening=listening,
        )

    def lr_factor(self, workers: int) -> float:
        return workers ** _RATE_EXPONENTS[self.lr_scaling]


CHECKS: dict[str, Check] = {
    name: get_args(hint)[1] for name, hint in get_type_hints(Settings, include_extras=True).items()
}
