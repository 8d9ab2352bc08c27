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
from multiprocessing.connection import Connection
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

from benchmarks import workloads
from paralleltrain.engine.processes import worker_environment
from paralleltrain.sync.momentum import fastest_step

_TRIAL_LIMIT_SECONDS = 600
_WARM_UP_STEPS = 3


def _trial(peer: str, workload: str, steps: int, batch_size: int, data: tuple) -> float:
    images, labels = data
    model = workloads.make_model(workload)
    optimizer = workloads.make_optimizer(model, fused=peer not in ("limit", "default ddp"))
    update = fastest_step(optimizer) if peer == "limit" else optimizer.step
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
    data = workloads.load_data(quick)[1].tensors
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(_trial(*pipe.recv(), data))


class PeerGroup:
    """`size` processes joined by gloo on the loopback interface."""

    def __init__(self, size: int, threads: int, quick: bool) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        context = multiprocessing.get_context("spawn")
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        store = os.path.join(self._folder.name, "store")
        with mock.patch.dict(os.environ, worker_environment(threads), GLOO_SOCKET_IFNAME=loopback):
            for rank in range(size):
                ours, theirs = context.Pipe()
                arguments = (rank, size, threads, store, quick, theirs)
                process = context.Process(target=_serve, args=arguments, daemon=True)
                process.start()
                theirs.close()
                self._pipes.append(ours)
                self._processes.append(process)

    def seconds(self, peer: str, workload: str, steps: int, batch_size: int) -> float:
        """The time until every process has taken `steps` steps."""
        for pipe in self._pipes:
            pipe.send((peer, workload, steps, batch_size))
        if not all(pipe.poll(_TRIAL_LIMIT_SECONDS) for pipe in self._pipes):
            raise TimeoutError(f"{peer} did not finish {workload} in {_TRIAL_LIMIT_SECONDS} s.")
        return max([pipe.recv() for pipe in self._pipes])

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join(10)
        self._folder.cleanup()
