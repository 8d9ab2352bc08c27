"""The methods of `ParallelWrapper.Builder` that collect a `WrapperConfig`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from paralleltrain import checks
from paralleltrain.config import environment
from paralleltrain.config.modes import check_part
from paralleltrain.config.placement import ENGINES, Listening
from paralleltrain.config.settings import CHECKS, TrainingMode, WorkspaceMode
from paralleltrain.config.wrapper_config import WrapperConfig
from paralleltrain.embeddings.placements import TablePlacement, check_placement
from paralleltrain.input.splitting import check_marks
from paralleltrain.launch.cluster.discovery import discover
from paralleltrain.listeners.base import check_listeners
from paralleltrain.listeners.checkpoints import CheckpointListener
from paralleltrain.metrics.functions import name_batch_metrics
from paralleltrain.sync import BlockMomentum, OuterNesterov, SyncRule, TrainerContext
from paralleltrain.sync.encoded import ResidualClipping, ThresholdAlgorithm
from paralleltrain.worker.strategies.base import Strategy

if TYPE_CHECKING:
    from typing_extensions import Self


class ConfigBuilder:
    """Checks each setting as it is given. `wrapper.Builder` adds `build`."""

    def __init__(self, model: nn.Module) -> None:
        advice = "To train several modules, put them in an nn.ModuleDict."
        self._config = WrapperConfig(checks.model(model, advice))

    @classmethod
    def from_config(cls, config: WrapperConfig) -> Self:
        """A Builder that starts from another's `config`."""
        builder = cls(config.model)
        builder._config = config
        return builder

    @property
    def config(self) -> WrapperConfig:
        """What the Builder has been told so far. Later calls do not change this value."""
        return self._config

    def optimizer(self, optimizer: Any) -> Self:
        """An optimizer, a factory `f(model)`, or a dict of either by name. Required."""
        return self._update(optimizer=optimizer)

    def loss(self, loss: Callable[[Any, Any], torch.Tensor]) -> Self:
        """`loss(output, target)`, one number for the batch. Unset, the output's own is used."""
        return self._function("loss", loss, "f(output, target)")

    def train_step(self, step: Callable[[Any, Any, Any], Any]) -> Self:
        """`step(model, batch, optimizer)` does a whole step, and returns a loss or StepResult.

        It returns None for a batch that it skips.
        """
        return self._function("train_step", step, "f(model, batch, optimizer)")

    def eval_step(self, step: Callable[[Any, Any], Any]) -> Self:
        """`step(model, batch)` scores a batch for `evaluate`, as a loss or StepResult."""
        return self._function("eval_step", step, "f(model, batch)")

    def predict_step(self, step: Callable[[Any, Any], Any]) -> Self:
        """`step(model, batch)` gives a batch's output for `predict`."""
        return self._function("predict_step", step, "f(model, batch)")

    def batch_weight(self, weight: Callable[[Any], Any]) -> Self:
        """`weight(batch)` is what it counts for. Default: what its loss is a mean over."""
        return self._function("batch_weight", weight, "f(batch)")

    def transform_batch(self, transform: Callable[[Any], Any]) -> Self:
        """`transform(batch)` gives the batch to train on, as in mixup. It sees the whole batch.

        It must keep the number of samples. Evaluation and prediction do not use it.
        """
        return self._function("transform_batch", transform, "f(batch)")

    def metrics(self, metrics: Any) -> Self:
        """What to measure on the built-in step's outputs, and in `fit`'s validation.

        Each is "accuracy", "mae", "mse" or a function `f(output, target)`. A dict gives the keys.
        """
        return self._update(metrics=name_batch_metrics(metrics))

    def scheduler(
        self, scheduler: Any, interval: str | None = None, monitor: str | None = None
    ) -> Self:
        """A scheduler, a factory `f(optimizer)`, or a dict of either.

        Args:
            interval: "step" steps it once per step, whichever worker takes that; or "epoch".
                "sample" takes a function `f(optimizer, samples_before, samples)` instead, which
                sets the hyperparameters of a step of so many samples. Unset, it is "step", but
                `fit` refuses a schedule that would run its course within the first epoch of
                several. A scheduler whose `step` takes the epoch, as timm's do, is given that.
            monitor: The figure for ReduceLROnPlateau, which always steps per epoch. By default
                "val_loss", or "loss" in a fit without validation.
        """
        if monitor is not None and not isinstance(monitor, str):
            raise TypeError(f"monitor takes a name such as 'val_loss', not {monitor!r}.")
        if interval is not None:
            interval = checks.choice("interval", interval, ["step", "epoch", "sample"])
        return self._update(scheduler=(scheduler, interval, monitor))

    def workers(self, count: int) -> Self:
        """The number of worker processes. Default: one per GPU, else chosen for the job."""
        return self._set("workers", count)

    def devices(self, devices: Iterable[str | int | torch.device]) -> Self:
        """Worker i runs on `devices[i % len(devices)]`."""
        return self._set("devices", devices)

    def threads_per_worker(self, count: int) -> Self:
        """Each worker's torch threads. Default: the usable cores, divided among the workers."""
        return self._set("threads_per_worker", count)

    def prefetch_buffer(self, batches: int) -> Self:
        """Batches read ahead of those being trained, for all workers together. 0 is off."""
        return self._set("prefetch_buffer", batches)

    def averaging_frequency(self, steps: int) -> Self:
        """Steps that each worker takes between exchanges. With no mode named, it averages.

        The default is 8 for a `sync.DecayingTopKAccumulator`, and otherwise 1.
        """
        return self._set("averaging_frequency", steps)

    def average_updaters(self, average: bool) -> Self:
        """Whether optimizer state is averaged too. Default: in plain averaging only."""
        return self._set("average_updaters", average)

    def load_balancing(self, balance: bool) -> Self:
        """Whether faster workers take more steps, so that a slow one holds no one up.

        A seed then no longer fixes the run's bits. Default: False.
        """
        return self._set("load_balancing", balance)

    def channels_last(self, convert: bool) -> Self:
        """Whether `build` puts the model's 4-D weights in torch.channels_last.

        Unset, they stay, and the synchronous mode uses that order only inside its steps on a CPU.
        """
        return self._set("channels_last", convert)

    def full_batch(self, is_global: bool, split: Any = None) -> Self:
        """Whether each batch is the global one, to be split among the workers.

        The default is True in the synchronous mode, and False in the others.

        Args:
            split: Shaped like a batch, with True for an input to split and False for one that
                each worker gets whole. By default, those as long as the first are split.
        """
        if split is not None and is_global is False:
            raise ValueError("split has no effect under full_batch(False). Leave it out.")
        return self._update(split=check_marks(split))._set("full_batch", is_global)

    def table_placement(self, placement: TablePlacement | None) -> Self:
        """Where embeddings with sparse=True live. Default: None, for a replica on each worker."""
        return self._update(table_placement=check_placement(placement))

    def row_averaging(self, over: str) -> Self:
        """Average a table's row over "all" workers (the default), or those that "touched" it."""
        return self._set("row_averaging", over)

    def training_mode(self, mode: TrainingMode | Strategy) -> Self:
        """How the replicas stay in step. Default: SYNCHRONOUS, unless averaging is set up."""
        parts = {name: part for name, part in self._config.parts.items() if name != "strategy"}
        if isinstance(mode, Strategy):  # A way of stepping that is no mode yet.
            parts["strategy"], mode = mode, TrainingMode.CUSTOM
        return self._set("training_mode", mode)._update(parts=parts)

    def gradients_accumulator(self, accumulator: SyncRule) -> Self:
        """The rule by which updates are shared. Default: `sync.DecayingTopKAccumulator()`."""
        return self._part("gradients_accumulator", accumulator)

    def threshold_algorithm(self, algorithm: ThresholdAlgorithm) -> Self:
        """How an EncodedGradientsAccumulator moves its threshold. Setting it implies one."""
        return self._part("threshold_algorithm", algorithm)

    def residual_post_processor(self, processor: ResidualClipping) -> Self:
        """How an EncodedGradientsAccumulator bounds its residual. Setting it implies one."""
        return self._part("residual_post_processor", processor)

    def trainer_factory(self, context: TrainerContext) -> Self:
        """What gives each worker its sync rule. Default: `SymmetricTrainerContext()`."""
        return self._part("trainer_factory", context)

    def outer_optimizer(self, optimizer: BlockMomentum | OuterNesterov) -> Self:
        """When averaging, what turns each round's mean change into a step."""
        return self._part("outer_optimizer", optimizer)

    def warm_start(self, batches: int) -> Self:
        """Train the wrapper's first `batches` synchronously, as DDP does. Default: 0."""
        return self._set("warm_start", batches)

    def report_score_after_averaging(self, report: bool) -> Self:
        """Whether each round's loss is logged, at level INFO. Default: False."""
        return self._set("report_score_after_averaging", report)

    def workspace_mode(self, mode: WorkspaceMode) -> Self:
        """Whether buffers are kept between calls (SINGLE, the default) or given back (NONE)."""
        return self._set("workspace_mode", mode)

    def lr_scaling(self, scaling: str) -> Self:
        """Multiply learning rates by 1 ("none", the default), √W ("sqrt") or W ("linear").

        "auto" chooses the factor in each step, from the noise in the workers' gradients.
        """
        return self._set("lr_scaling", scaling)

    def precision(self, precision: str | torch.dtype) -> Self:
        """Compute in "fp32" (the default), or under autocast in "bf16" or, loss-scaled, "fp16".

        "auto" is "bf16" where the hardware has it and the model can gain from it, else "fp32".
        """
        return self._set("precision", precision)

    def compile(self, use_compiler: bool) -> Self:
        """Whether training steps run the model through `torch.compile`. Default: False.

        Your model object stays uncompiled, and so do evaluation and prediction.
        """
        return self._set("compile", use_compiler)

    def accumulate(self, batches: int) -> Self:
        """Make one step on so many consecutive batches, as if they were one. Default: 1."""
        return self._set("accumulate", batches)

    def clip_grad_norm(self, max_norm: float) -> Self:
        """Scale each step's gradients down to this Euclidean norm, if they exceed it."""
        return self._set("clip_grad_norm", max_norm)

    def ema(self, decay: float, use_buffers: bool = False) -> Self:
        """Keep a moving average of the weights, of which each step keeps this part, such as 0.999.

        `wrapper.ema_model` has it, and so do checkpoints.

        Args:
            use_buffers: Average floating-point buffers too. Otherwise they are the model's own.
        """
        uses_buffers = checks.flag("use_buffers", use_buffers)
        return self._set("ema", decay)._update(ema_uses_buffers=uses_buffers)

    def transport(self, transport: str) -> Self:
        """How replicas are exchanged: "auto" (the default), "shm", "zmq" or "torch".

        "auto" is "shm", except that the GPUs of a `cluster` without `listen` use NCCL.
        """
        return self._set("transport", transport)

    def listen(
        self,
        address: str,
        key_file: str | os.PathLike[str],
        min_workers: int = 1,
        local_workers: bool = True,
    ) -> Self:
        """Let `paralleltrain worker ADDRESS --key-file F` add workers on other hosts, at any time.

        Args:
            address: HOST:PORT, of this machine.
            min_workers: Training waits, for up to `timeout`, while there are fewer in all.
            local_workers: False starts none on this machine, as suits one without a GPU.
        """
        listening = Listening.parse("listen", address, key_file, min_workers, local_workers)
        return self._update(listening=listening)

    def cluster(self, engine: str) -> Self:
        """Train on a "torchrun", "slurm" or "ray" cluster; see docs/how-to/run-on-a-cluster.md.

        "auto" takes either of the first two if it has started this script, else this machine.
        """
        return self._update(cluster=checks.choice("cluster", engine, ENGINES))

    def checkpoints(
        self,
        directory: str | os.PathLike[str],
        every_batches: int | None = None,
        every_seconds: float | None = None,
        keep: int | None = 5,
        *,
        every_steps: int | None = None,
    ) -> Self:
        """Save at the first round's end past each mark, and when `fit` ends or is stopped.

        `fit(..., resume=True)` goes on from the newest. `keep=None` keeps them all.
        """
        saving = CheckpointListener(
            directory,
            every_batches=every_batches,
            every_steps=every_steps,
            every_seconds=every_seconds,
            keep=keep,
        )
        return self._update(checkpoints=(saving,))

    def listeners(self, *listeners: Any) -> Self:
        """Add listeners, which are called in the order given."""
        return self._update(listeners=self._config.listeners + check_listeners(listeners))

    def progress(self, show: bool) -> Self:
        """Whether `fit` shows its progress. Default: True."""
        return self._set("progress", show)

    def seed(self, seed: int) -> Self:
        """Fixes shuffling and every worker's random draws. Unset, `torch.manual_seed` decides."""
        return self._set("seed", seed)

    def timeout(self, seconds: float) -> Self:
        """The longest that one step, or the reading of one batch, may take. Default: 600."""
        return self._set("timeout", seconds)

    def max_worker_failures(self, count: int) -> Self:
        """The deaths and timeouts in a row, with no progress, that a call survives. Default: 3."""
        return self._set("max_worker_failures", count)

    def from_env(self) -> Self:
        """Read PARALLELTRAIN_WORKERS and the like. Explicit calls outrank them, in any order."""
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.upper().startswith(environment.PREFIX)
        }
        return self._update(variables=variables)

    def suggest(self, **settings: Any) -> Self:
        """Set plain settings by name, such as `workers=4`, but let `tune` choose them again."""
        for name, value in settings.items():
            self._set(checks.choice("suggest", name, list(CHECKS)), value)
        return self._update(tuned=self._config.tuned.union(settings))

    def _update(self, **fields: Any) -> Self:
        self._config = dataclasses.replace(self._config, **fields)
        return self

    def _set(self, name: str, value: Any) -> Self:
        settings = {**self._config.settings, name: CHECKS[name](name, value)}
        return self._update(settings=settings, tuned=self._config.tuned - {name})

    def _part(self, name: str, value: Any) -> Self:
        return self._update(parts={**self._config.parts, name: check_part(name, value)})

    def _function(self, name: str, value: Any, form: str) -> Self:
        function = checks.function(name, value, form)
        return self._update(functions={**self._config.functions, name: function})


def launcher_rank() -> tuple[int, int]:
    """This process's rank and the number of ranks, as `cluster("auto")` would find them."""
    rank = discover("auto", os.environ)
    return (0, 1) if rank is None else (rank.number, rank.size)
