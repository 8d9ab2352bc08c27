"""Where workers run: from the chip, the `SessionConfig` and a job start file."""

import contextlib
import importlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from paralleltrain import checks
from paralleltrain.builder import launcher_rank
from paralleltrain.config.settings import CHECKS
from paralleltrain.estimator import documents
from paralleltrain.estimator.arguments import listed, set_fields
from paralleltrain.estimator.job_file import JobStart

logger = logging.getLogger("paralleltrain")

#: For each accelerator, torch's name and what it needs.
_ACCELERATORS = {
    "gpu": ("cuda", "a CUDA or ROCm build of torch, and the GPU's driver"),
    "npu": ("npu", "torch_npu, and Ascend's CANN toolkit and driver"),
}
CHIPS = ("cpu", *_ACCELERATORS)


@dataclass(frozen=True, kw_only=True)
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
        if self.workers is not None:
            CHECKS["workers"]("workers", self.workers)
        if self.intra_op_parallelism_threads not in (None, 0):
            name = "intra_op_parallelism_threads"
            CHECKS["threads_per_worker"](name, self.intra_op_parallelism_threads)
        checks.flag("allow_soft_placement", self.allow_soft_placement)
        checks.flag("log_device_placement", self.log_device_placement)
        set_fields(self, visible_device_list=tuple(self._visible) or None)

    @property
    def _visible(self) -> list[int]:
        given, name = self.visible_device_list, "visible_device_list"
        parts = given.split(",") if isinstance(given, str) else listed(name, given)
        return [documents.whole_number(f"One of {name}", each) for each in parts if each != ""]


def placement_calls(
    chip: str | None, session: SessionConfig, job: JobStart | None
) -> dict[str, Any]:
    """Arguments for the Builder's methods, by name; None where it decides."""
    workers, ids, is_cluster = session.workers, session._visible, False
    if chip == "cpu" and ids:
        raise ValueError("visible_device_list has no effect with chip='cpu'. Leave one out.")
    chip = chip or ("gpu" if ids or (job and torch.cuda.device_count()) else None)
    if job is not None:
        own, is_cluster = _own_devices(job)
        if workers not in (None, len(own)):
            raise ValueError(
                f"session_config has {workers} workers, but {job.source} gives this process "
                f"{len(own)}. Leave workers out."
            )
        if ids and max(own) >= len(ids):
            raise ValueError(
                f"{job.source} names device {max(own)}, but only {len(ids)} are in "
                "visible_device_list. List more, or leave it out."
            )
        workers, ids = len(own), [ids[each] for each in own] if ids else own
    return {
        "workers": workers,
        "devices": chip and _devices(chip, ids, workers, session),
        "threads_per_worker": session.intra_op_parallelism_threads or None,
        "cluster": "auto" if is_cluster else None,
    }


def _devices(chip: str, ids: list[int], workers: int | None, session: SessionConfig) -> list[str]:
    if chip == "cpu":
        return ["cpu"]
    kind, needs = _ACCELERATORS[chip]
    if count := _device_count(kind):
        devices = [f"{kind}:{each}" for each in ids or range(count)[:workers]]
        return list(CHECKS["devices"]("The configuration", devices))
    absence = f"torch sees no {chip.upper()} here"
    if not session.allow_soft_placement:
        raise ValueError(
            f"The configuration asks for chip={chip!r}, but {absence}. Install {needs}; or use "
            "chip='cpu', or SessionConfig(allow_soft_placement=True)."
        )
    logger.warning("Using the CPU, as %s. That needs %s.", absence, needs)
    return ["cpu"]


def _device_count(kind: str) -> int:
    if kind == "npu" and not hasattr(torch, kind):
        with contextlib.suppress(ImportError):
            importlib.import_module("torch_npu")  # It registers the device with torch.
    return getattr(torch, kind).device_count() if hasattr(torch, kind) else 0


def _own_devices(job: JobStart) -> tuple[list[int], bool]:
    """The devices of this process's workers, and whether other processes have the rest."""
    servers = list(dict.fromkeys(each.server for each in job.ranks))
    rank, size = launcher_rank()
    if size == 1:
        if len(servers) > 1:
            raise ValueError(
                f"{job.source} lists {len(servers)} servers, but no launcher started this script "
                "on them. Start it with torchrun or srun, with a process on each."
            )
        if job.own_rank:
            raise ValueError(
                f"{job.source} makes this process rank {job.own_rank}, but one process runs all of "
                "a server's workers. Start the script once, as rank 0, or with torchrun or srun."
            )
        return [each.device for each in job.ranks], False
    if size == len(servers):
        return [each.device for each in job.ranks if each.server == servers[rank]], True
    if size == len(job.ranks):
        return [job.ranks[rank].device], True
    raise ValueError(
        f"The launcher started {size} processes, but {job.source} lists {len(job.ranks)} "
        f"device(s) on {len(servers)} server(s). Start one for each server, or for each device."
    )
