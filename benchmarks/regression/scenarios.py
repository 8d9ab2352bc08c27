"""Small seeded runs in every mode. They use the public API alone, so any release can run them.

A scenario returns all that must not change, as nested dicts and lists of tensors and numbers.
"""

import copy
import itertools
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from paralleltrain import (
    FitResult,
    Listener,
    ParallelWrapper,
    StepResult,
    TrainerContext,
    TrainingMode,
    WorkspaceMode,
    embeddings,
    optim,
    sync,
)

#: The file in which a scenario's result is saved.
OUTCOME = "outcome.pt"
_EPOCHS = 2

# Models and data


def network() -> nn.Module:
    hidden = [nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*hidden, nn.Linear(16, 3))


def partly_frozen() -> nn.Module:
    model = network()
    model[0].requires_grad_(False)
    return model


def two_networks() -> nn.Module:
    return nn.ModuleDict({"body": network(), "critic": nn.Linear(3, 1)})


class Tables(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wide = nn.EmbeddingBag(200, 3, mode="sum", sparse=True)
        self.deep = nn.Embedding(200, 4, sparse=True)
        self.head = nn.Linear(6 * 4, 3)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        ids = (inputs.abs() * 40).long().clamp(max=199)
        return self.wide(ids) + self.head(self.deep(ids).flatten(1))


def samples(count: int = 109) -> TensorDataset:
    """They make 14 batches: the last is short, and so is the last round."""
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def loader() -> DataLoader:
    return DataLoader(samples(), 8, shuffle=True)


def batches(count: int = 109, size: int = 8) -> list[Any]:
    return list(DataLoader(samples(count), size))


class Stream:
    """It has no length, and draws from the global generator."""

    def __iter__(self) -> Iterator[Any]:
        for inputs, targets in batches():
            yield inputs + torch.randn_like(inputs) / 10, targets


# What users give to the Builder


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=0.01)


def two_optimizers(model: nn.Module) -> dict[str, torch.optim.Optimizer]:
    return {"body": adam(model.body), "critic": sgd(model.critic)}


def table_optimizers(model: Tables) -> dict[str, torch.optim.Optimizer]:
    return {
        "wide": optim.FTRL(model.wide.parameters(), lr=0.1, l1=1e-3),
        "deep": torch.optim.SparseAdam(model.deep.parameters(), lr=0.01),
        "head": adam(model.head),
    }


def one_cycle(optimizer: torch.optim.Optimizer) -> lr_scheduler.LRScheduler:
    return lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=200)


def rate_by_sample(optimizer: torch.optim.Optimizer, samples_before: int, count: int) -> None:
    optimizer.param_groups[0]["lr"] = 0.005 * count / (1 + samples_before / 50)


def adversarial_step(model: nn.Module, batch: Any, optimizers: Any) -> StepResult:
    inputs, targets = batch
    output = model.body(inputs)
    optimizers["critic"].zero_grad()
    critic_loss = (model.critic(output.detach()) - torch.randn(len(inputs), 1)).square().mean()
    critic_loss.backward()
    optimizers["critic"].step()
    optimizers["body"].zero_grad()
    loss = nn.functional.cross_entropy(output, targets) - model.critic(output).mean() / 10
    loss.backward()
    optimizers["body"].step()
    return StepResult(loss, metrics={"critic": critic_loss})


class AverageOneThird(sync.SyncRule):
    def exchange(self, round: sync.Round) -> None:
        turn = round.state["turn"] = (round.state.get("turn", -1) + 1) % 3
        self._average(round, slice(turn, None, 3))

    def flush(self, round: sync.Round) -> None:
        self._average(round, slice(None))

    def _average(self, round: sync.Round, part: slice) -> None:
        change = (round.local[part] - round.agreed[part]) * round.group.share
        round.group.all_reduce(change)
        round.agreed[part] += change
        round.local[part] = round.agreed[part]


class AverageOneThirdContext(TrainerContext):
    def create(self, rank: int, workers: int, accumulator: Any) -> sync.SyncRule:
        return AverageOneThird()


class SmoothedGradients(sync.GradientRule):
    buffers = ("smoothed",)

    def combine(self, gradients: Any, states: Any, group: sync.Group) -> None:
        for gradient, state in zip(gradients, states, strict=True):
            gradient.copy_(state["smoothed"].lerp_(gradient, 0.5) * group.share)
            group.all_reduce(gradient)


class RoundLog(Listener):
    def __init__(self, needs_weights: bool) -> None:
        self.needs_weights = needs_weights
        self.rounds: list[Any] = []

    def on_round_end(self, event: Any) -> None:
        self.rounds.append([event.batches, event.samples, event.loss, event.max_loss])
        if self.needs_weights:
            self.rounds.append(copy.deepcopy(event.model.state_dict()))


class Meddler(Listener):
    def on_round_end(self, event: Any) -> None:
        if event.rounds % 2:
            next(event.model.parameters()).data.mul_(0.99)
            event.wrapper.optimizer.param_groups[0]["lr"] *= 0.9


# Runs


def build(model: Callable[[], nn.Module] = network, **options: Any) -> ParallelWrapper:
    """Each option names a method of the Builder. A tuple is its arguments."""
    torch.manual_seed(0)
    builder = ParallelWrapper.Builder(model()).devices(["cpu"]).threads_per_worker(1).seed(0)
    defaults = {
        "optimizer": adam,
        "loss": nn.functional.cross_entropy,
        "workers": 2,
        # Named, as revisions may differ in their default mode.
        "training_mode": TrainingMode.AVERAGING,
        "averaging_frequency": 1,
    }
    for name, value in (defaults | options).items():
        if value is not None:
            getattr(builder, name)(*value if isinstance(value, tuple) else (value,))
    return builder.progress(False).build()


def state_of(wrapper: ParallelWrapper) -> dict[str, Any]:
    optimizers = wrapper.optimizer
    by_name = optimizers if isinstance(optimizers, dict) else {"only": optimizers}
    state = {
        "model": wrapper.model.state_dict(),
        "training": [module.training for module in wrapper.model.modules()],
        "optimizer": {name: each.state_dict() for name, each in by_name.items()},
        "schedule": getattr(wrapper.scheduler, "last_epoch", None),
    }
    return copy.deepcopy(state)


def history_of(result: FitResult) -> list[dict[str, float]]:
    """Epochs count from the history's first, as 0.1.0 numbers them from 0 in every fit."""
    history = [{k: v for k, v in epoch.items() if k != "seconds"} for epoch in result.history]
    return [each | {"epoch": each["epoch"] - history[0]["epoch"]} for each in history]


def fitted(wrapper: ParallelWrapper, data: Any, epochs: Any = 1, **options: Any) -> dict[str, Any]:
    result = wrapper.fit(data, epochs, **options)
    counts = {name: getattr(result, name) for name in ("loss", "samples", "batches", "rounds")}
    return {**state_of(wrapper), **counts, "history": history_of(result)}


def one_fit(data: Callable[[], Any] = loader, validate: bool = False, **options: Any) -> Any:
    with build(**options) as wrapper:
        return fitted(wrapper, data(), _EPOCHS, validation=batches(30) if validate else None)


def with_listeners(**options: Any) -> Any:
    found = {}
    for name, needs_weights in (("numbers", False), ("weights", True)):
        log = RoundLog(needs_weights)
        found[name] = {"rounds": log.rounds, **one_fit(listeners=log, **options)}
    return {**found, "meddling": one_fit(listeners=Meddler(), **options)}


def with_limits(**options: Any) -> Any:
    """Each fit takes up the pass where the last one stopped."""
    data = loader()
    with build(**options) as wrapper:
        return {
            "batches": fitted(wrapper, data, None, max_batches=5),
            "samples": fitted(wrapper, data, None, max_samples=97),
            "rest": fitted(wrapper, data),
            "endless": fitted(wrapper, itertools.cycle(batches()), None, max_batches=9),
        }


def with_scoring(**options: Any) -> Any:
    held_out = batches(30)
    with build(**options) as wrapper:
        return {
            "untrained": wrapper.evaluate(held_out, ["accuracy"]),
            "first fit": fitted(wrapper, loader(), _EPOCHS, validation=held_out),
            "scores": wrapper.evaluate(held_out, ["accuracy"]),
            "outputs": wrapper.predict(held_out),
            "second fit": fitted(wrapper, loader()),
            "later outputs": wrapper.predict(held_out),
        }


def with_changes(**options: Any) -> Any:
    """The user changes one thing after another, with a fit after each."""
    with build(**options) as wrapper:
        model, optimizer = wrapper.model, wrapper.optimizer
        found = {"first": fitted(wrapper, loader())}
        first = copy.deepcopy(found["first"])
        changes = {
            "nothing": lambda: None,
            "weights in place": lambda: nn.init.constant_(model[4].bias, 0.1),
            "weights through data": lambda: model[0].weight.data.mul_(0.5),
            "buffers": model[1].reset_running_stats,
            "learning rate": lambda: optimizer.param_groups[0].update(lr=0.003),
            "attribute": lambda: setattr(model[3], "p", 0.5),
            "one layer in eval mode": model[1].eval,
            "all in eval mode": model.eval,
            "all in training mode": model.train,
            "frozen": lambda: model[0].requires_grad_(False),
            "frozen weights": lambda: model[0].weight.data.add_(0.01),
            "thawed": lambda: model[0].requires_grad_(True),
            "new layer": lambda: model.__setitem__(2, nn.Tanh()),
            "model loaded": lambda: model.load_state_dict(first["model"]),
            "optimizer loaded": lambda: optimizer.load_state_dict(first["optimizer"]["only"]),
            "optimizer cleared": optimizer.state.clear,
            "seed": lambda: torch.manual_seed(1),
            "closed": wrapper.close,
        }
        for name, change in changes.items():
            change()
            found[name] = fitted(wrapper, batches(61))
    return found


@dataclass
class Resumed:
    """The revision's checkpoint, resumed by the working tree, against the revision's whole run."""

    options: dict[str, Any]
    #: Where the first run stops.
    batches: int

    def unbroken(self) -> Any:
        return self._fit(None)

    def stop_early(self, folder: Path) -> None:
        self._fit(folder, max_batches=self.batches)

    def resume(self, written: Path, folder: Path) -> Any:
        return self._fit(shutil.copytree(written, folder), resume=True)

    def _fit(self, folder: Path | None, **arguments: Any) -> Any:
        with build(checkpoints=folder, **self.options) as wrapper:
            result = wrapper.fit(loader(), 3, **arguments)
            if arguments.get("resume") and result.batches != 3 * len(loader()) - self.batches:
                raise RuntimeError("The fit did not go on from the checkpoint.")
            return {**state_of(wrapper), "history": history_of(result)}


def _shared(accumulator: sync.SyncRule | None = None, **options: Any) -> dict[str, Any]:
    mode = TrainingMode.SHARED_GRADIENTS
    return {"training_mode": mode, "gradients_accumulator": accumulator, **options}


_TOP_K = sync.TopKAccumulator()
_EVERY_3 = {"averaging_frequency": 3}
_CUSTOM = {"training_mode": TrainingMode.CUSTOM}
_TABLES = {"model": Tables, "optimizer": table_optimizers}
_OWN_STEP = {
    "model": two_networks,
    "optimizer": two_optimizers,
    "train_step": adversarial_step,
    "loss": None,
}
_IN_HALVES = {"full_batch": True, "data": partial(batches, size=19)}

#: Each is also run with 1 and 3 workers, over ZeroMQ, and from checkpoints.
_MODES = {
    "averaging": {**_EVERY_3, "scheduler": one_cycle},
    "own-updaters": {**_EVERY_3, "average_updaters": False},
    "warm-start": {**_EVERY_3, "warm_start": 6},
    "block-momentum": {**_EVERY_3, "outer_optimizer": sync.BlockMomentum(), "optimizer": sgd},
    "nesterov-overlap": {**_EVERY_3, "outer_optimizer": sync.OuterNesterov(bits=8, overlap=True)},
    "top-k": _shared(sync.TopKAccumulator(0.05), **_EVERY_3),
    "encoded": _shared(sync.EncodedGradientsAccumulator(threshold=5e-3), **_EVERY_3),
    "one-bit": _shared(sync.OneBitAccumulator(), **_EVERY_3),
    "sync-rule": {**_CUSTOM, **_EVERY_3, "trainer_factory": AverageOneThirdContext()},
    "gradient-rule": {**_CUSTOM, "gradients_accumulator": SmoothedGradients()},
    "train-step": {**_OWN_STEP, **_EVERY_3},
    "tables-replicated": {**_TABLES, **_EVERY_3},
    "tables-host": {**_TABLES, "table_placement": embeddings.HostDeviceMix()},
}

_OPTIONS = {
    "defaults": {},
    "sgd": {"optimizer": sgd},
    "sgd-every-3": {"optimizer": sgd, **_EVERY_3},
    "own-updaters-every-1": {"average_updaters": False},
    "seed": {"seed": 7},
    "float64": {
        "model": lambda: network().double(),
        "data": lambda: [(inputs.double(), targets) for inputs, targets in batches()],
    },
    "list": {"data": batches, **_EVERY_3},
    "stream": {"data": Stream, **_EVERY_3},
    "no-prefetch": {"data": Stream, "prefetch_buffer": 0},
    "batch-weight": {"batch_weight": lambda batch: (batch[1] == 0).sum(), **_EVERY_3},
    "epoch-schedule": {"scheduler": (partial(lr_scheduler.ExponentialLR, gamma=0.5), "epoch")},
    "sample-schedule": {"scheduler": (rate_by_sample, "sample"), "optimizer": sgd},
    "plateau-schedule": {
        "scheduler": partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.9),
        "validate": True,
    },
    "accumulate": {"accumulate": 3, "averaging_frequency": 2, "scheduler": one_cycle},
    "clipping": {"clip_grad_norm": 0.3, "optimizer": sgd},
    "lr-scaling-sqrt": {"lr_scaling": "sqrt", "scheduler": one_cycle},
    "lr-scaling-linear": {"lr_scaling": "linear", "workers": 3},
    "full-batch": _IN_HALVES,
    "full-batch-w3": {**_IN_HALVES, **_EVERY_3, "workers": 3},
    "full-batch-one-bit": _shared(sync.OneBitAccumulator(), **_IN_HALVES),
    "bf16": {"precision": "bf16", "validate": True},
    "fp16": {"precision": "fp16", "clip_grad_norm": 1.0, "accumulate": 2},
    "fp16-warm-start": {"precision": "fp16", "warm_start": 8},
    "frozen": {"model": partly_frozen, **_EVERY_3},
    "frozen-top-k": _shared(_TOP_K, model=partly_frozen),
    "nesterov": {"outer_optimizer": sync.OuterNesterov(), **_EVERY_3},
    "warm-start-top-k": _shared(_TOP_K, warm_start=5, scheduler=one_cycle),
    "top-k-default": _shared(_TOP_K),
    "top-k-flushes": _shared(sync.TopKAccumulator(0.02, flush_every=2)),
    "encoded-fixed": _shared(threshold_algorithm=sync.FixedThreshold(5e-3)),
    "encoded-target": _shared(
        threshold_algorithm=sync.TargetSparsity(5e-3, 0.1),
        residual_post_processor=sync.ResidualClipping(2, 2),
    ),
    "one-bit-clipped": _shared(sync.OneBitAccumulator(), clip_grad_norm=0.3, accumulate=2),
    "sync-rule-averaged-updaters": {**_MODES["sync-rule"], "average_updaters": True},
    "train-step-top-k": _shared(**_OWN_STEP),
    "train-step-one-bit": _shared(sync.OneBitAccumulator(), **_OWN_STEP),
    "train-step-clipped": {**_OWN_STEP, "clip_grad_norm": 0.3, "warm_start": 4},
    "tables-touched": {**_TABLES, "row_averaging": "touched"},
    "tables-top-k": _shared(_TOP_K, **_TABLES),
    "tables-lazy-adam": {**_TABLES, "optimizer": lambda model: optim.LazyAdam(model.parameters())},
    "tables-cached": {**_TABLES, "table_placement": embeddings.HostDeviceMix(vocab_cache_size=60)},
    "tables-server": {**_TABLES, "table_placement": embeddings.ParameterServer()},
}


def _scenarios() -> Iterator[tuple[str, Callable[[], Any] | Resumed]]:
    for name, options in (_MODES | _OPTIONS).items():
        yield name, partial(one_fit, **options)
    for name in ("averaging", "own-updaters", "top-k", "one-bit", "nesterov-overlap"):
        yield f"changes-{name}", partial(with_changes, **{**_MODES[name], "scheduler": None})
        yield f"listeners-{name}", partial(with_listeners, **_MODES[name])
    yield "changes-no-workspace", partial(with_changes, workspace_mode=WorkspaceMode.NONE)
    yield "changes-w1", partial(with_changes, workers=1)
    for name, options in _MODES.items():
        yield f"limits-{name}", partial(with_limits, **options)
        if "train_step" not in options:
            yield f"scoring-{name}", partial(with_scoring, **options)
        yield f"resume-epoch-{name}", Resumed(options, batches=14)
        yield f"resume-mid-round-{name}", Resumed(options, batches=18)
        yield f"w1-{name}", partial(one_fit, workers=1, **options)
        yield f"w3-{name}", partial(one_fit, workers=3, **options)
        yield f"zmq-{name}", partial(one_fit, workers=3, transport="zmq", **options)


SCENARIOS = dict(_scenarios())
