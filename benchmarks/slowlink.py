"""Time to accuracy over a slow link, beside DDP and its compression hooks.

A trial trains mlp from scratch with Adam, whose rate falls to zero over a given number of steps.
Its result does not depend on the link. So each contender is first tuned with no limit, and the
fewest steps that reach the target are found for each seed. Then those runs are timed.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.optim.lr_scheduler import LinearLR
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report, warm, workloads
from benchmarks.network import Network
from benchmarks.peers import PeerGroup
from benchmarks.workloads import BATCH_SIZE
from paralleltrain import ParallelWrapper, TrainingMode, sync
from paralleltrain.system.resources import usable_cores

TARGET_PERCENT = 85.0
OURS = "paralleltrain, top-k"
_STEPS = [round(50 * 1.2**rung) for rung in range(18)]
_FIRST_RUNG = 7
_DENSITY = sync.TopKAccumulator().density
_RATES = [0.002, 0.001, 0.004]
#: For each contender, the values to try of each setting, beginning with the first.
_CHOICES: dict[str, dict[str, list[Any]]] = {
    OURS: {"rate": [0.001, 0.0005, 0.002]},
    "paralleltrain, tuned": {
        "rate": [0.001, 0.0005, 0.002],
        "density": [_DENSITY, 0.01, 0.03],
        "frequency": [1, 2, 4],
    },
    "DDP": {"rate": _RATES},
    "DDP, fp16": {"rate": _RATES, "fp16": [True]},
    "DDP, PowerSGD": {"rate": _RATES, "rank": [4, 1, 2, 8], "start": [2, 10]},
}


class Outcome(NamedTuple):
    seconds: float
    accuracy: float
    bytes_sent: int


def _setup(steps: int, seed: int, rate: float) -> tuple[nn.Module, Any, Any]:
    model = workloads.make_model("mlp", seed)
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    return model, optimizer, LinearLR(optimizer, 1, 0, steps)


def _loader(train: TensorDataset, seed: int) -> DataLoader:
    generator = torch.Generator().manual_seed(seed)
    return DataLoader(train, BATCH_SIZE, shuffle=True, generator=generator)


def _our_trial(
    data: Sequence[TensorDataset], workers: int, steps: int, seed: int, settings: dict[str, Any]
) -> tuple[float, float]:
    """A whole warm `fit`: sending the model and the data, the flush, and bringing all back."""
    model, optimizer, scheduler = _setup(steps * workers, seed, settings["rate"])
    builder = (
        ParallelWrapper.Builder(model)
        .optimizer(optimizer)
        .scheduler(scheduler)
        .loss(nn.functional.cross_entropy)
        .workers(workers)
        .devices(["cpu"])
        .transport("zmq")
        .training_mode(TrainingMode.SHARED_GRADIENTS)
        .averaging_frequency(settings.get("frequency", 1))
        .gradients_accumulator(sync.TopKAccumulator(settings.get("density", _DENSITY)))
        .progress(False)
    )
    with builder.build() as wrapper:
        result = wrapper.fit(_loader(data[0], seed), epochs=None, max_batches=steps * workers)
    return result.seconds, workloads.accuracy(model, data[1])


def _ddp_trial(steps: int, seed: int, settings: dict[str, Any], quick: bool) -> tuple[float, float]:
    """The training loop alone, on the batches that our workers get."""
    data = workloads.load_data(quick)[1:]
    images, labels = data[0].tensors
    model, optimizer, scheduler = _setup(steps, seed, settings["rate"])
    # PowerSGD's callbacks would mix up gloo's operations if there were several buckets.
    buckets = {"bucket_cap_mb": 1000} if "rank" in settings else {}
    replica = nn.parallel.DistributedDataParallel(
        model, init_sync=False, gradient_as_bucket_view=True, **buckets
    )
    if "fp16" in settings:
        replica.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if "rank" in settings:
        state = powerSGD_hook.PowerSGDState(
            None, settings["rank"], settings["start"], orthogonalization_epsilon=1e-8
        )
        replica.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    order = _loader(TensorDataset(torch.arange(len(labels))), seed)
    batches: list[torch.Tensor] = []
    while len(batches) < steps * dist.get_world_size():
        batches += [rows for (rows,) in order]
    dist.barrier()
    began = time.perf_counter()
    for rows in batches[dist.get_rank() :: dist.get_world_size()][:steps]:
        optimizer.zero_grad()
        outputs = replica(images.index_select(0, rows))
        nn.functional.cross_entropy(outputs, labels.index_select(0, rows)).backward()
        optimizer.step()
        scheduler.step()
    return time.perf_counter() - began, workloads.accuracy(model, data[1])


class _Contender:
    def __init__(
        self, trial: Callable[..., tuple[float, float]], network: Network, quick: bool
    ) -> None:
        self._trial, self._network, self._quick = trial, network, quick
        self._unlimited = functools.cache(
            lambda steps, seed, pairs: self.run(steps, seed, dict(pairs))
        )
        self._rung = _FIRST_RUNG

    def run(self, steps: int, seed: int, settings: dict[str, Any]) -> Outcome:
        before = self._network.bytes_sent()
        return Outcome(*self._trial(steps, seed, settings), self._network.bytes_sent() - before)

    def fewest_steps(self, seed: int, settings: dict[str, Any]) -> tuple[int, Outcome]:
        """Walks the ladder from where the last search ended."""

        def at(rung: int) -> Outcome:
            return self._unlimited(_STEPS[rung], seed, tuple(settings.items()))

        if self._quick:
            return 4, self._unlimited(4, seed, tuple(settings.items()))
        rung = self._rung
        while at(rung).accuracy < TARGET_PERCENT and rung < len(_STEPS) - 1:
            rung += 1
        while rung and at(rung - 1).accuracy >= TARGET_PERCENT:
            rung -= 1
        self._rung = min(rung, self._rung + 1)
        return _STEPS[rung], at(rung)

    def tune(self, choices: dict[str, list[Any]], bytes_per_second: float) -> dict[str, Any]:
        """One setting after another, on seed 0, by the time to be expected under the limit."""

        def cost(settings: dict[str, Any]) -> tuple[bool, float]:
            seconds, accuracy, sent = self.fewest_steps(0, settings)[1]
            return accuracy < TARGET_PERCENT, seconds + sent / bytes_per_second

        best = {name: values[0] for name, values in choices.items()}
        for name, values in {} if self._quick else choices.items():
            best = min(({**best, name: value} for value in values), key=cost)
        return best


def run(
    megabits: Sequence[int], workers: int, seeds: int, data: Sequence[TensorDataset], quick: bool
) -> dict[str, Any]:
    network, results = Network(workers), {}
    threads = max(usable_cores() // workers, 1)
    with (
        contextlib.closing(PeerGroup(workers, threads, network)) as peers,
        network.placing_workers(),
        warm.workers_kept(),
    ):
        ours = _Contender(functools.partial(_our_trial, data, workers), network, quick)
        theirs = _Contender(
            lambda *given: max(peers.call(_ddp_trial, *given, quick)), network, quick
        )
        contenders = {name: theirs if name.startswith("DDP") else ours for name in _CHOICES}
        for name, contender in contenders.items():  # Workers start, and code is loaded.
            contender.run(4, 0, {key: values[0] for key, values in _CHOICES[name].items()})
        for rate in megabits:
            results[f"{rate} Mbit/s"] = _race(contenders, network, rate, workers, seeds)
            print(_table(rate, results[f"{rate} Mbit/s"]), end="\n\n", flush=True)
    return results


def _race(
    contenders: dict[str, _Contender], network: Network, megabits: int, workers: int, seeds: int
) -> dict[str, Any]:
    network.limit(None)
    results: dict[str, Any] = {}
    for name, contender in contenders.items():
        settings = contender.tune(_CHOICES[name], workers * megabits * 1e6 / 8)
        steps = [contender.fewest_steps(seed, settings)[0] for seed in range(seeds)]
        results[name] = {"settings": settings, "steps": steps, "accuracy": [], "bytes_sent": []}
    network.limit(megabits)

    def timed(name: str, seed: int) -> float:
        result = results[name]
        outcome = contenders[name].run(result["steps"][seed], seed, result["settings"])
        result["accuracy"].append(outcome.accuracy)
        result["bytes_sent"].append(outcome.bytes_sent)
        return outcome.seconds

    trials = {name: functools.partial(timed, name) for name in contenders}
    for name, seconds in report.interleave(trials, seeds).items():
        results[name]["seconds"] = seconds
    return results


def _table(megabits: int, results: dict[str, Any]) -> str:
    title = f"{megabits} Mbit/s, to {TARGET_PERCENT:g}%"
    lines = [f"{title:<29}{'seconds':<26}{'this / top-k':<26}{'steps':<20}MB sent"]
    for name, each in results.items():
        missed = " MISSED THE TARGET" if min(each["accuracy"]) < TARGET_PERCENT else ""
        lines.append(
            f"{name:<29}{report.spread(each['seconds'], '.1f'):<26}"
            f"{report.ratios(each['seconds'], results[OURS]['seconds']):<26}"
            f"{report.spread(each['steps'], '.0f'):<20}"
            f"{report.spread([n / 1e6 for n in each['bytes_sent']], '.1f')} "
            f"{each['settings']}{missed}"
        )
    return "\n".join(lines)
