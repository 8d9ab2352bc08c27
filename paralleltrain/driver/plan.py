"""The checked plan that follows from a Builder's settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from paralleltrain.config.job_checks import (
    check_finite,
    check_memory,
    check_optimizers,
    check_own_step,
)
from paralleltrain.config.memory_format import to_channels_last
from paralleltrain.config.modes import Parts, choose_syncing, warm_syncing
from paralleltrain.config.optimizers import Scheduling, make_optimizer
from paralleltrain.config.placement import Placement
from paralleltrain.config.settings import Settings
from paralleltrain.config.tables import check_tables
from paralleltrain.config.wrapper_config import WrapperConfig
from paralleltrain.diagnostics import advice
from paralleltrain.job.job import Job
from paralleltrain.launch.cluster.roles import Role, take_role
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.serialization import pickling
from paralleltrain.worker.spec import Syncing


@dataclass(frozen=True)
class Plan:
    """What to train, and how the replicas stay in step."""

    job: Job
    optimizer: Any
    step_schedulers: Sequence[Any]
    sample_schedule: Callable[[int, int], None] | None
    #: For each number of workers, as a death or a join changes that.
    syncing: Callable[[int], Syncing]
    #: What takes its place for the wrapper's first `warm_batches`.
    warm_syncing: Callable[[int], Syncing]
    warm_batches: int
    steps_per_round: int
    is_load_balanced: bool
    batches_per_step: int
    lr_factor: Callable[[int], float]
    max_worker_failures: int
    prefetch: int | None


class Prepared(NamedTuple):
    plan: Plan
    role: Role
    settings: Settings
    scheduling: Scheduling


def prepare(config: WrapperConfig) -> Prepared:
    """Call the factories, and check that all goes together. It starts no worker."""
    settings = config.chosen()
    job = config.job(settings)
    config.check_optimizer()
    optimizer = make_optimizer(config.optimizer, config.model)
    check_optimizers(job, optimizer)
    role = take_role(config.cluster, settings, config.listening)
    syncing_for = choose_syncing(
        settings, Parts(**config.parts), role.workers, config.has_rivals(optimizer)
    )
    _check(job, optimizer, settings, role.placement, syncing_for(role.placement.workers))
    scheduling = Scheduling()
    if config.scheduler is not None:
        scheduling = Scheduling.make(*config.scheduler, optimizer, job)
    if settings.channels_last:
        to_channels_last(config.model, optimizers_in(optimizer))
    plan = Plan(
        job=job,
        optimizer=optimizer,
        step_schedulers=scheduling.per_step,
        sample_schedule=scheduling.by_samples,
        syncing=syncing_for,
        warm_syncing=warm_syncing,
        warm_batches=settings.warm_start,
        steps_per_round=settings.averaging_frequency,
        is_load_balanced=settings.load_balancing,
        batches_per_step=settings.accumulate,
        lr_factor=settings.lr_factor,
        max_worker_failures=settings.max_worker_failures,
        prefetch=settings.prefetch_buffer,
    )
    return Prepared(plan, role, settings, scheduling)


def _check(
    job: Job, optimizer: Any, settings: Settings, placement: Placement, syncing: Syncing
) -> None:
    if syncing.rules or settings.warm_start:
        check_finite(job, optimizer)
    check_tables(job, optimizers_in(optimizer), placement)
    rule_copies = 1 + len(syncing.rules[0].buffers) if syncing.rules else 0
    check_memory(job, optimizer, placement.devices.count("cpu"), placement.workers, rule_copies)
    with job.naming_what_fails_to_pickle(optimizer=optimizer, **{"The sync rule": syncing}):
        advice.on_types_sent(pickling.types_within((job, optimizer, syncing)))
    check_own_step(job, settings.accumulate)
