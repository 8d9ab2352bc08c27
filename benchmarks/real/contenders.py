"""The ways of training a job. Each gives its seconds of training, and the score."""

import os
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset

from benchmarks.real import AUTO, COMPILED
from benchmarks.real.job import Job, Tuning


def as_written(job: Job) -> dict[str, Any]:
    began = time.perf_counter()
    _loop(job, job.model)
    return _outcome(job, began)


def tuned(job: Job, tuning: Tuning) -> dict[str, Any]:
    began = time.perf_counter()
    torch.set_num_threads(max(torch.get_num_threads() - tuning.spare_cores, 1))
    if tuning.channels_last:
        job.model.to(memory_format=torch.channels_last)
    job.train = _like(job.train, job.train.dataset, 1, tuning.num_workers, shuffle=True)
    job.validation = _like(job.validation, job.validation.dataset, 1, tuning.num_workers)
    _loop(job, job.model)
    return _outcome(job, began)


def ddp(job: Job, tuning: Tuning) -> dict[str, Any] | None:
    """On each rank under torchrun. The ranks share each batch, and the held-out data."""
    dist.init_process_group("gloo")
    rank, ranks, began = dist.get_rank(), dist.get_world_size(), time.perf_counter()
    torch.manual_seed(torch.initial_seed() * ranks + rank)
    if tuning.channels_last:
        job.model.to(memory_format=torch.channels_last)
    train, held_out, processes = job.train.dataset, job.validation.dataset, tuning.num_workers
    job.train = _like(job.train, train, ranks, processes, sampler=DistributedSampler(train))
    share = Subset(held_out, range(rank, len(held_out), ranks))
    job.validation = _like(job.validation, share, ranks, processes)
    # Every rank has made the same weights, so none need be sent.
    replica = nn.parallel.DistributedDataParallel(
        job.model, init_sync=False, gradient_as_bucket_view=True, static_graph=True
    )
    _loop(job, replica)
    outcome = _outcome(job, began)
    del replica  # If it outlives the group, it may wait for gloo's thread while holding the GIL.
    dist.destroy_process_group()
    return None if rank else outcome


def ours(job: Job, contender: str) -> dict[str, Any]:
    from paralleltrain import ParallelWrapper

    began = time.perf_counter()
    builder = ParallelWrapper.Builder(job.model).optimizer(job.optimizer)
    builder.scheduler(job.scheduler, job.interval)
    if job.loss is not None:
        builder.loss(job.loss)
    if job.max_norm is not None:
        builder.clip_grad_norm(job.max_norm)
    if contender == COMPILED:
        builder.compile(True)
    if contender in (AUTO, COMPILED):
        builder.precision("auto")
    with builder.build() as wrapper:
        result = wrapper.fit(job.train, job.epochs, validation=job.validation)
        how = {"workers": len(wrapper.worker_pids), "fallback": result.fallback}
        return _outcome(job, began) | how


def _like(loader: DataLoader, data: Any, ranks: int, processes: int, **order: Any) -> DataLoader:
    return DataLoader(
        data,
        loader.batch_size // ranks,
        collate_fn=loader.collate_fn,
        num_workers=processes,
        persistent_workers=processes > 0,
        **order,
    )


def _loop(job: Job, model: nn.Module) -> None:
    for epoch in range(job.epochs):
        if isinstance(job.train.sampler, DistributedSampler):
            job.train.sampler.set_epoch(epoch)
        model.train()
        running = 0.0
        for batch in job.train:
            job.optimizer.zero_grad()
            loss, _, _ = _forward(job, model, batch)
            loss.backward()
            if job.max_norm is not None:
                nn.utils.clip_grad_norm_(model.parameters(), job.max_norm)
            job.optimizer.step()
            if job.interval == "step":
                job.scheduler.step()
            running += loss.item()
        if job.interval == "epoch":
            job.scheduler.step()
        held_out = _evaluate(job, "loss")
        if os.environ.get("RANK", "0") == "0":
            print(f"epoch {epoch + 1}: loss {running / len(job.train):.4f}, val {held_out:.4f}")


def _forward(job: Job, model: nn.Module, batch: Any) -> tuple[torch.Tensor, Any, torch.Tensor]:
    """The loss, the output and the target."""
    if job.loss is None:
        output = model(**batch)
        return output.loss, output, batch["labels"]
    *inputs, target = batch
    output = model(*inputs)
    return job.loss(output, target), output, target


@torch.no_grad()
def _evaluate(job: Job, metric: str) -> float:
    job.model.eval()
    total, samples = 0.0, 0
    for batch in job.validation:
        loss, output, target = _forward(job, job.model, batch)
        samples += len(target)
        if metric == "loss":
            total += loss.item() * len(target)
        else:
            guesses = output > 0 if output.dim() == 1 else output.argmax(1)
            total += 100 * (guesses == target).sum().item()
    if dist.is_initialized():
        dist.all_reduce(sums := torch.tensor([total, samples], dtype=torch.float64))
        total, samples = sums.tolist()
    return total / samples


def _outcome(job: Job, began: float) -> dict[str, Any]:
    seconds = time.perf_counter() - began
    return {"training": seconds, "metric": job.metric, "score": _evaluate(job, job.metric)}
