"""The peers' training loops, each as its tutorial has it, and tuned.

A tuned one gathers its batches from tensors as our workers do, and has a fused optimizer and
channels_last. The limit takes our workers' very step, and never communicates.
"""

import contextlib
import datetime
import functools
import importlib.util
import itertools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from benchmarks import network, tasks
from benchmarks.runs import Outcome, Run
from paralleltrain.sync.stepping import Stepper

ONE_PROCESS, DDP, LIMIT = "one process", "DDP", "limit"
AVERAGER, ACCELERATE, TORCHFT = "PeriodicModelAverager", "Accelerate LocalSGD", "torchft LocalSGD"
PEERS = [ONE_PROCESS, DDP, AVERAGER, ACCELERATE, TORCHFT]

_PATIENCE = datetime.timedelta(seconds=120)


def why_not(peer: str) -> str | None:
    """What keeps the peer from running here, if anything."""
    package = {ACCELERATE: "accelerate", TORCHFT: "torchft"}.get(peer)
    if package and importlib.util.find_spec(package) is None:
        return f'{package} is missing: pip install ".[benchmarks]"'
    if peer == TORCHFT and not network.is_isolated():
        return "it listens on every interface, and so needs a network namespace"
    return None


@dataclass
class _Parts:
    """What a peer may put its own in place of."""

    model: Any
    optimizer: Any
    backward: Callable[[torch.Tensor], None] = torch.Tensor.backward
    after_step: Callable[[], None] = lambda: None


def train(peer: str, tuned: bool, run: Run) -> Outcome:
    """On each rank of the peer's process group. Only the loop is timed."""
    model = tasks.make_model(run.task, run.seed, tuned)
    optimizer = run.optimizer(model, tuned and (peer != LIMIT or run.rate is not None))
    scheduler, loss_of = run.scheduler(optimizer, 1), tasks.loss_for(run.task)
    data, test = tasks.data_for(run.task, run.source)
    rank, ranks = (0, 1) if peer == ONE_PROCESS else (dist.get_rank(), dist.get_world_size())
    batches = (_gathered if tuned else _loaded)(data, run, rank, ranks)
    parts, outcome, marks = _Parts(model, optimizer), Outcome(), run.marks
    with contextlib.ExitStack() as stack:
        _SET_UPS[peer](parts, run, tuned, stack)
        if ranks > 1:
            dist.barrier()
        began = time.perf_counter()
        for step, (inputs, targets) in enumerate(itertools.islice(batches, run.steps), 1):
            parts.optimizer.zero_grad()
            loss = loss_of(parts.model(inputs), targets)
            loss.item()
            parts.backward(loss)
            parts.optimizer.step()
            if scheduler is not None:
                scheduler.step()
            parts.after_step()
            if step == run.steps or step in marks:
                outcome.steps, outcome.seconds = step, outcome.seconds + time.perf_counter() - began
                if run.rate is not None:
                    score = torch.tensor(tasks.score(run.task, model, test, rank, ranks)).double()
                    if ranks > 1:
                        dist.all_reduce(score)
                    outcome.curve.append([step, outcome.seconds, round(score.item(), 4)])
                    if run.target is not None and outcome.score >= run.target:
                        break
                began = time.perf_counter()
    return outcome


def _gathered(data: TensorDataset, run: Run, rank: int, ranks: int) -> Iterator[list[torch.Tensor]]:
    """The batches of our own shuffling DataLoader, by making the same draws."""
    generator = torch.Generator().manual_seed(run.seed)
    while True:
        torch.empty((), dtype=torch.int64).random_(generator=generator)
        order = torch.randperm(len(data), generator=generator)
        batches = order.split(run.samples_per_step // ranks)
        for rows in batches[rank : len(batches) // ranks * ranks : ranks]:
            yield [each.index_select(0, rows) for each in data.tensors]
        torch.randperm(len(data), generator=generator)


def _loaded(data: TensorDataset, run: Run, rank: int, ranks: int) -> Iterator[list[torch.Tensor]]:
    sampler = DistributedSampler(data, ranks, rank, seed=run.seed)
    loader = DataLoader(data, run.samples_per_step // ranks, sampler=sampler)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def _limit(parts: _Parts, *_: Any) -> None:
    parts.optimizer = Stepper(parts.optimizer)


def _ddp(parts: _Parts, run: Run, tuned: bool, _: contextlib.ExitStack) -> None:
    parts.model = nn.parallel.DistributedDataParallel(
        parts.model, gradient_as_bucket_view=tuned, static_graph=tuned
    )


def _averager(parts: _Parts, run: Run, tuned: bool, _: contextlib.ExitStack) -> None:
    averager, weights = PeriodicModelAverager(run.period), list(parts.model.parameters())
    averager.step = 1  # It then averages after the same steps as the others.
    parts.after_step = functools.partial(_average, averager, weights)


def _average(averager: PeriodicModelAverager, weights: list[nn.Parameter]) -> None:
    is_due = averager.step % averager.period == 0
    strides = [each.stride() for each in weights] if is_due else []
    averager.average_parameters(weights)
    # It leaves every weight contiguous, which a fused step's state in channels_last is not.
    for weight, stride in zip(weights, strides, strict=False):
        if weight.stride() != stride:
            weight.data = weight.data.to(memory_format=torch.channels_last)


def _accelerate(parts: _Parts, run: Run, tuned: bool, stack: contextlib.ExitStack) -> None:
    from accelerate import Accelerator
    from accelerate.local_sgd import LocalSGD

    accelerator = Accelerator(cpu=True)
    stack.callback(accelerator.free_memory)
    parts.model, optimizer = accelerator.prepare(parts.model, parts.optimizer)
    if not tuned:
        parts.optimizer, parts.backward = optimizer, accelerator.backward
    parts.after_step = stack.enter_context(LocalSGD(accelerator, parts.model, run.period)).step


def _torchft(parts: _Parts, run: Run, tuned: bool, stack: contextlib.ExitStack) -> None:
    from torchft import Manager, ProcessGroupGloo
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import LocalSGD

    stack.enter_context(_silenced())
    rank, ranks, address = dist.get_rank(), dist.get_world_size(), [""]
    if rank == 0:
        lighthouse = LighthouseServer("[::]:0", ranks, quorum_tick_ms=10 if tuned else None)
        stack.callback(lighthouse.shutdown)
        address = [f"http://localhost:{lighthouse.address().rpartition(':')[2]}"]
    dist.broadcast_object_list(address)
    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        pg=ProcessGroupGloo(_PATIENCE),
        load_state_dict=parts.model.load_state_dict,
        state_dict=parts.model.state_dict,
        min_replica_size=ranks,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        hostname="localhost",
        lighthouse_addr=address[0],
        replica_id=f"replica{rank}",
        init_sync=False,
    )
    stack.callback(lambda _: manager.shutdown(wait=False), store)
    stack.callback(dist.barrier)
    local = stack.enter_context(LocalSGD(manager, parts.model, parts.optimizer, run.period))
    local.sync()  # The first quorum connects the replicas, which is part of starting.


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """torchft's servers write a dozen lines to standard error in every round."""
    kept = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


_SET_UPS: dict[str, Callable[..., None]] = {
    ONE_PROCESS: lambda *_: None,
    LIMIT: _limit,
    DDP: _ddp,
    AVERAGER: _averager,
    ACCELERATE: _accelerate,
    TORCHFT: _torchft,
}
