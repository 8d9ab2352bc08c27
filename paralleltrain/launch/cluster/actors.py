"""Workers as Ray actors. Each runs an Agent with one worker, and Ray starts it again if it dies."""

import contextlib
import logging
import math
import os
import threading
import time
import weakref
from dataclasses import replace
from typing import Any

import torch

from paralleltrain import checks
from paralleltrain.config.placement import Placement
from paralleltrain.config.settings import Settings
from paralleltrain.errors import ParallelTrainError
from paralleltrain.launch.agent import Agent
from paralleltrain.launch.waiting import should_stop_waiting
from paralleltrain.system.resources import usable_devices, visible_gpus
from paralleltrain.transport.addresses import Address

logger = logging.getLogger("paralleltrain")

_WAIT_SECONDS = 0.5
_LEAVE_SECONDS = 5.0


#: A node, and Ray's name for one of its GPUs.
_Gpu = tuple[str, str]


class WorkerHost:
    """The actor. If Ray gives it the GPU of the driver's worker, it only keeps others off that."""

    def __init__(
        self, address: Address, secret: bytes, placement: Placement, drivers_gpu: _Gpu | None
    ) -> None:
        if placement.is_headless:
            placement = replace(placement, devices=(_own_gpu(),))
        # The driver may idle for long. Ray bounds the wait, by ending an actor with its driver.
        self._agent = Agent(address, secret, placement, wait_seconds=math.inf)
        self._is_spare, self._leaving = False, threading.Event()
        if drivers_gpu is not None:
            ray = connected_ray()
            node = ray.get_runtime_context().get_node_id()
            self._is_spare = drivers_gpu in [(node, str(each)) for each in ray.get_gpu_ids()]

    def is_spare(self) -> bool:
        return self._is_spare

    def leave(self) -> None:
        self._leaving.set()
        self._agent.leave()

    def run(self) -> None:
        if self._is_spare:
            self._leaving.wait()
            return
        try:
            self._agent.run()
        except ParallelTrainError as error:
            # Ray shows this on the driver, which is busy and reads no results.
            logger.error("This actor has given up: %s", error)


def _own_gpu() -> str:
    """For the actor of a driver that has none, and so cannot name its kind."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not usable_devices(accelerator.type):
        raise ParallelTrainError(
            f"Ray has given this actor a GPU that its torch, {torch.__version__}, cannot use. "
            "Install a build for that GPU and its driver, or set devices(['cpu'])."
        )
    return f"{accelerator.type}:0"


def connected_ray() -> Any:
    ray = checks.optional_module("ray", "cluster('ray')", "ray")
    if not ray.is_initialized():
        # Ray would start a cluster by itself, with open ports and signal handlers.
        raise ValueError(
            "cluster('ray') needs a connection to Ray. Call ray.init() before build()."
        )
    if ray.util.client.ray.is_connected():
        raise ValueError(
            "cluster('ray') cannot work through a ray:// address, as the actors must reach this "
            "process. Run the script on one of the cluster's nodes, as `ray job submit` does."
        )
    return ray


def plan_workers(ray: Any, settings: Settings) -> tuple[Placement, int]:
    """The driver's one worker, or none if only other nodes have GPUs; and the number of actors."""
    default = "cuda:0" if visible_gpus() else "cpu"
    if len(devices := settings.devices or (default,)) > 1:
        raise ValueError(
            "With cluster('ray'), Ray places the workers. Give devices only the driver's, such as "
            "['cpu'] or ['cuda:0'], and set workers to the number in all."
        )
    threads, resources = settings.threads_per_worker or 1, ray.cluster_resources()
    own = replace(settings, workers=1, devices=devices, threads_per_worker=threads).placement()
    if settings.devices is None and default == "cpu" and resources.get("GPU"):
        own = replace(own, devices=())  # A worker on a CPU would hold the others up.
    room = resources.get("CPU", 0) // threads
    if own.devices != ("cpu",):
        room = min(room, resources.get("GPU", 0))
    count = (settings.workers or max(int(room), 1)) - own.workers
    if count > room:
        logger.warning(
            "Ray has room for %d of the %d actors. Calls will wait for it to grow, for up to %g s.",
            *(room, count, settings.timeout),
        )
    return own, count


def _unreserved_gpu(ray: Any, device: str, workers: int) -> _Gpu | None:
    """That of the driver's worker, unless Ray has too few for an actor to be spared."""
    if device == "cpu" or ray.cluster_resources().get("GPU", 0) < workers:
        return None
    index, visible = device.partition(":")[2], os.environ.get("CUDA_VISIBLE_DEVICES")
    name = visible.split(",")[int(index)].strip() if visible else index
    return ray.get_runtime_context().get_node_id(), name


class Actors:
    def __init__(
        self, ray: Any, count: int, address: Address, secret: bytes, placement: Placement
    ) -> None:
        self._ray = ray
        self._count = count
        own = placement.devices
        self._has_gpu = own != ("cpu",)
        # An actor sees only the GPU that Ray has given it.
        devices = tuple(f"{each.partition(':')[0]}:0" if self._has_gpu else each for each in own)
        self._placement = replace(placement, devices=devices, listening=None)
        self._drivers_gpu = _unreserved_gpu(ray, own[0], count + 1) if own else None
        self._arguments = address, secret, self._placement, self._drivers_gpu
        #: Each actor, by its call of `run`.
        self._running: dict[Any, Any] = {}
        self._starting: list[Any] = []
        self._has_spare = False
        weakref.finalize(self, _end, ray, self._running, os.getpid())

    def start(self) -> None:
        """Start any that are missing, or whose Agent has given up."""
        ray = connected_ray()
        if self._running:
            ended, _ = ray.wait(list(self._running), num_returns=len(self._running), timeout=0)
            for run in ended:
                ray.kill(self._running.pop(run))
        kind = ray.remote(
            num_cpus=self._placement.threads,
            num_gpus=int(self._has_gpu),
            max_restarts=-1,
            max_task_retries=-1,
            max_concurrency=2,
        )(WorkerHost)
        while len(self._running) < self._count + self._has_spare:
            actor = kind.remote(*self._arguments)
            self._running[actor.run.remote()] = actor
            self._starting.append(actor.is_spare.remote())

    def wait_until_placed(self) -> None:
        """The driver would wait too, but could not say what Ray's reason is."""
        self.start()
        # An actor that Ray has started again may have got that GPU too.
        if self._drivers_gpu is not None and not self._has_spare:
            self._starting = [actor.is_spare.remote() for actor in self._running.values()]
        if self._wait_for_starts() and not self._has_spare:
            self._has_spare = True
            self.start()
            self._wait_for_starts()

    def _wait_for_starts(self) -> bool:
        """Whether one of them is spare."""
        seconds = self._placement.timeout_seconds
        try:
            deadline, count = time.monotonic() + seconds, len(self._starting)
            while count and time.monotonic() < deadline:
                if not self._ray.wait(self._starting, num_returns=count, timeout=_WAIT_SECONDS)[1]:
                    break
                if should_stop_waiting():
                    return False
            has_spare = any(self._ray.get(self._starting, timeout=_WAIT_SECONDS))
        except self._ray.exceptions.GetTimeoutError:
            self.close()
            raise ParallelTrainError(
                f"Ray has not placed {self._count} actor(s) within {seconds:g} s. Each needs "
                f"{self._placement.threads} CPU(s){' and a GPU' * self._has_gpu}; see `ray "
                "status`. Use fewer workers, or raise timeout(seconds)."
            ) from None
        except self._ray.exceptions.RayError as error:
            self.close()
            raise ParallelTrainError(
                f"A Ray actor could not start. Is paralleltrain installed on every node? {error}"
            ) from None
        self._starting.clear()
        return has_spare

    def close(self) -> None:
        self._starting.clear()
        self._has_spare = False
        _end(self._ray, self._running, os.getpid())


def _end(ray: Any, running: dict[Any, Any], owner: int) -> None:
    actors = dict(running)
    running.clear()
    if not actors or os.getpid() != owner or not ray.is_initialized():
        return
    # Handles from before a `ray.shutdown()` raise, and their actors have gone already.
    with contextlib.suppress(Exception):
        for actor in actors.values():
            actor.leave.remote()
        # `run` returns once the worker has gone. Killed before that, Ray would report a failure.
        ray.wait(list(actors), num_returns=len(actors), timeout=_LEAVE_SECONDS)
    for actor in actors.values():
        with contextlib.suppress(Exception):
            ray.kill(actor)
