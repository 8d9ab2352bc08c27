"""Small models and data, and ways to see what the workers did."""

import bisect
import json
import os
import time
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from paralleltrain import Listener

assert_close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-10)
assert_identical = partial(torch.testing.assert_close, rtol=0, atol=0)


def network(*middle, dtype=torch.float64):
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, 3)).to(dtype)


class Branching(nn.Module):
    """Only some batches reach `rare`, so at first only one worker has its optimizer state."""

    def __init__(self):
        super().__init__()
        self.body, self.rare = network(nn.BatchNorm1d(8)), nn.Linear(3, 3).double()

    def forward(self, inputs):
        return self.rare(self.body(inputs)) if len(inputs) == 2 else self.body(inputs)


def samples(count, dtype=torch.float64):
    generator = torch.Generator().manual_seed(count)
    inputs = torch.randn(count, 5, generator=generator, dtype=dtype)
    return inputs, inputs[:, :3].argmax(1)


def loader(count, batch_size=4, dtype=torch.float64, **options):
    return DataLoader(TensorDataset(*samples(count, dtype)), batch_size, **options)


def numbered(count, batch_size=1, **options):
    """A loader whose batches are `[ids]`."""
    return DataLoader(TensorDataset(torch.arange(count)), batch_size, **options)


def adam(model):
    # The gradient of a bias before batch normalisation is rounding noise, which differs between
    # processors. The default eps would magnify it past the tolerance of `assert_close`.
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-5)


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def optimizer_state(optimizer):
    return {key: state for key, state in optimizer.state_dict()["state"].items() if state}


def weights_of(model):
    return {name: each.clone() for name, each in model.state_dict().items()}


class Journal:
    """A train_step that only writes down what `note(model, batch, optimizer)` says."""

    def __init__(self, folder, note=lambda model, batch, optimizer: batch[0].tolist()):
        self.path, self.note = folder / "journal", note
        self.path.write_text("")

    def __call__(self, model, batch, optimizer):
        with self.path.open("a") as file:
            file.write(json.dumps([os.getpid(), self.note(model, batch, optimizer)]) + "\n")
        return 1.0

    def take(self):
        """(pid, note) for each step since the last call."""
        lines = self.path.read_text().splitlines()
        self.path.write_text("")
        return [json.loads(line) for line in lines]

    def take_ids(self):
        return sorted(number for _, ids in self.take() for number in ids)


def listener(needs_weights=True, **hooks):
    made = Listener()
    vars(made).update(hooks, needs_weights=needs_weights)
    return made


def most_batches_held(wrapper, nbytes, count):
    """In a fit on so many batches of about that size: the most that were read and not counted."""
    # Apart, as data that shares an object with a listener is not read ahead.
    read, heard, rows = [], [], nbytes // 48

    def batches():
        for _ in range(count):
            read.append(time.monotonic())
            yield torch.zeros(rows, 5, dtype=torch.float64), torch.zeros(rows, dtype=torch.int64)

    def hear(event):
        heard.extend([time.monotonic()] * (event.batches - len(heard)))

    wrapper.set_listeners(listener(False, on_round_end=hear))
    result = wrapper.fit(batches())
    assert (result.batches, len(heard), result.fallback) == (count, count, None)
    return max(number - bisect.bisect(heard, at) for number, at in enumerate(read, 1))


def pretend_gpus(monkeypatch, count, usable=True):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)
