"""A rank's part of its node's cores and GPUs."""

from dataclasses import replace

import torch

from paralleltrain.cluster.discovery import Rank
from paralleltrain.settings import Settings


def share_of(settings: Settings, rank: Rank) -> Settings:
    """`workers` counts one rank's; `devices` names the node's, which its ranks take in turn."""
    gpus = tuple(f"cuda:{index}" for index in range(torch.cuda.device_count()))
    devices = settings.devices or gpus
    if devices and rank.shares_gpus:
        devices = devices[rank.local_number % len(devices) :: rank.local_size]
    by_cores = max(rank.cores // (settings.threads_per_worker or 1), 1)
    workers = settings.workers or len(devices) or by_cores
    return replace(
        settings,
        # Only devices that the user has named must all be used.
        devices=devices if settings.devices else devices[:workers] or None,
        workers=workers,
        threads_per_worker=settings.threads_per_worker or max(rank.cores // workers, 1),
    )
