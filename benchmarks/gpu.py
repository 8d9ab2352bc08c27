"""Workers on one GPU, beside a tuned plain loop on it.

The plain loop has a fused optimizer, gathers its batches as workers do, and never waits for the
GPU. Two workers share the GPU, and take half of the same batches each.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report, workloads
from paralleltrain import ParallelWrapper
from paralleltrain.input.batches import to_device
from paralleltrain.job.precision import autocast

PLAIN = "plain loop"
#: The Builder's calls.
_CONTENDERS: dict[str, dict[str, Any]] = {
    "1 worker": {"workers": 1, "averaging_frequency": 1},
    "1 worker, frequency 8": {"workers": 1, "averaging_frequency": 8},
    "2 workers, frequency 8": {"workers": 2, "averaging_frequency": 8},
}
_SAMPLES = 32_768
_WARM_UP_STEPS = 16


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_normed(width, width), nn.ReLU(), *_normed(width, width))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu(features + self.body(features))


def _normed(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


def _resnet() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, width in ((1, 64), (64, 128), (128, 256), (256, 512)):
        layers += [*_normed(inputs, width, 1 if inputs == 1 else 2), nn.ReLU()]
        layers += [_Residual(width), _Residual(width)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
    return model.to(memory_format=torch.channels_last)


class _RowTransformer(nn.Module):
    def __init__(self, width: int = 768, layers: int = 12) -> None:
        super().__init__()
        block = functools.partial(nn.TransformerEncoderLayer, batch_first=True, norm_first=True)
        blocks = [block(width, 12, 4 * width) for _ in range(layers)]
        self.body, self.head = nn.Sequential(nn.Linear(28, width), *blocks), nn.Linear(width, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(images.squeeze(1)).mean(1))


class _Workload(NamedTuple):
    make_model: Callable[[], nn.Module]
    batch_size: int
    precision: str
    #: So that a trial takes about a second on a large GPU.
    steps: int


WORKLOADS = {
    "mlp": _Workload(workloads.WORKLOADS["mlp"], 64, "fp32", 1536),
    "lstm": _Workload(workloads.WORKLOADS["lstm"], 64, "fp32", 1024),
    "resnet": _Workload(_resnet, 256, "bf16", 128),
    "transformer": _Workload(_RowTransformer, 256, "bf16", 64),
}


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def _plain_loop(work: _Workload, data: TensorDataset, device: torch.device) -> Callable[[int], Any]:
    model = work.make_model().to(device)
    optimizer, mixed = _optimizer(model), autocast(work.precision, device)

    def train(steps: int) -> None:
        for rows in torch.randint(len(data), (steps, work.batch_size)):
            images, labels = to_device([t.index_select(0, rows) for t in data.tensors], device)
            optimizer.zero_grad()
            with mixed():
                loss = cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        loss.item()

    return train


def _fit(wrapper: ParallelWrapper, loader: DataLoader, steps: int) -> None:
    wrapper.fit(loader, None, max_batches=steps)


def _seconds(train: Callable[[int], Any], steps: int, _: int) -> float:
    began = time.perf_counter()
    train(steps)
    return time.perf_counter() - began


def _race(work: _Workload, device: str, repeats: int, quick: bool) -> dict[str, list[float]]:
    count = 256 if quick else _SAMPLES
    data = TensorDataset(torch.randn(count, 1, 28, 28), torch.randint(10, (count,)))
    # One long pass, as the end of each brings the model back to the host.
    order = torch.utils.data.RandomSampler(data, num_samples=1 << 40)
    with contextlib.ExitStack() as wrappers:
        trainers = {PLAIN: _plain_loop(work, data, torch.device(device))}
        for name, calls in _CONTENDERS.items():
            builder = ParallelWrapper.Builder(work.make_model()).optimizer(_optimizer)
            builder.loss(cross_entropy).devices([device]).precision(work.precision).progress(False)
            for method, value in calls.items():
                getattr(builder, method)(value)
            loader = DataLoader(data, work.batch_size, sampler=order)
            wrapper = wrappers.enter_context(builder.build())
            trainers[name] = functools.partial(_fit, wrapper, loader)
        for train in () if quick else trainers.values():
            train(_WARM_UP_STEPS)
        trials = {
            f"{name}{suffix}": functools.partial(_seconds, train, steps)
            for name, train in trainers.items()
            for suffix, steps in (("", work.steps), (", short", _WARM_UP_STEPS))
        }
        return report.interleave(trials, repeats)


def run(names: Sequence[str], device: str, repeats: int, quick: bool) -> dict[str, Any]:
    """Seconds of long and short calls. Their difference leaves out what a call costs as such."""
    results, steps, calls = {}, [], []
    for name in names:
        work = WORKLOADS[name]._replace(steps=4 * _WARM_UP_STEPS) if quick else WORKLOADS[name]
        seconds = results[name] = _race(work, device, repeats, quick)
        paces = {
            who: [
                (long - short) / (work.steps - _WARM_UP_STEPS)
                for long, short in zip(seconds[who], seconds[f"{who}, short"], strict=True)
            ]
            for who in (PLAIN, *_CONTENDERS)
        }
        plain = report.spread([1000 * each for each in paces[PLAIN]], ".3g")
        steps.append([name, plain, *(report.ratios(paces[PLAIN], paces[c]) for c in _CONTENDERS)])
        fixed = (
            [short - _WARM_UP_STEPS * pace for short, pace in zip(*pair, strict=True)]
            for pair in ((seconds[f"{who}, short"], paces[who]) for who in _CONTENDERS)
        )
        calls.append([name, *(report.spread(each, ".2f") for each in fixed)])
    print(report.table([["Steps/s ÷ plain", f"{PLAIN}, ms a step", *_CONTENDERS], *steps]))
    print(report.table([["Other seconds of a fit", *_CONTENDERS], *calls]))
    return results
