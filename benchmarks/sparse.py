"""A recommender with a large table: step time, traffic and memory, beside DDP. Linux only."""

import contextlib
import functools
import gc
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report
from benchmarks.peers import PeerGroup
from paralleltrain import Listener, ParallelWrapper, embeddings
from paralleltrain.embeddings import HostDeviceMix, ParameterServer

WIDTH, FIELDS, HIDDEN, SKEW = 16, 26, 64, 1.1
_CACHED_ROWS = 200_000
_UNTIMED_PART = 0.1
_PLACEMENTS = {
    "host": HostDeviceMix(),
    "host-cached": HostDeviceMix(vocab_cache_size=_CACHED_ROWS),
    "server": ParameterServer(),
    "servers": ParameterServer(servers=2),
    "servers-cached": ParameterServer(servers=2, vocab_cache_size=_CACHED_ROWS),
    "replicated": None,
}
CONTENDERS = ["ddp", "one-process", *_PLACEMENTS]


class Job(NamedTuple):
    rows: int
    batch: int
    steps: int
    workers: int

    def in_words(self) -> str:
        return (
            f"{self.rows:,} rows of {WIDTH}, {FIELDS} ids a sample by Zipf's law (s = {SKEW}), "
            f"SparseAdam and Adam; {self.workers} workers of batch {self.batch}, {self.steps} steps"
        )

    def data(self, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Frequent ids lie all over the table, as hashed ones do."""
        generator = np.random.default_rng(seed)
        chance = generator.random((self.steps * self.workers * self.batch, FIELDS))
        ranks = (1 - chance * (1 - self.rows ** (1 - SKEW))) ** (1 / (1 - SKEW))
        ids = torch.from_numpy(ranks.astype(np.int64) * 2_654_435_761 % self.rows)
        return ids, (ids[:, 0] % 2).float()


class Recommender(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table = nn.Embedding(rows, WIDTH, sparse=True)
        self.head = nn.Sequential(
            nn.Linear(FIELDS * WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)
        )

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.table(ids).flatten(1)).squeeze(1)


def _optimizers(model: Any) -> dict[str, torch.optim.Optimizer]:
    return {
        "table": torch.optim.SparseAdam(model.table.parameters()),
        "head": torch.optim.Adam(model.head.parameters(), fused=True),
    }


@functools.cache
def _peers_model(rows: int) -> tuple[nn.Module, list[torch.optim.Optimizer]]:
    model = Recommender(rows)
    optimizers = list(_optimizers(model).values())
    if dist.get_world_size() == 1:
        return model, optimizers
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), optimizers


def _peers_step_seconds(job: Job, seed: int) -> float:
    """The batches are ready in memory. One process takes all workers' as one."""
    model, optimizers = _peers_model(job.rows)
    rank, size = dist.get_rank(), dist.get_world_size()
    parts = (each.split(job.batch * job.workers // size)[rank::size] for each in job.data(seed))
    ends = []
    dist.barrier()
    for ids, labels in zip(*parts, strict=True):
        model.zero_grad()
        binary_cross_entropy_with_logits(model(ids), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
        ends.append(time.perf_counter())
    first = int(job.steps * _UNTIMED_PART)
    return (ends[-1] - ends[first]) / (job.steps - 1 - first)


class _Clock(Listener):
    needs_weights = False

    def on_fit_start(self, event: Any) -> None:
        self.ends: list[float] = []

    def on_round_end(self, event: Any) -> None:
        self.ends.append(event.training_seconds)


class _Ours:
    def __init__(self, job: Job, name: str, from_factory: bool = False) -> None:
        self._job, self._clock = job, _Clock()
        make = functools.partial(Recommender, job.rows)
        builder = ParallelWrapper.Builder(embeddings.from_factory(make) if from_factory else make())
        builder.optimizer(_optimizers).loss(binary_cross_entropy_with_logits).averaging_frequency(1)
        builder.table_placement(_PLACEMENTS[name]).devices(["cpu"]).workers(job.workers)
        self.wrapper = builder.threads_per_worker(1).listeners(self._clock).progress(False).build()
        self.figures: dict[str, list[float]] = {"bytes": [], "hit rate": [], "other seconds": []}

    def step_seconds(self, seed: int) -> float:
        job = self._job
        result = self.wrapper.fit(DataLoader(TensorDataset(*job.data(seed)), job.batch))
        ends, first = self._clock.ends, int(job.steps * _UNTIMED_PART)
        seconds = (ends[-1] - ends[first]) / (job.steps - 1 - first)
        self.figures["bytes"].append(result.bytes_sent / result.rounds)
        self.figures["hit rate"].append(result.cache_hit_rate or 0)
        self.figures["other seconds"].append(result.seconds - seconds * job.steps)
        return seconds


def _trials(jobs: Sequence[Job], names: Sequence[str], repeats: int) -> dict[str, dict[str, Any]]:
    """By contender and number of rows. Each repeat has new ids."""
    trials: dict[str, Callable[[int], float]] = {}
    others = {}
    with contextlib.ExitStack() as stack:
        for name in names:
            if name not in _PLACEMENTS:
                shape = (jobs[0].workers, 1) if name == "ddp" else (1, jobs[0].workers)
                group = stack.enter_context(contextlib.closing(PeerGroup(*shape)))
            for job in jobs:
                key = f"{name} {job.rows}"
                if name in _PLACEMENTS:
                    ours = _Ours(job, name)
                    stack.enter_context(ours.wrapper)
                    trials[key], others[key] = ours.step_seconds, ours.figures
                else:
                    trials[key] = lambda seed, g=group, j=job: g.call(_peers_step_seconds, j, seed)[
                        0
                    ]
        for trial in trials.values():
            trial(repeats)
        seconds = report.interleave(trials, repeats)
    gc.collect()
    return {
        key: {"seconds": each, **{n: v[1:] for n, v in others.get(key, {}).items()}}
        for key, each in seconds.items()
    }


def _held_bytes(pid: int) -> int:
    """The process's share of memory, but for files' pages, which the system can drop."""
    lines = map(str.split, Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(1024 * int(each[1]) for each in lines if each[0] == "Pss_Anon:")


def _shared_bytes() -> int:
    """Of the wrapper's shared file, mapped or not."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:paralleltrain" in os.readlink(link):
                sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(sizes.values())


def _memory(job: Job, name: str, from_factory: bool) -> int:
    ours = _Ours(job, name, from_factory)
    with ours.wrapper as wrapper:
        ours.step_seconds(0)
        pids = (os.getpid(), *wrapper.worker_pids, *wrapper.server_pids)
        return sum(map(_held_bytes, pids)) + _shared_bytes()


def _copies(jobs: Sequence[Job], name: str, from_factory: bool) -> float:
    """How memory grows from the small table to the large, in copies of it with its moments."""
    sizes = []
    for job in jobs:
        with contextlib.closing(PeerGroup(1, 1)) as caller:  # A fresh one each time.
            sizes += caller.call(_memory, job, name, from_factory)
    return (sizes[0] - sizes[1]) / ((jobs[0].rows - jobs[1].rows) * WIDTH * 4 * 3)


def run(job: Job, names: Sequence[str], repeats: int, quick: bool) -> dict[str, Any]:
    jobs = [job, job._replace(rows=job.rows // 10)]
    rows = [
        ["", "ms a step", "DDP / this", "this / host", "time / a tenth's", "traffic / a tenth's"]
    ]
    rows[0] += ["kB a step", "hit rate", "other s a fit"]
    runs = []
    # All would not fit in memory at once, so each has a run of its own beside its two yardsticks.
    yardsticks = [each for each in ("ddp", "host") if each in names]
    for number, name in enumerate([each for each in names if each not in yardsticks] or [None]):
        # Replicas leave no room for both.
        beside = yardsticks[:1] if name == "replicated" else yardsticks
        runs.append(trials := _trials(jobs, [*beside, *filter(None, [name])], repeats))
        rows += [_row(each, jobs, trials) for each in (*(() if number else beside), name) if each]
    print(report.table(rows))
    placed = [] if quick else [each for each in ("host", "servers") if each in names]
    copies = {
        name + ", from a factory" * made: _copies(jobs, name, made)
        for name in placed
        for made in (False, True)
    }
    for name, count in copies.items():
        print(f"Copies in memory, the caller's included: {name}: {count:.2f}")
    return {"runs": runs, "copies": copies}


def _row(name: str, jobs: Sequence[Job], trials: dict[str, dict[str, Any]]) -> list[str]:
    own, small = (trials[f"{name} {each.rows}"] for each in jobs)
    ddp, host = (trials.get(f"{each} {jobs[0].rows}") for each in ("ddp", "host"))
    row = [
        name,
        report.spread([1e3 * each for each in own["seconds"]], ".1f"),
        report.ratios(ddp["seconds"], own["seconds"]) if ddp else "",
        report.ratios(own["seconds"], host["seconds"]) if host else "",
        report.ratios(own["seconds"], small["seconds"]),
    ]
    if "bytes" not in own:
        return row + [""] * 4
    rate = np.median(own["hit rate"])
    return [
        *row,
        report.ratios(own["bytes"], small["bytes"]),
        f"{np.median(own['bytes']) / 1e3:,.0f}",
        f"{rate:.2f}" if rate else "",
        f"{np.median(own['other seconds']):.1f}",
    ]
