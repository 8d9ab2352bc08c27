"""The models with their data, and the two ways to train them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from benchmarks import workloads
from paralleltrain import ParallelWrapper
from paralleltrain.job.precision import autocast


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(*_normed(inputs, width, 1), nn.ReLU(inplace=True)),
            *(*_normed(width, width, 3, stride), nn.ReLU(inplace=True)),
            *_normed(width, 4 * width, 1),
        )
        keeps_shape = inputs == 4 * width and stride == 1
        self.skip = nn.Sequential(*([] if keeps_shape else _normed(inputs, 4 * width, 1, stride)))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.body(features) + self.skip(features))


class ResNet(nn.Module):
    """ResNet-50 by default. It takes images as bytes with the channels last, as decoders give."""

    def __init__(self, width: int = 64, depths: tuple[int, ...] = (3, 4, 6, 3)) -> None:
        super().__init__()
        layers, inputs = [*_normed(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                layers.append(_Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
                inputs = 4 * width << stage
        self.body = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.head = nn.Linear(inputs, 1000)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scaled = images.permute(0, 3, 1, 2).to(self.head.weight.dtype).div_(255)
        return self.head(self.body(scaled).mean((2, 3)))


class _Decoder(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed = nn.Sequential(
            *(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh")),
            *(nn.Linear(4 * width, width), nn.Dropout(dropout)),
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = self.project(hidden).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=dropout, is_causal=True)
        hidden = hidden + self.merge(mixed.transpose(1, 2).flatten(2))
        return hidden + self.feed(hidden)


class GPT(nn.Module):
    """The smallest GPT-2 by default, with its vocabulary padded to a multiple of 64."""

    def __init__(
        self, words: int = 50_304, width: int = 768, layers: int = 12, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(1024, width)
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.02)
        blocks = [_Decoder(width, dropout) for _ in range(layers)]
        self.body = nn.Sequential(nn.Dropout(dropout), *blocks, nn.LayerNorm(width))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return F.linear(self.body(self.words(tokens) + self.places(places)), self.words.weight)


def _photos(side: int, count: int) -> TensorDataset:
    images = torch.randint(256, (count, side, side, 3), dtype=torch.uint8)
    return TensorDataset(images, torch.randint(1000, (count,)))


def _text(words: int, length: int, count: int) -> TensorDataset:
    return TensorDataset(*torch.randint(words, (2, count, length)))


def _digits(count: int) -> TensorDataset:
    return TensorDataset(torch.randn(count, 1, 28, 28), torch.randint(10, (count,)))


class Job(NamedTuple):
    make_model: Callable[[], nn.Module]
    #: Takes the number of samples.
    make_data: Callable[[int], TensorDataset]
    batch_size: int
    precision: str = "fp32"


def small_resnet(width: int = 4, side: int = 32, batch_size: int = 8) -> Job:
    make_model = functools.partial(ResNet, width, (1, 1, 1))
    return Job(make_model, functools.partial(_photos, side), batch_size)


def small_gpt(width: int = 64, length: int = 16, batch_size: int = 8) -> Job:
    make_model = functools.partial(GPT, 512, width, 2, 0.0)
    return Job(make_model, functools.partial(_text, 512, length), batch_size)


JOBS = {
    "resnet50": Job(ResNet, functools.partial(_photos, 224), 256, "bf16"),
    "gpt2": Job(GPT, functools.partial(_text, 50_257, 1024), 8, "bf16"),
    "mlp": Job(workloads.WORKLOADS["mlp"], _digits, 64),
    "lstm": Job(workloads.WORKLOADS["lstm"], _digits, 64),
}
#: The same kinds of layers, at a size for checks.
SMALL_JOBS = JOBS | {"resnet50": small_resnet(), "gpt2": small_gpt()}


def loss(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(scores.flatten(0, -2), labels.flatten())


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def builder(model: nn.Module, precision: str = "fp32") -> Any:
    made = ParallelWrapper.Builder(model).optimizer(adamw).loss(loss)
    return made.precision(precision).progress(False)


class PlainLoop:
    """It has a fused optimizer, copies each batch ahead on a second stream, and reads no loss."""

    def __init__(self, model: nn.Module, precision: str, device: torch.device) -> None:
        self._model, self._device = model.to(device), device
        self._optimizer, self._autocast = adamw(model), autocast(precision, device)
        self._copying = None if device.type == "cpu" else torch.Stream(device)

    def train(self, batches: Iterator[Any]) -> None:
        for inputs, labels in map(self._moved, batches):
            self._optimizer.zero_grad()
            with self._autocast():
                value = loss(self._model(inputs), labels)
            value.backward()
            self._optimizer.step()
        value.item()

    def _moved(self, batch: Any) -> Any:
        """The host runs ahead of the device, so this overlaps the step before."""
        if self._copying is None:
            return batch
        with self._copying:
            moved = [each.pin_memory().to(self._device, non_blocking=True) for each in batch]
        computing = torch.accelerator.current_stream(self._device)
        computing.wait_stream(self._copying)
        for each in moved:
            each.record_stream(computing)
        return moved
