"""All that a Builder has been told, and the checked plan that follows from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from paralleltrain import advice, environment
from paralleltrain.cluster.roles import Role, take_role
from paralleltrain.embeddings.placements import TablePlacement
from paralleltrain.engine import pickling
from paralleltrain.engine.assignment import Syncing
from paralleltrain.engine.job import (
    Job,
    check_finite,
    check_memory,
    check_model,
    check_optimizers,
    check_own_step,
    optimizers_in,
)
from paralleltrain.engine.placement import Listening, Placement
from paralleltrain.engine.precision import make_scaler
from paralleltrain.engine.sparse.planning import check_tables
from paralleltrain.engine.splitting import Splitter, least_part_for
from paralleltrain.engine.trainer import Plan
from paralleltrain.listeners.checkpoints import CheckpointListener
from paralleltrain.memory_format import to_channels_last
from paralleltrain.modes import Parts, choose_syncing, warm_syncing
from paralleltrain.optimizers import Scheduling, make_optimizer
from paralleltrain.settings import Settings


class Prepared(NamedTuple):
    plan: Plan
    role: Role
    settings: Settings
    scheduling: Scheduling


@dataclass
class Recipe:
    """Each value has passed its own check. Front ends read this rather than the Builder."""

    model: nn.Module
    optimizer: Any = None
    #: With its interval and monitor.
    scheduler: tuple[Any, str, str | None] | None = None
    #: These three go by the names of the Builder's methods.
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, Any] = field(default_factory=dict)
    #: The settings that `tune` chose, and may choose again.
    tuned: set[str] = field(default_factory=set)
    variables: dict[str, str] = field(default_factory=dict)
    table_placement: TablePlacement | None = None
    split: Any = None
    listening: Listening | None = None
    cluster: str | None = None
    listeners: tuple[Any, ...] = ()
    checkpoints: tuple[CheckpointListener, ...] = ()

    def given(self) -> dict[str, Any]:
        """The settings, over those of the environment."""
        return environment.settings_from(self.variables, outranked=self.settings) | self.settings

    def chosen(self) -> Settings:
        return Settings(**self.given())

    def check_optimizer(self) -> None:
        if self.optimizer is None:
            raise ValueError(
                "No optimizer is set. Add .optimizer(torch.optim.Adam(model.parameters())), or "
                "another, before build()."
            )

    def has_rivals(self, optimizer: Any) -> bool:
        """Whether networks may train against each other, as in a GAN."""
        return "train_step" in self.functions and len(optimizers_in(optimizer)) > 1

    def job(self, settings: Settings) -> Job:
        splitter = Splitter(self.split, least_part_for(self.model)) if settings.full_batch else None
        job = Job(
            self.model,
            **self.functions,
            precision=settings.precision,
            max_grad_norm=settings.clip_grad_norm,
            table_placement=self.table_placement,
            row_averaging=settings.row_averaging,
            splitter=splitter,
            scaler=None if "train_step" in self.functions else make_scaler(settings.precision),
        )
        check_model(job)
        return job

    def prepare(self) -> Prepared:
        """Call the factories, and check that all goes together. It starts no worker."""
        settings = self.chosen()
        job = self.job(settings)
        self.check_optimizer()
        optimizer = make_optimizer(self.optimizer, self.model)
        check_optimizers(job, optimizer)
        role = take_role(self.cluster, settings, self.listening)
        syncing_for = choose_syncing(
            settings, Parts(**self.parts), role.workers, self.has_rivals(optimizer)
        )
        _check(job, optimizer, settings, role.placement, syncing_for(role.placement.workers))
        scheduling = Scheduling()
        if self.scheduler is not None:
            scheduling = Scheduling.make(*self.scheduler, optimizer, job)
        if settings.channels_last:
            to_channels_last(self.model, optimizers_in(optimizer))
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
