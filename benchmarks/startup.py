"""How soon the first batch trains, and the memory (PSS) of each worker. Linux only."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import loops, network, ours, report, tasks
from benchmarks.adapters import pss
from benchmarks.contenders import OURS
from benchmarks.peers import LOOPBACK, PeerGroup
from benchmarks.runs import Run

BARE, FIRST_FIT, SECOND_FIT = (
    "bare process",
    "build() and a first round",
    "a second fit's first loss",
)
_BARE_SCRIPT = """
import time, torch
weight = torch.zeros(1, requires_grad=True)
weight.sum().backward()
torch.optim.SGD([weight], lr=0.1).step()
print(time.monotonic())
"""
_LIMIT_SECONDS = 300
_SECOND_FITS = 5


def run(peers: Sequence[str], workers: int, repeats: int, source: tasks.Source) -> dict[str, Any]:
    job, later = Run("mlp", source, workers, steps=1), []
    trials = {
        BARE: lambda _: _seconds_until_printed(["-c", _BARE_SCRIPT]),
        FIRST_FIT: lambda _: _first_fit(job, later),
    }
    if not source.quick:
        report.interleave(trials, 1)  # Kernels get compiled, and files read.
        later.clear()
    starts = report.interleave(trials, repeats) | {SECOND_FIT: later}
    # torchrun listens on every interface.
    names = [OURS, *(p for p in peers if network.is_isolated() or p == loops.ONE_PROCESS)]
    scripts = {name: partial(_script, name, job) for name in names}
    results = {
        "seconds": starts,
        "scripts": report.interleave(scripts, min(repeats, 3)),
        "memory": {} if source.quick else _peers_memory(job),
    }
    for count in (workers,) if source.quick else (1, workers, 2 * workers):
        results["memory"][f"{OURS}, {count} worker(s)"] = _our_memory(job, count)
    print(table(results), end="\n\n", flush=True)
    return results


def _seconds_until_printed(arguments: Sequence[str]) -> float:
    environment, began = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK}, time.monotonic()
    done = subprocess.run(
        [sys.executable, *arguments],
        env=environment,
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
        timeout=_LIMIT_SECONDS,
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(arguments)} failed:\n{done.stderr}")
    return max(map(float, done.stdout.split())) - began


def _script(name: str, job: Run, _: int) -> float:
    command = ["-m", "benchmarks.cold", name, str(job.workers), str(job.source.quick)]
    if name not in (OURS, loops.ONE_PROCESS):
        launcher = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {job.workers}"
        command = ["-m", "torch.distributed.run", *launcher.split(), *command]
    return _seconds_until_printed(command)


def _first_fit(job: Run, second_fits: list[float]) -> float:
    with tempfile.NamedTemporaryFile("r") as stamps:
        path = stamps.name

        def stamping_loss(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
            with open(path, "a") as file:
                file.write(f"{time.monotonic()}\n")
            return torch.nn.functional.cross_entropy(output, target)

        builder, loader = ours.builder_for(job).loss(stamping_loss), ours.loader_for(job)
        began = time.monotonic()
        with builder.progress(False).build() as wrapper:
            wrapper.fit(loader, max_batches=job.workers)
            seconds = time.monotonic() - began
            for _ in range(1 if job.source.quick else _SECOND_FITS):
                loader, began = ours.loader_for(job), time.monotonic()
                wrapper.fit(loader, max_batches=job.workers)
                second_fits.append(max(map(float, stamps.read().split())) - began)
    return seconds


def _our_memory(job: Run, workers: int) -> dict[str, float]:
    """After an epoch, in which the workers together have read all of the data."""
    with ours.builder_for(job).workers(workers).progress(False).build() as wrapper:
        wrapper.fit(ours.loader_for(job))
        own = [pss(pid) for pid in wrapper.worker_pids]
        shared = sum(each.shared_file for each in (*own, pss(os.getpid())))
    return {"own": sum(each.other for each in own) / workers, "shared": shared}


def _peers_memory(job: Run) -> dict[str, dict[str, float]]:
    with contextlib.closing(PeerGroup(job.workers, 1)) as group:
        group.call(loops.train, loops.DDP, True, Run("mlp", job.source, job.workers, steps=20))
        own = sum(pss(pid).other for pid in group.pids) / job.workers
    return {f"{loops.DDP}, {job.workers} processes": {"own": own, "shared": 0}}


def table(results: Mapping[str, Any]) -> str:
    seconds, scripts = results["seconds"], results["scripts"]
    starts = [["start-up", "seconds"], *([n, report.spread(v, ".3g")] for n, v in seconds.items())]
    starts.append([f"{FIRST_FIT} / {BARE}", report.ratios(seconds[FIRST_FIT], seconds[BARE])])
    starts += [[f"whole script: {n}", report.spread(v, ".3g")] for n, v in scripts.items()]
    memory = [["memory, MB", "each worker's own", "shared by all"]]
    for name, sizes in results["memory"].items():
        memory.append([name, *(f"{sizes[part] / 1e6:,.0f}" for part in ("own", "shared"))])
    return f"{report.table(starts)}\n\n{report.table(memory)}"
