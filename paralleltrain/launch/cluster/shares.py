"""A rank's part of its node's cores and GPUs."""

from dataclasses import replace

from paralleltrain.config.settings import Settings
from paralleltrain.launch.cluster.discovery import Rank
from paralleltrain.system.resources import divide_cores, visible_gpus


def share_of(settings: Settings, rank: Rank) -> Settings:
    """`workers` counts one rank's; `devices` names the node's, which its ranks take in turn."""
    devices = settings.devices or visible_gpus()
    if devices and rank.shares_gpus:
        devices = devices[rank.local_number % len(devices) :: rank.local_size]
    workers, threads = divide_cores(
        rank.cores, len(devices), settings.workers, settings.threads_per_worker
    )
    return replace(
        settings,
        # Only devices that the user has named must all be used.
        devices=devices if settings.devices else devices[:workers] or None,
        workers=workers,
        threads_per_worker=threads,
    )
