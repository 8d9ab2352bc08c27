"""From a RunConfig and an EstimatorSpec to a wrapper, whose workers serve call after call."""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from paralleltrain.config.optimizers import idle_optimizer
from paralleltrain.errors import ParallelTrainError
from paralleltrain.estimator.arguments import ModeKeys
from paralleltrain.estimator.config import MIXED_PRECISION, RunConfig
from paralleltrain.estimator.spec import EstimatorSpec
from paralleltrain.sync import OuterNesterov
from paralleltrain.wrapper import Builder, ParallelWrapper


def builder_for(spec: EstimatorSpec, config: RunConfig, **calls: Any) -> Builder:
    """`calls` are more of the Builder's methods with their arguments. None skips one."""
    trains = spec.mode == ModeKeys.TRAIN
    calls |= {
        "optimizer": spec.optimizer if trains else idle_optimizer,
        "scheduler": spec.scheduler if trains else None,
        "seed": config.tf_random_seed,
        # Defaults stay unset, for `from_env` to fill.
        "prefetch_buffer": None if config.enable_data_pre_proc else 0,
        "averaging_frequency": config.iterations_per_loop,
    }
    builder = Builder(spec.model).progress(False)
    for method, argument in calls.items():
        if argument is not None:
            getattr(builder, method)(argument)
    if trains and config.hcom_parallel:
        builder.outer_optimizer(OuterNesterov(lr=1, momentum=0, overlap=True))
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


class WrapperCache:
    """Each wrapper hands its workers to the next.

    Args:
        is_local: Stay on this machine, whatever the Builder says.
    """

    def __init__(self, config: RunConfig, is_local: bool = False) -> None:
        self._session = config.session_config
        self._is_local = is_local
        self._lock = threading.Lock()
        self._builder: Builder | None = None
        self.wrapper: ParallelWrapper | None = None

    @contextlib.contextmanager
    def wrapper_for(self, builder: Builder) -> Iterator[ParallelWrapper]:
        if not self._lock.acquire(blocking=False):
            raise ParallelTrainError(
                "This Estimator is in the middle of another call. To evaluate while it trains, use "
                "train_and_evaluate, or a second Estimator with the same model_dir."
            )
        try:
            if self.wrapper is None or builder is not self._builder:
                self.wrapper, self._builder = self._build(builder), builder
            yield self.wrapper
        finally:
            self._lock.release()

    def close(self) -> None:
        if self.wrapper is not None:
            self.wrapper.close()

    def _build(self, builder: Builder) -> ParallelWrapper:
        if self._is_local:
            local = dataclasses.replace(builder.config, cluster=None, listening=None)
            builder = Builder.from_config(local)
        wrapper = builder.build(reuse=self.wrapper)
        if self._session and self._session.log_device_placement:
            print(_placement_of(wrapper), file=sys.stderr)
        return wrapper


def _placement_of(wrapper: ParallelWrapper) -> str:
    if not wrapper.worker_pids and not wrapper.is_distributed:
        return f"The call begins in this process, on cpu, with {torch.get_num_threads()} thread(s)."
    if wrapper.placement.is_headless:
        return "All workers are on other hosts."
    devices, threads = enumerate(wrapper.placement.devices), wrapper.placement.threads
    return "\n".join(f"Worker {n} is on {each}, with {threads} thread(s)." for n, each in devices)
