"""Train a stacked LSTM to label every frame of a spoken digit, and report frames per second."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import rnn
from torch.utils.data import DataLoader

from examples import recordings
from examples.demo import positive
from paralleltrain import ParallelWrapper, device_count
from paralleltrain.data import FrameBalancedSampler
from paralleltrain.profiler import Profiler

PADDING, PEAK_RATE, MAX_NORM = -100, 6e-3, 1.0


class Recogniser(nn.Module):
    def __init__(self, hidden: int = 64) -> None:
        super().__init__()
        self.lstm = nn.LSTM(recordings.BANDS, hidden, num_layers=2, batch_first=True)
        self.head = nn.Linear(hidden, 10)

    def forward(self, frames: torch.Tensor | rnn.PackedSequence) -> torch.Tensor:
        """Scores by recording, digit and frame."""
        states, _ = self.lstm(frames)
        if isinstance(states, rnn.PackedSequence):
            states, _ = rnn.pad_packed_sequence(states, batch_first=True)
        return self.head(states).transpose(1, 2)


def padded(batch: list[recordings.Recording]) -> tuple[torch.Tensor, torch.Tensor]:
    labels = [torch.full((len(frames),), digit) for frames, digit in batch]
    inputs = rnn.pad_sequence([frames for frames, _ in batch], batch_first=True)
    return inputs, rnn.pad_sequence(labels, batch_first=True, padding_value=PADDING)


def packed(batch: list[recordings.Recording]) -> tuple[rnn.PackedSequence, torch.Tensor]:
    return rnn.pack_sequence([frames for frames, _ in batch], False), padded(batch)[1]


def count_frames(batch: tuple) -> torch.Tensor:
    return (batch[1] != PADDING).sum()


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), PEAK_RATE)


def one_cycle(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, total_steps=steps)


@torch.no_grad()
def accuracy(model: nn.Module, test: list[recordings.Recording]) -> float:
    """Of whole recordings, each by the scores of its last frame."""
    right = [model(frames[None])[0, :, -1].argmax() == digit for frames, digit in test]
    return float(sum(right)) / len(right)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m examples.speech", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder or tar of digit_speaker_index.wav files")
    parser.add_argument(
        "--device", type=str.lower, choices=["cpu", "gpu", "cuda"], help="(gpu, if any)"
    )
    parser.add_argument("--parallel", action="store_true", help="a worker for each GPU or core")
    parser.add_argument("--packed", action="store_true", help="pack the batches, not pad them")
    parser.add_argument("--batch-size", type=positive, default=16, help="recordings (16)")
    parser.add_argument("--minimum-batch-size", type=positive, default=1, help="of the last batch")
    parser.add_argument("--epochs", type=positive, default=20)
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.device in ("gpu", "cuda") and not torch.cuda.is_available():
        parser.error("--device: torch sees no CUDA device here. Use --device cpu")
    try:
        train, test = recordings.read(options.data.expanduser())
        sampler = FrameBalancedSampler(
            [len(frames) for frames, _ in train],
            options.batch_size,
            minimum_batch_size=options.minimum_batch_size,
        )
    except (recordings.RecordingError, ValueError) as error:
        parser.error(str(error))
    loader = DataLoader(
        train, batch_sampler=sampler, collate_fn=packed if options.packed else padded
    )

    torch.manual_seed(0)
    model, steps = Recogniser(), options.epochs * len(loader)
    skipped = min(steps // 2, max(20, device_count()))
    profiler = Profiler(
        first_batches_to_skip=skipped, max_batch_num=None, operators=False, unit="frames"
    )
    builder = (
        ParallelWrapper.Builder(model)
        .optimizer(make_optimizer)
        .scheduler(lambda optimizer: one_cycle(optimizer, steps))
        .loss(nn.functional.cross_entropy)
        .batch_weight(count_frames)
        .clip_grad_norm(MAX_NORM)
        .listeners(profiler)
    )
    if options.device == "cpu":
        builder.devices(["cpu"])
    if not options.parallel:
        builder.workers(1)
    elif options.device == "cpu":
        builder.workers(torch.get_num_threads())
    with builder.build() as wrapper:
        wrapper.fit(loader, options.epochs)
    print(profiler.result)
    print(f"Test accuracy: {accuracy(model, test):.2%} of {len(test)} recordings")


if __name__ == "__main__":
    main()
