"""What averaging and shared gradients cost in accuracy, with a plain loop's hyperparameters."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report, rules, tasks
from paralleltrain import DivergedError, ParallelWrapper, TrainingMode, sync

Builder = ParallelWrapper.Builder

CONTEXT, CHARACTERS = 32, 560_000
MODELS = rules.MODELS | {tasks.TRANSFORMER: functools.partial(tasks.Transformer, 64, 2, CONTEXT)}
#: Within 0.2 points of a plain loop's best over 2 epochs on seed 0, among rates that double.
RATES = {
    "mlp": {"sgd": 0.05, "adam": 0.002},
    "cnn": {"sgd": 0.05, "adam": 0.004},
    "lstm": {"sgd": 0.2, "adam": 0.008},
    tasks.TRANSFORMER: {"sgd": 0.4, "adam": 0.008},
}
PLAIN, DDP, SHARED, RECIPE = "plain loop", "DDP's step", "shared gradients", "averaging recipe"
_STEPS_PER_ROUND = 8


def _recipe(builder: Builder) -> Builder:
    outer = sync.OuterNesterov(lr=0.6, momentum=0.75, inner_momentum=0.5, orthogonalize=True)
    return builder.full_batch(True).averaging_frequency(_STEPS_PER_ROUND).outer_optimizer(outer)


def _scaled(scaling: str, builder: Builder) -> Builder:
    return builder.averaging_frequency(_STEPS_PER_ROUND).lr_scaling(scaling)


def _shared(builder: Builder) -> Builder:
    return builder.training_mode(TrainingMode.SHARED_GRADIENTS).transport("zmq")


_SCALINGS = ("auto", "none", "sqrt", "linear")
_CONTENDERS: dict[str, Callable[[Builder], Builder]] = {
    RECIPE: _recipe,
    SHARED: _shared,
    DDP: lambda builder: builder.full_batch(False),
    **{each: functools.partial(_scaled, each) for each in _SCALINGS},
}
#: Each part's workers and contenders. The first is judged against the best of the others.
PARTS = {
    "averaging": (8, (RECIPE, PLAIN)),
    "scaling": (8, _SCALINGS),
    "shared": (4, (SHARED, DDP)),
}


class Job:
    """One model and optimizer on their data."""

    def __init__(self, model: str, optimizer: str, epochs: int, source: tasks.Source) -> None:
        self._name, self._epochs = model, epochs
        self._optimizer = functools.partial(rules.OPTIMIZERS[optimizer], lr=RATES[model][optimizer])
        self._train, self._test = _data(model, source)
        self._loss = tasks.loss_for(model)

    def run(self, contender: str, workers: int, seed: int) -> dict[str, float]:
        """The score is infinitely low if training has diverged."""
        torch.manual_seed(seed)
        model, saving = MODELS[self._name](), {}
        order, size = torch.Generator().manual_seed(seed), tasks.batch_size(self._name)
        loader = DataLoader(self._train, size, shuffle=True, generator=order)
        optimizer = self._optimizer(model.parameters())
        scheduler = CosineAnnealingLR(optimizer, self._epochs * len(loader))
        if contender == PLAIN:
            self._plain_loop(model, optimizer, scheduler, loader)
        else:
            builder = Builder(model).optimizer(optimizer).scheduler(scheduler).loss(self._loss)
            builder.workers(workers).threads_per_worker(1).devices(["cpu"]).progress(False)
            with _CONTENDERS[contender](builder).build() as wrapper:
                try:
                    result = wrapper.fit(loader, self._epochs)
                except DivergedError:
                    return {"score": -math.inf}
            if contender == SHARED:
                steps = self._epochs * -(-len(loader) // workers)
                ring = steps * 2 * (workers - 1) * sum(each.nbytes for each in model.parameters())
                saving = {"saving": ring / result.bytes_sent}
        score = tasks.score(self._name, model.eval(), self._test)
        return {"score": -math.inf if math.isnan(score) else score, **saving}

    def _plain_loop(self, model: nn.Module, optimizer: Any, scheduler: Any, loader: Any) -> None:
        for _ in range(self._epochs):
            for inputs, targets in loader:
                optimizer.zero_grad()
                self._loss(model(inputs), targets).backward()
                optimizer.step()
                scheduler.step()


@functools.cache
def _data(model: str, source: tasks.Source) -> tuple[TensorDataset, TensorDataset]:
    if model != tasks.TRANSFORMER:
        return tasks.data_for(model, source)
    return tasks.windows(tasks.symbols_of(source)[:CHARACTERS], CONTEXT, stride=CONTEXT)


def run(
    parts: Sequence[str],
    models: Sequence[str],
    optimizers: Sequence[str],
    epochs: int,
    seeds: int,
    source: tasks.Source,
) -> dict[str, dict[str, list[dict[str, float]]]]:
    results = {}
    for part, model, optimizer in itertools.product(parts, models, optimizers):
        workers, contenders = PARTS[part]
        workers, job = 2 if source.quick else workers, Job(model, optimizer, epochs, source)
        trials = {each: [job.run(each, workers, n) for n in range(seeds)] for each in contenders}
        results[name := f"{part}, {model}, {optimizer}"] = trials
        print(name, _summary(trials, is_loss=model == tasks.TRANSFORMER), sep="\n", end="\n\n")
    return results


def _summary(trials: dict[str, list[dict[str, float]]], is_loss: bool) -> str:
    rows, means = [["", "loss" if is_loss else "accuracy in %", "by seed"]], []
    form = ".3f" if is_loss else ".2f"
    for name, runs in trials.items():
        scores = [each["score"] for each in runs]
        means.append(statistics.mean(scores))
        rows.append(
            [name, f"{abs(means[-1]):{form}}", " ".join(f"{abs(n):{form}}" for n in scores)]
        )
    own, best = means[0], max(means[1:])
    gap = f"{own / best - 1:.1%}" if is_loss else f"{best - own:.2f} points"
    savings = [each["saving"] for each in trials.get(SHARED, ()) if "saving" in each]
    fewer = f", on {min(savings):,.0f} times fewer bytes than a ring" if savings else ""
    return f"{report.table(rows)}\nThe first is behind the best of the others by {gap}{fewer}."
