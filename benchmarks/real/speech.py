"""An LSTM on spoken digits. Each recording is read and made a spectrogram as it is loaded."""

import random
import wave
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset

from benchmarks.real.job import Job, Tuning, amount

SAMPLES, EPOCHS, BATCH_SIZE = 2112, 3, 32
WINDOW, HOP, HIDDEN = 256, 128, 128
TUNING = Tuning(num_workers=0, spare_cores=0)


class SpokenDigits(Dataset):
    def __init__(self, files):
        self.samples = [(str(file), int(file.name[0])) for file in files]
        self.window = torch.hann_window(WINDOW)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, digit = self.samples[index]
        with wave.open(path) as file:
            values = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        sound = torch.from_numpy(values.astype(np.float32) / 2**15)
        spectrum = torch.stft(sound, WINDOW, HOP, window=self.window, return_complex=True)
        frames = torch.log(spectrum.abs().square() + 1e-6).T
        return (frames - frames.mean()) / frames.std(), digit


def collate(samples):
    frames, digits = zip(*samples, strict=True)
    lengths = torch.tensor([len(each) for each in frames])
    return pad_sequence(frames, batch_first=True), lengths, torch.tensor(digits)


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WINDOW // 2 + 1, HIDDEN, num_layers=2, batch_first=True)
        self.classifier = nn.Linear(HIDDEN, 10)

    def forward(self, frames, lengths):
        packed = pack_padded_sequence(frames, lengths, batch_first=True, enforce_sorted=False)
        _, (hidden, _) = self.lstm(packed)
        return self.classifier(hidden[-1])


def make(folder: Path, scale: float, fused: bool | None = None) -> Job:
    files, held_out = [], []
    for file in sorted(folder.glob("*.wav")):
        (held_out if int(file.stem.rpartition("_")[2]) < 5 else files).append(file)
    samples, epochs = amount(SAMPLES, EPOCHS, scale, len(files), BATCH_SIZE)
    train = SpokenDigits(random.Random(0).sample(files, samples))
    model = Recogniser()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, fused=fused)
    return Job(
        model=model,
        train=DataLoader(train, BATCH_SIZE, shuffle=True, collate_fn=collate),
        validation=DataLoader(SpokenDigits(held_out), BATCH_SIZE, collate_fn=collate),
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs),
        interval="epoch",
        loss=nn.CrossEntropyLoss(),
        epochs=epochs,
        metric="accuracy",
    )
