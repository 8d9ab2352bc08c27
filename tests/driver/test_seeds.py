"""A seed fixes the run, on either transport, while workers draw independently."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.support.helpers import (
    Journal,
    adam,
    assert_identical,
    listener,
    network,
    numbered,
    optimizer_state,
    samples,
)


class Noisy(Dataset):
    """Augments with all three global generators."""

    def __init__(self):
        self.inputs, self.targets = samples(45, torch.float32)

    def __len__(self):
        return 45

    def __getitem__(self, index):
        noise = torch.randn(5) + np.random.rand() + random.random()
        return self.inputs[index] + 0.1 * noise, self.targets[index]


class Streamed:
    def __iter__(self):
        return iter(DataLoader(Noisy(), 6, shuffle=True))


@pytest.fixture
def train(build):
    original = network(
        nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 999), nn.Linear(999, 8)
    ).float()

    def train(stream=False, **options):
        model = copy.deepcopy(original)
        with build(model, optimizer=adam, averaging_frequency=2, **options) as wrapper:
            result = wrapper.fit(Streamed() if stream else DataLoader(Noisy(), 6, True), epochs=2)
        return model.state_dict(), optimizer_state(wrapper.optimizer), result.loss

    return train


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("workers", [1, 2, 3])
def test_one_seed_gives_the_same_bits_on_both_transports(train, workers, stream):
    first = train(stream, workers=workers, seed=3, transport="shm")
    for transport in ("shm", "zmq"):
        torch.rand(1)
        assert_identical(train(stream, workers=workers, seed=3, transport=transport), first)
    assert train(stream, workers=workers, seed=4)[2] != first[2]


def test_without_a_seed_manual_seed_decides(train, group):
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(train(**group))
    assert_identical(runs[0], runs[1])
    assert runs[0][2] != runs[2][2]


@pytest.mark.parametrize("stream", [False, True])
def test_listeners_and_prefetching_do_not_change_the_bits(train, stream):
    def meddle(event):
        torch.rand(3), random.random(), np.random.rand()
        event.wrapper.evaluate(Streamed())

    first = train(stream, seed=3)
    assert_identical(train(stream, seed=3, prefetch_buffer=0), first)
    assert_identical(train(stream, seed=3, listeners=listener(on_round_end=meddle)), first)


def test_every_step_draws_afresh(build, group, tmp_path):
    def draws(*_):
        return [torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()]

    journal = Journal(tmp_path, draws)
    wrapper = build(network(), train_step=journal, seed=0, **group)
    wrapper.fit(numbered(6), epochs=2)
    wrapper.fit(numbered(6))
    assert len(set(journal.take_ids())) == 3 * 18


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("seed", [None, 1])
def test_the_callers_generators_are_left_as_they_were(train, group, stream, seed):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    train(stream, seed=seed, **group)
    assert states() == before
