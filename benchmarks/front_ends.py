"""Each front end's throughput, beside that of the wrapper with the same settings.

A trial is a whole call on workers that are already warm, from building the model to its result.
"""

import contextlib
import functools
import io
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report, workloads
from paralleltrain import ParallelWrapper, cli, estimator, save_weights, session

WORKERS = 2
#: So that a trial takes a few seconds.
SAMPLES = {"small": 480_000, "mlp": 48_000, "cnn": 16_000, "lstm": 16_000}
#: For the command line, whose factories take no arguments.
_chosen: dict[str, Any] = {}


def model() -> nn.Module:
    return workloads.make_model(_chosen["workload"])


def loader(batch_size: int = workloads.BATCH_SIZE) -> DataLoader:
    return DataLoader(_chosen["data"], batch_size, shuffle=True)


def _builder() -> Any:
    builder = ParallelWrapper.Builder(model()).optimizer(workloads.make_optimizer)
    return _place(builder.loss(cross_entropy).progress(False))


def _place(builder: Any) -> Any:
    builder.workers(WORKERS).devices(["cpu"]).seed(0)
    return builder.averaging_frequency(workloads.AVERAGING_FREQUENCY)


def _wrapper_with_checkpoint(batches: int, folder: Path) -> None:
    with _builder().checkpoints(folder).build() as wrapper:
        wrapper.fit(loader(), None, max_batches=batches)


def _estimator(batches: int, folder: Path) -> None:
    def model_fn(mode: Any) -> estimator.EstimatorSpec:
        made = model()
        optimizer = workloads.make_optimizer(made)
        return estimator.EstimatorSpec(mode, model=made, loss=cross_entropy, optimizer=optimizer)

    config = estimator.RunConfig(
        tf_random_seed=0,
        chip="cpu",
        iterations_per_loop=workloads.AVERAGING_FREQUENCY,
        session_config=estimator.SessionConfig(workers=WORKERS),
    )
    with estimator.Estimator(model_fn, folder, config) as made:
        made.train(lambda: loader(), max_steps=batches, epochs=None)


def _wrapper_with_output(batches: int, folder: Path) -> None:
    with _builder().build() as wrapper:
        wrapper.fit(loader(), None, max_batches=batches)
    save_weights(wrapper.model, folder / "model.safetensors")


def _command_line(batches: int, folder: Path) -> None:
    flags = {
        "model": f"{__name__}:model",
        "data": f"{__name__}:loader",
        "optimizer": "benchmarks.workloads:make_optimizer",
        "loss": "cross_entropy",
        "workers": WORKERS,
        "devices": "cpu",
        "seed": 0,
        "averaging-frequency": workloads.AVERAGING_FREQUENCY,
        "max-batches": batches,
        "output": folder / "model.safetensors",
    }
    if cli.main(["train", "--no-progress", *(f"--{name}={each}" for name, each in flags.items())]):
        raise RuntimeError("The command has failed.")


def _wrapper_with_full_batch(batches: int, _: Path) -> None:
    with _builder().full_batch(True).build() as wrapper:
        samples = batches * workloads.BATCH_SIZE
        wrapper.fit(loader(WORKERS * workloads.BATCH_SIZE), None, max_samples=samples)


def _error(output: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return (output.argmax(1) != labels).float().mean()


def _session(batches: int, _: Path, is_furnished: bool = False) -> None:
    made = model()
    parts: tuple[Any, ...] = cross_entropy, workloads.make_optimizer(made), []
    if is_furnished:
        learner = session.Learner(parts[1], [0.01, 0.005], 0.9)
        parts = (cross_entropy, _error), learner, [session.ProgressPrinter()]
    session.training_session(
        session.Trainer(made, *parts, configure=_place),
        session.MinibatchSource(dict(zip("xy", _chosen["data"].tensors, strict=True))),
        WORKERS * workloads.BATCH_SIZE,
        {"input": "x", "labels": "y"},
        max_samples=batches * workloads.BATCH_SIZE,
    ).train()


_Trial = Callable[[int, Path], None]
#: Each with the wrapper's like for like.
PAIRS: dict[str, tuple[_Trial, _Trial]] = {
    "command": (_command_line, _wrapper_with_output),
    "estimator": (_estimator, _wrapper_with_checkpoint),
    "session": (_session, _wrapper_with_full_batch),
    "furnished-session": (functools.partial(_session, is_furnished=True), _wrapper_with_full_batch),
    # The wrapper beside itself shows the noise.
    "control": (_wrapper_with_output, _wrapper_with_output),
}


def _seconds(trial: _Trial, batches: int, _: int) -> float:
    quiet = contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO())
    with tempfile.TemporaryDirectory() as folder, quiet[0], quiet[1]:
        began = time.perf_counter()
        trial(batches, Path(folder))
        return time.perf_counter() - began


def run(
    names: Sequence[str], pairs: Sequence[str], data: TensorDataset, repeats: int, quick: bool
) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for workload in names:
        samples = 256 if quick else SAMPLES[workload]
        _chosen.update(workload=workload, data=data)
        batches = samples // workloads.BATCH_SIZE
        for name in pairs:
            pair = PAIRS[name]
            timed = (functools.partial(_seconds, each, batches) for each in pair)
            trials = dict(zip(("front end", "wrapper"), timed, strict=True))
            for each in () if quick else pair:
                _seconds(each, 12, 0)
            results.setdefault(name, {})[workload] = report.interleave(trials, repeats)
    rows = [
        [name, *(report.ratios(each["wrapper"], each["front end"]) for each in own.values())]
        for name, own in results.items()
    ]
    print(report.table([["Throughput / the wrapper's", *names], *rows]))
    return results
