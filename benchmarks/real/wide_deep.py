"""Wide&Deep on census records, which a Dataset gives out row by row."""

import csv
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.real.job import Job, Tuning, amount

SAMPLES, EPOCHS, BATCH_SIZE, HELD_OUT = 32_512, 8, 128, 4096
CATEGORIES, NUMBERS, INCOME = [1, 3, 5, 6, 7, 8, 9, 13], [0, 4, 10, 11, 12], 14
#: Education with occupation, and native country with occupation.
CROSSES = [(3, 6), (13, 6)]
WIDTH = 16
TUNING = Tuning(num_workers=0, spare_cores=0)


def read(path):
    with path.open(newline="") as file:
        return [row for row in csv.reader(file, skipinitialspace=True) if len(row) == INCOME + 1]


def features(row):
    return [row[at] for at in CATEGORIES] + [(row[a], row[b]) for a, b in CROSSES]


def numbers(rows):
    return np.array([[float(row[at]) for at in NUMBERS] for row in rows], np.float32)


class Census(Dataset):
    def __init__(self, rows, vocabularies, mean, deviation):
        ids = [
            [known.get(value, 0) for known, value in zip(vocabularies, features(row), strict=True)]
            for row in rows
        ]
        self.ids, self.numbers = np.array(ids), (numbers(rows) - mean) / deviation
        self.labels = np.array([row[INCOME].startswith(">") for row in rows], np.float32)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        row = self.ids[index], self.numbers[index], self.labels[index]
        return tuple(torch.tensor(each) for each in row)


class WideAndDeep(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.register_buffer("offsets", torch.tensor([0, *sizes[:-1]]).cumsum(0))
        self.wide = nn.Embedding(sum(sizes), 1)
        nn.init.zeros_(self.wide.weight)
        self.tables = nn.ModuleList(nn.Embedding(n, WIDTH) for n in sizes[: len(CATEGORIES)])
        self.deep = nn.Sequential(
            nn.Linear(len(CATEGORIES) * WIDTH + len(NUMBERS), 256),
            nn.ReLU(),
            nn.Linear(256, 128),
            nn.ReLU(),
            nn.Linear(128, 64),
            nn.ReLU(),
            nn.Linear(64, 1),
        )

    def forward(self, ids, values):
        embedded = [table(ids[:, at]) for at, table in enumerate(self.tables)]
        deep = self.deep(torch.cat([*embedded, values], dim=1))
        return (self.wide(ids + self.offsets).sum(dim=1) + deep).squeeze(1)


def make(folder: Path, scale: float, fused: bool | None = None) -> Job:
    rows, held_out = read(folder / "adult.data"), read(folder / "adult.test")[:HELD_OUT]
    samples, epochs = amount(SAMPLES, EPOCHS, scale, len(rows), BATCH_SIZE)
    # Id 0 is for values that training has not seen.
    vocabularies = [
        {value: number for number, value in enumerate(sorted(set(column)), 1)}
        for column in zip(*map(features, rows), strict=True)
    ]
    values = numbers(rows)
    encoding = vocabularies, values.mean(0), values.std(0)
    model = WideAndDeep([len(each) + 1 for each in vocabularies])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=fused)
    return Job(
        model=model,
        train=DataLoader(Census(rows[:samples], *encoding), BATCH_SIZE, shuffle=True),
        validation=DataLoader(Census(held_out, *encoding), BATCH_SIZE),
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5),
        interval="epoch",
        loss=nn.BCEWithLogitsLoss(),
        epochs=epochs,
        metric="accuracy",
    )
