"""The checked plan that follows from a Builder's settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from paralleltrain.config import job_checks
from paralleltrain.config.memory_format import to_channels_last
from paralleltrain.config.modes import (
    choose_strategy,
    suit_to_views,
    with_default_frequency,
    with_default_parts,
)
from paralleltrain.config.optimizers import Scheduling, make_optimizer
from paralleltrain.config.placement import Placement
from paralleltrain.config.settings import Settings
from paralleltrain.config.tables import check_tables
from paralleltrain.config.wrapper_config import WrapperConfig
from paralleltrain.input.probing import Loaders
from paralleltrain.job.compiling.toolchain import check_toolchain
from paralleltrain.job.job import Job
from paralleltrain.launch.cluster.roles import Role, take_role
from paralleltrain.launch.forks import CAN_FORK
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.serialization import pickling
from paralleltrain.state.train_state import TrainState
from paralleltrain.worker.strategies.base import Strategy


@dataclass(frozen=True)
class Plan:
    """How and where to train. Unlike the `TrainState`, it never changes."""

    settings: Settings
    scheduling: Scheduling
    role: Role
    #: For each number of workers, as a death or a join changes that.
    strategy: Callable[[int], Strategy]
    #: Training begins in the driver, which then chooses workers, if any, by what a step costs.
    chooses_workers: bool
    loading_processes: Loaders
    #: There is one accelerator. The model lies on it, where a worker would hold it a second time,
    #: or the host has no room for a worker's snapshots.
    needs_no_workers: bool


def prepare(config: WrapperConfig) -> tuple[Plan, TrainState]:
    """Call the factories, and check that all goes together. It starts no worker."""
    settings = config.chosen()
    job = config.job(settings)
    config.check_optimizer()
    optimizer = make_optimizer(config.optimizer, config.model)
    job_checks.check_optimizers(job, optimizer)
    role = take_role(config.cluster, settings, config.listening)
    workers = role.placement.workers or role.workers
    parts = with_default_parts(settings, config.parts, config.is_adversarial(optimizer))
    # A placed table steps once a round, so longer rounds would train it less.
    if "averaging_frequency" not in config.given() and config.table_placement is None:
        settings = with_default_frequency(settings, parts)
    strategy = choose_strategy(settings, parts, role.workers)
    strategy = suit_to_views(strategy, settings, optimizers_in(optimizer))
    is_on_cpu = job.device.type == "cpu" and set(role.placement.devices) == {"cpu"}
    chooses_workers = job.is_exact and is_on_cpu and not config.names_workers
    is_at_home = [torch.device(each) for each in role.placement.devices] == [job.device]
    is_alone = job.is_exact and workers == 1 and not (is_on_cpu or config.names_workers)
    is_alone = is_alone and (is_at_home or job_checks.lacks_memory(job, optimizer, role.placement))
    _check(job, optimizer, settings, role.placement, strategy(workers), chooses_workers or is_alone)
    scheduling = Scheduling()
    if config.scheduler is not None:
        scheduling = Scheduling.make(*config.scheduler, optimizer, job)
    if settings.channels_last:
        to_channels_last(config.model, optimizers_in(optimizer))
    state = TrainState(job, optimizer, scheduling.schedulers, workers, strategy(workers))
    is_local = job.is_exact and is_on_cpu and role.placement.listening is None
    is_local &= config.split is None
    may_fork = CAN_FORK and settings.prefetch_buffer != 0
    processes = Loaders(workers if is_local and (may_fork or not chooses_workers) else 0)
    is_on_devices = "cpu" not in role.placement.devices and role.placement.listening is None
    if is_on_devices and may_fork and not is_alone and config.split is None:
        processes = Loaders(math.inf, True, workers == 1 or not settings.full_batch)
    return Plan(settings, scheduling, role, strategy, chooses_workers, processes, is_alone), state


def _check(
    job: Job,
    optimizer: Any,
    settings: Settings,
    placement: Placement,
    strategy: Strategy,
    begins_in_driver: bool,
) -> None:
    if strategy.owns_weights or settings.warm_start:
        job_checks.check_finite(job, optimizer)
    job_checks.check_devices(job, placement)
    check_tables(job, optimizers_in(optimizer), placement)
    if not begins_in_driver:
        copies = strategy.owns_weights + len(strategy.buffers)
        job_checks.check_memory(job, optimizer, placement, copies)
    if not job.is_exact:
        with job.naming_what_fails_to_pickle(optimizer=optimizer, **{"The sync rule": strategy}):
            pickling.fingerprint((job, optimizer, strategy))
    if settings.compile and not placement.is_headless:
        check_toolchain(placement.devices)
    job_checks.check_own_step(job)
