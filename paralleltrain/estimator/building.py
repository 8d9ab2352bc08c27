"""From a RunConfig and an EstimatorSpec to a wrapper, whose workers serve call after call."""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Iterator

import torch
from torch import nn

from paralleltrain.errors import ParallelTrainError
from paralleltrain.estimator.config import MIXED_PRECISION, RunConfig
from paralleltrain.estimator.modes import ModeKeys
from paralleltrain.estimator.placement import Places, SessionConfig
from paralleltrain.estimator.spec import EstimatorSpec
from paralleltrain.sync import OuterNesterov
from paralleltrain.wrapper import Builder, ParallelWrapper


def builder_for(spec: EstimatorSpec, config: RunConfig, places: Places) -> Builder:
    """With all but the mode's own functions. Defaults stay unset, for `from_env` to fill."""
    builder = Builder(spec.model).progress(False)
    builder.optimizer(spec.optimizer if spec.mode == ModeKeys.TRAIN else _idle_optimizer)
    session = config.session_config or SessionConfig()
    if places.workers:
        builder.workers(places.workers)
    if places.devices:
        builder.devices(places.devices)
    if places.is_cluster:
        builder.cluster("auto")
    if session.intra_op_parallelism_threads:
        builder.threads_per_worker(session.intra_op_parallelism_threads)
    if config.tf_random_seed is not None:
        builder.seed(config.tf_random_seed)
    if not config.enable_data_pre_proc:
        builder.prefetch_buffer(0)
    if config.iterations_per_loop > 1:
        builder.averaging_frequency(config.iterations_per_loop)
    if spec.mode == ModeKeys.TRAIN and spec.scheduler is not None:
        builder.scheduler(spec.scheduler)
    if spec.mode == ModeKeys.TRAIN and config.hcom_parallel:
        builder.outer_optimizer(OuterNesterov(lr=1, momentum=0, overlap=True))
    return builder


def finish(builder: Builder, config: RunConfig) -> Builder:
    if config.configure is not None:
        config.configure(builder)
    if builder.config.checkpoints:
        raise ValueError(
            "configure calls checkpoints(...), but an Estimator's are in its model_dir. Use the "
            "RunConfig's save_checkpoints_steps or save_checkpoints_secs."
        )
    if config.precision_mode == MIXED_PRECISION and "precision" not in builder.config.settings:
        is_on_cpu = "cpu" in builder.config.chosen().placement().devices
        builder.precision("bf16" if is_on_cpu else "fp16")
    return builder


def _idle_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """A Builder wants one, even if nothing is to be trained."""
    return torch.optim.SGD([{"params": list(model.parameters())}], lr=0.0)


class Workers:
    """Each wrapper hands its workers to the next.

    Args:
        is_local: Stay on this machine, whatever the Builder says.
    """

    def __init__(self, config: RunConfig, is_local: bool = False) -> None:
        self._logs_placement = (config.session_config or SessionConfig()).log_device_placement
        self._is_local = is_local
        self._lock = threading.Lock()
        self._builder: Builder | None = None
        self._wrapper: ParallelWrapper | None = None
        #: Whether other hosts or ranks take part in the current wrapper.
        self.is_spread = False

    @contextlib.contextmanager
    def lent_to(self, builder: Builder) -> Iterator[ParallelWrapper]:
        if not self._lock.acquire(blocking=False):
            raise ParallelTrainError(
                "This Estimator is in the middle of another call. To evaluate while it trains, use "
                "train_and_evaluate, or a second Estimator with the same model_dir."
            )
        try:
            if self._wrapper is None or builder is not self._builder:
                self._wrapper, self._builder = self._build(builder), builder
            yield self._wrapper
        finally:
            self._lock.release()

    def close(self) -> None:
        if self._wrapper is not None:
            self._wrapper.close()

    def _build(self, builder: Builder) -> ParallelWrapper:
        if self._is_local:
            local = dataclasses.replace(builder.config, cluster=None, listening=None)
            builder = Builder.from_config(local)
        wrapper = builder.build(reuse=self._wrapper)
        self.is_spread = wrapper.is_distributed
        for number, device in enumerate(wrapper.placement.devices if self._logs_placement else ()):
            threads = wrapper.placement.threads
            print(f"Worker {number} is on {device}, with {threads} thread(s).", file=sys.stderr)
        return wrapper
