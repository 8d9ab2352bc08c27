"""The five tasks of the race: a model, its data, and the score that counts as trained."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks import workloads

TRANSFORMER = "transformer"
NAMES = [*workloads.WORKLOADS, TRANSFORMER]
#: Test accuracy in percent.
TARGETS = {"small": 86.0, "mlp": 87.0, "cnn": 90.0, "lstm": 85.0}

_CONTEXT, _STRIDE, _SYMBOLS = 64, 16, 128
_TEXT_BATCH = 16
_SCORED_AT_ONCE, _QUICKLY_SCORED = 250, 16
_LEAST_CHARACTERS = 20_000


class Source(NamedTuple):
    """Where every process finds the same data."""

    quick: bool
    #: Without it, the transformer reads random characters.
    text: Path | None = None


class Transformer(nn.Module):
    """It predicts each next character."""

    def __init__(self, width: int = 128, layers: int = 2, context: int = _CONTEXT) -> None:
        super().__init__()
        self.symbols = nn.Embedding(_SYMBOLS, width)
        self.positions = nn.Parameter(torch.randn(context, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _SYMBOLS))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(len(self.positions))
        hidden = self.symbols(text) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def make_model(task: str, seed: int, tuned: bool) -> nn.Module:
    if task == TRANSFORMER:
        torch.manual_seed(seed)
        return Transformer()
    model = workloads.make_model(task, seed)
    return model.to(memory_format=torch.channels_last) if tuned and task == "cnn" else model


def batch_size(task: str) -> int:
    """Of one worker."""
    return _TEXT_BATCH if task == TRANSFORMER else workloads.BATCH_SIZE


def loss_for(task: str):
    return _loss_per_character if task == TRANSFORMER else nn.functional.cross_entropy


def _loss_per_character(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(output.flatten(0, 1), target.flatten())


def data_for(task: str, source: Source) -> tuple[TensorDataset, TensorDataset]:
    """The training set, and the one to score on."""
    train, test = (
        _text_data(source) if task == TRANSFORMER else workloads.load_data(source.quick)[1:]
    )
    return train, TensorDataset(*test[:_QUICKLY_SCORED]) if source.quick else test


@functools.cache
def _text_data(source: Source) -> tuple[TensorDataset, TensorDataset]:
    return windows(symbols_of(source), _CONTEXT, _STRIDE)


def symbols_of(source: Source) -> torch.Tensor:
    if source.text is None or source.quick:
        generator = torch.Generator().manual_seed(0)
        length = _LEAST_CHARACTERS if source.quick else 1_000_000
        return torch.randint(_SYMBOLS, (length,), generator=generator)
    return torch.tensor(list(read_text(source.text).encode("ascii", "replace")))


def windows(
    symbols: torch.Tensor, context: int, stride: int
) -> tuple[TensorDataset, TensorDataset]:
    """Nine tenths to train on, and the rest, whose windows do not overlap, to score on."""
    cut = len(symbols) * 9 // 10
    parts = (symbols[:cut], stride), (symbols[cut:], context)
    train, test = (part.unfold(0, context + 1, step) for part, step in parts)
    return tuple(TensorDataset(each[:, :-1].clone(), each[:, 1:].clone()) for each in (train, test))


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"--text takes a UTF-8 file: {error}") from None
    if len(text) < _LEAST_CHARACTERS:
        raise SystemExit(
            f"--text needs {_LEAST_CHARACTERS:,} characters; {path} has {len(text):,}."
        )
    return text


@torch.no_grad()
def score(task: str, model: nn.Module, data: TensorDataset, part: int = 0, parts: int = 1) -> float:
    """Accuracy in percent, or minus the transformer's loss: higher is better. Parts add up."""
    total = 0.0
    pieces = zip(*(each.split(_SCORED_AT_ONCE) for each in data.tensors), strict=True)
    for inputs, targets in list(pieces)[part::parts]:
        if task == TRANSFORMER:
            total -= _loss_per_character(model(inputs), targets).item() * len(targets)
        else:
            total += 100 * (model(inputs).argmax(1) == targets).sum().item()
    return total / len(data)
