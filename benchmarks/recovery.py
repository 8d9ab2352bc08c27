"""The time from a worker's SIGKILL until training goes on, beside DDP under torchrun's restart."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import report, workloads
from paralleltrain import Listener, ParallelWrapper, StepResult

OURS, DDP = "paralleltrain", "DDP, restarted by torchrun"
_WORKLOAD, _STEPS_BEFORE_KILL, _LIMIT_SECONDS = "mlp", 60, 120


def _random_batch() -> tuple[torch.Tensor, torch.Tensor]:
    size = workloads.BATCH_SIZE
    return torch.randn(size, 1, 28, 28), torch.randint(10, (size,))


def _step(model: nn.Module, batch: Any, optimizer: torch.optim.Optimizer) -> StepResult:
    began = time.monotonic()
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return StepResult(loss, metrics={"began": began})


class _Killer(Listener):
    """Stops the clock when it hears of a committed round that began after the kill."""

    needs_weights = False

    def __init__(self, workers: int) -> None:
        self._batches = _STEPS_BEFORE_KILL * workers
        self._killed_at = self.seconds = 0.0

    def on_round_end(self, event: Any) -> None:
        if not self._killed_at and event.batches >= self._batches:
            self._killed_at = time.monotonic()
            os.kill(event.wrapper.worker_pids[-1], signal.SIGKILL)
        elif 0 < self._killed_at < event.metrics.get("began", 0) and not self.seconds:
            self.seconds = time.monotonic() - self._killed_at
            event.wrapper.stop_fit()


def _ours(workers: int) -> float:
    killer = _Killer(workers)
    builder = ParallelWrapper.Builder(workloads.make_model(_WORKLOAD)).train_step(_step)
    builder.optimizer(workloads.make_optimizer).listeners(killer).progress(False)
    with builder.devices(["cpu"]).workers(workers).averaging_frequency(1).build() as wrapper:
        if wrapper.fit(iter(_random_batch, None)).worker_failures != 1:
            raise RuntimeError("The fit ended before it had noticed the kill.")
    return killer.seconds


def _ddp(workers: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        options = f"--standalone --local-addr 127.0.0.1 --max-restarts 3 --nproc-per-node {workers}"
        command = [sys.executable, "-m", "torch.distributed.run", *options.split(), "-m", __name__]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(
            [*command, folder],
            env=environment,
            check=True,
            timeout=_LIMIT_SECONDS,
            capture_output=True,
        )
        killed, resumed = (float(Path(folder, n).read_text()) for n in ("killed", "resumed"))
    return resumed - killed


def _ddp_worker(folder: Path) -> None:
    """Its checkpoint is from the very step of the kill, so it has no work to do again."""
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    # The agent's store outlives a restart, with the dead workers' addresses in it.
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size
    )
    model = workloads.make_model(_WORKLOAD)
    optimizer = workloads.make_optimizer(model)
    if attempt != "0":
        weights, state = torch.load(folder / "checkpoint", weights_only=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    parallel = nn.parallel.DistributedDataParallel(model)
    for step in range(2 * _STEPS_BEFORE_KILL if attempt == "0" else 1):
        _step(parallel, _random_batch(), optimizer)
        if step == _STEPS_BEFORE_KILL and rank == size - 1:
            torch.save([model.state_dict(), optimizer.state_dict()], folder / "checkpoint")
            (folder / "killed").write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
    if rank == 0:
        (folder / "resumed").write_text(str(time.monotonic()))
    dist.destroy_process_group()


def run(workers: int, repeats: int) -> dict[str, list[float]]:
    trials = {OURS: lambda _: _ours(workers), DDP: lambda _: _ddp(workers)}
    seconds = report.interleave(trials, repeats)
    for name, values in seconds.items():
        print(f"{name:<28}{report.spread(values, '.2f')} s")
    print(f"{'DDP / ours':<28}{report.ratios(seconds[DDP], seconds[OURS], '.1f')}")
    return seconds


if __name__ == "__main__":
    _ddp_worker(Path(sys.argv[1]))
