"""Device memory that every worker on a host can read and write, with no trip through the host."""

import itertools
import logging
import pickle
from collections.abc import Iterable

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from paralleltrain.transport.collective import Collective

logger = logging.getLogger("paralleltrain")


def share_rows(
    host_rows: np.ndarray, device: torch.device, collective: Collective
) -> list[torch.Tensor] | None:
    """Bytes like `host_rows`, each worker's row on its own device. All workers must call this.

    Returns None, on every worker, unless all can reach all.
    """
    if device.type == "cpu":
        return list(map(torch.from_numpy, host_rows))
    own = torch.full((host_rows.shape[1],), collective.rank, dtype=torch.uint8, device=device)
    synchronize([device])
    devices = [torch.device(each.decode()) for each in collective.all_gather(str(device).encode())]
    handles = collective.all_to_all(_export(own, devices, collective.rank))
    rows = _open(handles, own, collective.rank)
    if not all(collective.all_gather(b"" if rows is None else b"open")):
        return None
    own.zero_()
    return rows


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for this process's work on them, of which other processes' queues know nothing."""
    for device in set(devices):
        if device.type != "cpu":
            torch.get_device_module(device).synchronize(device)


def _export(own: torch.Tensor, devices: list[torch.device], rank: int) -> list[bytes]:
    """A handle for each peer, as torch counts a reference for each; empty ones on failure."""
    try:
        pairs = itertools.permutations(set(devices), 2)
        if all(torch.get_device_module(own.device).can_device_access_peer(*p) for p in pairs):
            ranks = range(len(devices))
            return [b"" if each == rank else pickle.dumps(reduce_tensor(own)) for each in ranks]
    except RuntimeError as error:
        _warn(error)
    return [b""] * len(devices)


def _open(handles: list[bytes], own: torch.Tensor, rank: int) -> list[torch.Tensor] | None:
    rows = []
    try:
        for peer, handle in enumerate(handles):
            if peer == rank:
                rows.append(own)
                continue
            if not handle:
                return None
            rebuild, arguments = pickle.loads(handle)
            rows.append(rebuild(*arguments))
            # Some systems claim peer access, and then copy nothing.
            if not bool((rows[-1].to(own.device) == peer).all()):
                raise RuntimeError(f"worker {peer}'s memory reads wrongly from {own.device}")
    except RuntimeError as error:
        _warn(error)
        return None
    return rows


def _warn(error: Exception) -> None:
    logger.warning("The GPUs cannot share memory, so replicas meet in host memory: %s", error)
