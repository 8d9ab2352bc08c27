"""Test accuracy and traffic of the sync rules on equal samples, each at its best learning rate."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import workloads
from paralleltrain import Listener, ParallelWrapper, TrainingMode, WorkerError, sync

Builder = ParallelWrapper.Builder


def _batch_norm_cnn() -> nn.Module:
    layers = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 2, 2, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    return layers.to(memory_format=torch.channels_last)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "mlp": partial(workloads.perceptron, 256, 128),
    "cnn": _batch_norm_cnn,
    "lstm": partial(workloads.RowLSTM, 64, 1),
}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adam": partial(torch.optim.Adam, fused=True),
}
#: Where every rule's search for its rate starts.
_FIRST_RATES = {
    "mlp": {"sgd": 0.05, "adam": 0.002},
    "cnn": {"sgd": 0.05, "adam": 0.004},
    "lstm": {"sgd": 0.2, "adam": 0.016},
}
_MOST_DOUBLINGS = 4


def _shared(accumulator: sync.SyncRule | None, builder: Builder) -> Builder:
    builder.training_mode(TrainingMode.SHARED_GRADIENTS)
    return builder if accumulator is None else builder.gradients_accumulator(accumulator)


def _outer(optimizer: Any, builder: Builder) -> Builder:
    return builder.outer_optimizer(optimizer).averaging_frequency(20)


def rules_for(workers: int) -> dict[str, Callable[[Builder], Builder]]:
    return {
        "synchronous": lambda builder: builder.averaging_frequency(1).warm_start(10**12),
        "default": partial(_shared, None),
        "top-k": partial(_shared, sync.TopKAccumulator()),
        "dl4j": partial(_shared, sync.EncodedGradientsAccumulator(workers)),
        "one-bit": partial(_shared, sync.OneBitAccumulator()),
        "averaging": lambda builder: builder.averaging_frequency(20).average_updaters(False),
        "bmuf": partial(_outer, sync.BlockMomentum()),
        "diloco": partial(_outer, sync.OuterNesterov()),
        "diloco-8-overlap": partial(_outer, sync.OuterNesterov(bits=8, overlap=True)),
    }


class _OrdinaryTraffic(Listener):
    """The bytes of all rounds but the flushes, which come between an epoch's last and its end."""

    needs_weights = False
    total = _before = 0

    def on_round_end(self, event: Any) -> None:
        self.total, self._before = self.total + event.bytes_sent - self._before, event.bytes_sent

    def on_epoch_end(self, event: Any) -> None:
        self._before = event.bytes_sent


class Trials:
    """Trains one model by one rule, from scratch each time."""

    def __init__(
        self,
        model: str,
        optimizer: str,
        rule: str,
        workers: int,
        epochs: int,
        data: Sequence[TensorDataset],
    ) -> None:
        self._make_model = MODELS[model]
        self._make_optimizer = OPTIMIZERS[optimizer]
        self._first_rate = _FIRST_RATES[model][optimizer]
        self._choose_rule = rules_for(workers)[rule]
        self._workers, self._epochs = workers, epochs
        self._train, self._test = data

    def run(self, rate: float, seed: int) -> dict[str, float]:
        torch.manual_seed(seed)
        model, traffic = self._make_model(), _OrdinaryTraffic()
        loader = DataLoader(self._train, workloads.BATCH_SIZE, shuffle=True)
        builder = (
            Builder(model)
            .optimizer(self._make_optimizer(model.parameters(), lr=rate))
            .scheduler(lambda each: CosineAnnealingLR(each, self._epochs * len(loader)))
            .loss(nn.functional.cross_entropy)
            .workers(self._workers)
            .devices(["cpu"])
            .transport("zmq")
            .listeners(traffic)
            .progress(False)
            .seed(seed)
        )
        with self._choose_rule(builder).build() as wrapper:
            try:
                result = wrapper.fit(loader, self._epochs)
            except WorkerError as error:
                if "finite" not in str(error):
                    raise
                return {"rate": rate, "seed": seed, "accuracy": 0.0}
        steps = self._epochs * -(-len(loader) // self._workers)
        ring = steps * 2 * (self._workers - 1) * sum(each.nbytes for each in model.parameters())
        return {
            "rate": rate,
            "seed": seed,
            "accuracy": workloads.accuracy(model, self._test),
            "ordinary_saving": ring / traffic.total,
            "saving": ring / result.bytes_sent,
        }

    def search(self, doublings: int) -> list[dict[str, float]]:
        """Seed 0, halving and doubling the rate until the best lies between two worse ones."""
        tried = {0: self.run(self._first_rate, 0)}
        while True:
            best = max(tried, key=lambda each: tried[each]["accuracy"])
            untried = [n for n in (best - 1, best + 1) if n not in tried and abs(n) <= doublings]
            if not untried:
                return list(tried.values())
            tried[untried[0]] = self.run(self._first_rate * 2.0 ** untried[0], 0)


def run(
    models: Sequence[str],
    optimizers: Sequence[str],
    rules: Sequence[str],
    workers: int,
    epochs: int,
    seeds: int,
    data: Sequence[TensorDataset],
    quick: bool,
) -> dict[str, list[dict[str, float]]]:
    print(f"{'':<32}{'rate':<10}{'accuracy in %':<26}fewer bytes: in ordinary steps, in all")
    results = {}
    for model, optimizer, rule in itertools.product(models, optimizers, rules):
        name = f"{model}, {optimizer}, {rule}"
        trials = Trials(model, optimizer, rule, workers, epochs, data)
        tried = trials.search(0 if quick else _MOST_DOUBLINGS)
        best = max(tried, key=lambda each: each["accuracy"])
        repeated = [trials.run(best["rate"], seed) for seed in range(1, seeds)]
        results[name] = tried + repeated
        scores = [each["accuracy"] for each in (best, *repeated)]
        mean = f"{statistics.mean(scores):.2f} ({min(scores):.2f} to {max(scores):.2f})"
        savings = ", ".join(f"{best.get(key, 0):.1f}x" for key in ("ordinary_saving", "saving"))
        print(f"{name:<32}{best['rate']:<10g}{mean:<26}{savings}", flush=True)
    return results
