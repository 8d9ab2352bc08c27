"""The peers, in processes that stay warm between trials as our workers do.

All get our workers' allocator settings, and gather each batch from tensors as our workers do.
The limit takes our workers' very step; the tuned peers take torch's fastest, with fused SGD.
"""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

from benchmarks import workloads
from benchmarks.network import INTERFACE, Network
from paralleltrain.engine.processes import worker_environment
from paralleltrain.sync.stepping import Stepper

_TRIAL_LIMIT_SECONDS = 600
_WARM_UP_STEPS = 3


def _trial(peer: str, workload: str, steps: int, batch_size: int, data: list) -> float:
    images, labels = data[0].tensors
    model = workloads.make_model(workload)
    optimizer = workloads.make_optimizer(model, fused=peer not in ("limit", "default ddp"))
    update = Stepper(optimizer).step if peer == "limit" else optimizer.step
    averager = None
    if peer == "ddp":
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True
        )
    elif peer == "default ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif peer == "averager":
        averager = PeriodicModelAverager(workloads.AVERAGING_FREQUENCY)
    generator = torch.Generator().manual_seed(dist.get_rank())
    began = 0.0
    batches = torch.randint(len(labels), (_WARM_UP_STEPS + steps, batch_size), generator=generator)
    for step, rows in enumerate(batches):
        if step == _WARM_UP_STEPS:  # DDP rebuilds its buckets during the first steps.
            dist.barrier()
            began = time.perf_counter()
        inputs, targets = images.index_select(0, rows), labels.index_select(0, rows)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.item()
        loss.backward()
        update()
        if averager is not None:
            averager.average_parameters(model.parameters())
    return time.perf_counter() - began


def _serve(rank: int, size: int, threads: int, store: str, quick: bool, pipe: Connection) -> None:
    torch.set_num_threads(threads)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    data = workloads.load_data(quick)[1:]
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            pipe.send(function(*arguments, data))


class PeerGroup:
    """`size` processes joined by gloo: on the loopback interface, or on hosts of a `network`."""

    def __init__(
        self, size: int, threads: int, quick: bool, network: Network | None = None
    ) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        context = multiprocessing.get_context("spawn")
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        interface = loopback if network is None else INTERFACE
        store = os.path.join(self._folder.name, "store")
        with mock.patch.dict(os.environ, worker_environment(threads), GLOO_SOCKET_IFNAME=interface):
            for rank in range(size):
                ours, theirs = context.Pipe()
                arguments = (rank, size, threads, store, quick, theirs)
                process = context.Process(target=_serve, args=arguments, daemon=True)
                with network.on_host(rank) if network else contextlib.nullcontext():
                    process.start()
                theirs.close()
                self._pipes.append(ours)
                self._processes.append(process)

    def seconds(self, peer: str, workload: str, steps: int, batch_size: int) -> float:
        """The time until every process has taken `steps` steps."""
        return max(self.call(_trial, peer, workload, steps, batch_size))

    def call(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Each process's result of `function(*arguments, [training set, test set])`."""
        for pipe in self._pipes:
            pipe.send((function, arguments))
        if not all(pipe.poll(_TRIAL_LIMIT_SECONDS) for pipe in self._pipes):
            raise TimeoutError(f"The trial {arguments} did not end in {_TRIAL_LIMIT_SECONDS} s.")
        return [pipe.recv() for pipe in self._pipes]

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join(10)
        self._folder.cleanup()
