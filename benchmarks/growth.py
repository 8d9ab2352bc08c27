"""Time and memory at ten times the parameters, data and batches; traffic by the workers' number."""

import functools
import os
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report, workloads
from benchmarks.adapters import pss
from paralleltrain import Listener, ParallelWrapper, StepResult, TrainingMode
from paralleltrain.sync import TopKAccumulator
from paralleltrain.transport.zeromq import ZeroMQCollective

BASE = "base"
_SIZES = {"parameters": 256, "data": 6000, "batches": 300}
_QUICK_SIZES = {"parameters": 2, "data": 64, "batches": 2}
_TRAFFIC_WIDTH, _TRAFFIC_ROUNDS = 1024, 12


def run(workers: int, counts: Sequence[int], repeats: int, quick: bool) -> dict[str, Any]:
    base = _QUICK_SIZES if quick else _SIZES
    sizes = {BASE: base} | {f"10 times the {n}": base | {n: 10 * base[n]} for n in base}
    trials = {name: functools.partial(_fit, workers, **each) for name, each in sizes.items()}
    results = {
        "sizes": report.interleave(trials, repeats),
        "parameters": sum(p.numel() for p in workloads.perceptron(_TRAFFIC_WIDTH).parameters()),
        "traffic": {str(count): _traffic(count) for count in counts},
    }
    print(table(results), end="\n\n", flush=True)
    return results


def _builder(width: int, workers: int) -> ParallelWrapper.Builder:
    builder = ParallelWrapper.Builder(workloads.perceptron(width)).progress(False)
    return builder.optimizer(workloads.make_optimizer).devices(["cpu"]).workers(workers)


def _loader(samples: int) -> DataLoader:
    data = TensorDataset(torch.randn(samples, 784), torch.randint(10, (samples,)))
    return DataLoader(data, workloads.BATCH_SIZE, shuffle=True)


def _fit(workers: int, _: int, parameters: int, data: int, batches: int) -> dict[str, float]:
    """A first fit on started workers, with sharing the data."""
    builder, loader = _builder(parameters, workers), _loader(data)
    builder.loss(nn.functional.cross_entropy).averaging_frequency(workloads.AVERAGING_FREQUENCY)
    with builder.build() as wrapper:
        pids = [os.getpid(), *wrapper.worker_pids]
        before = sum(sum(pss(pid)) for pid in pids)
        seconds = wrapper.fit(loader, epochs=None, max_batches=batches).seconds
        return {"seconds": seconds, "bytes": sum(sum(pss(pid)) for pid in pids) - before}


class _Rounds(Listener):
    needs_weights = False

    def __init__(self) -> None:
        self.bytes_so_far: list[int] = []
        self.messages: list[float] = []

    def on_round_end(self, event: Any) -> None:
        self.bytes_so_far.append(event.bytes_sent)
        self.messages.append(event.metrics["messages"])


def _traffic(workers: int) -> dict[str, dict[str, float]]:
    """What one worker sends over ZeroMQ in an ordinary round."""
    found = {}
    for mode in (TrainingMode.AVERAGING, TrainingMode.SHARED_GRADIENTS):
        builder, rounds = _builder(_TRAFFIC_WIDTH, workers).transport("zmq"), _Rounds()
        builder.training_mode(mode).train_step(_counting_step).listeners(rounds)
        if mode is TrainingMode.SHARED_GRADIENTS:  # A rule that sends in every step.
            builder.gradients_accumulator(TopKAccumulator())
        with builder.build() as wrapper:
            wrapper.fit(_loader(_TRAFFIC_ROUNDS * workers * workloads.BATCH_SIZE))
        sent = torch.tensor(rounds.bytes_so_far).diff().double().median().item()
        found[mode.value] = {
            "bytes": sent / workers,
            "messages": statistics.median(rounds.messages),
        }
    return found


@functools.cache
def _messages_sent() -> list[int]:
    """On a worker: it gains an item for each message from now on."""
    sent, send = [], ZeroMQCollective._send

    def counting(self: ZeroMQCollective, peer: int, frames: Any) -> None:
        sent.append(peer)
        send(self, peer, frames)

    ZeroMQCollective._send = counting
    return sent


def _counting_step(model: nn.Module, batch: Any, optimizer: torch.optim.Optimizer) -> StepResult:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    count = len(_messages_sent())
    _messages_sent().clear()
    return StepResult(loss, metrics={"messages": count})


def table(results: Mapping[str, Any]) -> str:
    sizes = [["growth", "seconds", "/ base", "MB that the fit adds"]]
    base = [each["seconds"] for each in results["sizes"][BASE]]
    for name, fits in results["sizes"].items():
        seconds, megabytes = [e["seconds"] for e in fits], [e["bytes"] / 1e6 for e in fits]
        cells = report.spread(seconds, ".3g"), report.ratios(seconds, base)
        sizes.append([name, *cells, report.spread(megabytes, ".0f")])
    traffic = results["traffic"]
    rows = [["workers", *traffic]]
    for mode in next(iter(traffic.values())):
        rows.append([f"{mode}, kB", *(f"{e[mode]['bytes'] / 1e3:,.1f}" for e in traffic.values())])
        rows.append([f"{mode}, messages", *(f"{e[mode]['messages']:g}" for e in traffic.values())])
    return f"{report.table(sizes)}\n\n{report.table(rows)}"
