"""All that a Builder has been told."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from paralleltrain.config import environment
from paralleltrain.config.auto_precision import choose_precision
from paralleltrain.config.job_checks import check_model
from paralleltrain.config.placement import Listening
from paralleltrain.config.settings import Settings, TrainingMode
from paralleltrain.embeddings.placements import TablePlacement
from paralleltrain.input.splitting import Splitter, least_part_for
from paralleltrain.job.compiling.compiler import Compiler
from paralleltrain.job.ema import MovingAverage
from paralleltrain.job.job import Job
from paralleltrain.job.precision import make_scaler
from paralleltrain.listeners.checkpoints import CheckpointListener
from paralleltrain.listeners.framework import Framework
from paralleltrain.optim.groups import optimizers_in

#: With no mode named, any of these asks for averaging.
AVERAGING_SETTINGS = frozenset(
    (
        "averaging_frequency",
        "average_updaters",
        "load_balancing",
        "lr_scaling",
        "outer_optimizer",
        "row_averaging",
        "warm_start",
    )
)
_WORKER_SETTINGS = frozenset(("workers", "devices", "threads_per_worker", "transport"))


@dataclass(frozen=True, eq=False)
class WrapperConfig:
    """Each value has passed its own check. Whether they go together is checked in `build`."""

    model: nn.Module
    optimizer: Any = None
    #: With its interval and monitor.
    scheduler: tuple[Any, str | None, str | None] | None = None
    #: These three go by the names of the Builder's methods.
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    parts: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, Any] = field(default_factory=dict)
    #: The settings that `tune` chose, and may choose again.
    tuned: frozenset[str] = frozenset()
    #: The PARALLELTRAIN_* variables, as `from_env` found them.
    variables: Mapping[str, str] = field(default_factory=dict)
    table_placement: TablePlacement | None = None
    split: Any = None
    ema_uses_buffers: bool = False
    listening: Listening | None = None
    cluster: str | None = None
    listeners: tuple[Any, ...] = ()
    checkpoints: tuple[CheckpointListener, ...] = ()
    framework: Framework | None = None

    def given(self) -> dict[str, Any]:
        """The settings, over those of the environment."""
        from_variables = environment.settings_from(self.variables, outranked=self.settings)
        return {**from_variables, **self.settings}

    def chosen(self) -> Settings:
        """The given settings, and the defaults for the rest."""
        given = self.given()
        asks_for_averaging = (
            not AVERAGING_SETTINGS.isdisjoint([*given, *self.parts])
            or self.table_placement is not None
        )
        default = TrainingMode.AVERAGING if asks_for_averaging else TrainingMode.SYNCHRONOUS
        is_synchronous = given.setdefault("training_mode", default) is TrainingMode.SYNCHRONOUS
        settings = Settings(**{"full_batch": is_synchronous, **given})
        if settings.precision != "auto":
            return settings
        # Hosts that join later may lack what this one has, and all must compute alike.
        if self.listening is not None or self.cluster == "ray":
            return replace(settings, precision="fp32")
        return replace(
            settings, precision=choose_precision(self.model, settings.placement().devices)
        )

    @property
    def names_workers(self) -> bool:
        """Whether anything has been said of where and how the workers are to run."""
        return self.is_distributed or not _WORKER_SETTINGS.isdisjoint(self.given())

    @property
    def is_distributed(self) -> bool:
        return self.listening is not None or self.cluster is not None

    def check_optimizer(self) -> None:
        if self.optimizer is None:
            is_lightning = hasattr(self.model, "training_step")
            raise ValueError(
                "No optimizer is set. Add .optimizer(torch.optim.Adam(model.parameters())), or "
                "another, before build()."
                + " For a LightningModule, begin with integrations.from_lightning."
                * is_lightning
            )

    def is_adversarial(self, optimizer: Any) -> bool:
        """Whether networks may train against each other, as in a GAN."""
        return "train_step" in self.functions and len(optimizers_in(optimizer)) > 1

    def job(self, settings: Settings) -> Job:
        splitter = Splitter(self.split, least_part_for(self.model)) if settings.full_batch else None
        is_order_open = "channels_last" not in self.given()
        if self.metrics and self.framework is not None:
            raise ValueError(
                "metrics needs the model's output, which another framework's step keeps to itself. "
                "Use that framework's own way, such as self.log or compute_metrics."
            )
        if self.metrics and "train_step" in self.functions:
            raise ValueError(
                "metrics needs the built-in step, as a train_step keeps the model's output to "
                "itself. Have that return StepResult(loss, metrics={name: value}) instead."
            )
        if settings.ema is not None and self.table_placement is not None:
            raise ValueError(
                "ema does not go with table_placement, as it would update every row of a placed "
                "table in every step. Leave one of them out."
            )
        if settings.lr_scaling == "auto" and self.table_placement is not None:
            raise ValueError(
                'lr_scaling("auto") does not go with table_placement, as a placed table has no '
                'steps of one worker to scale. Use "sqrt" or "linear", or leave it out.'
            )
        job = Job(
            self.model,
            **self.functions,
            metrics=self.metrics,
            outside=nn.Module(),
            precision=settings.precision,
            max_grad_norm=settings.clip_grad_norm,
            batches_per_step=settings.accumulate,
            table_placement=self.table_placement,
            row_averaging=settings.row_averaging,
            splitter=splitter,
            is_exact=settings.is_exact,
            may_reorder=settings.is_exact and not settings.compile and is_order_open,
            compiler=Compiler() if settings.compile else None,
            ema=None
            if settings.ema is None
            else MovingAverage(settings.ema, self.ema_uses_buffers),
            scaler=None if "train_step" in self.functions else make_scaler(settings.precision),
        )
        check_model(job)
        return job
