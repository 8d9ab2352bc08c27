"""Where workers run: from a RunConfig and a job start file."""

import contextlib
import importlib
import logging
from typing import Any

import torch

from paralleltrain.builder import launcher_rank
from paralleltrain.config.settings import CHECKS
from paralleltrain.estimator.config import RunConfig, SessionConfig
from paralleltrain.estimator.job_file import JobStart
from paralleltrain.system.resources import usable_devices

logger = logging.getLogger("paralleltrain")

#: For each accelerator, torch's name and what it needs.
_ACCELERATORS = {
    "gpu": ("cuda", "a CUDA or ROCm build of torch, and the GPU's driver"),
    "npu": ("npu", "torch_npu, and Ascend's CANN toolkit and driver"),
}


def placement_calls(config: RunConfig, job: JobStart | None) -> dict[str, Any]:
    """Arguments for the Builder's methods, by name; None where it decides."""
    session = config.session_config or SessionConfig()
    ids: Any = session.visible_device_list
    chip, workers, is_cluster = config.chip, session.workers, False
    if chip == "cpu" and ids:
        raise ValueError("visible_device_list has no effect with chip='cpu'. Leave one out.")
    chip = chip or ("gpu" if ids or (job and usable_devices("cuda")) else None)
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
    if kind == "npu" and not hasattr(torch, kind):
        with contextlib.suppress(ImportError):
            importlib.import_module("torch_npu")  # It registers the device with torch.
    if count := usable_devices(kind):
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
