"""The order of the data is a plain loop's: its shuffles, its epochs, and all of its shards."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from tests.support.helpers import Journal, listener, network, numbered
from tests.synchronous.cases import IN_THE_DRIVER

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path)


@pytest.fixture(params=["driver", "worker"])
def make(request, synchronous, build, journal):
    def make(**options):
        options |= {"train_step": journal, "eval_step": lambda *_: 0.0}
        if request.param == "driver":
            return synchronous(network(), **IN_THE_DRIVER, **options)
        return build(network(), workers=1, **options)

    return make


def order(journal):
    return [number for _, ids in journal.take() for number in ids]


def read(data):
    return [number for batch in data for number in batch[0].tolist()]


def seed_all(seed):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)


class Drawn:
    def __iter__(self):
        for _ in range(3):
            draws = [torch.randint(999, ()).item(), np.random.randint(999), random.randrange(999)]
            yield [torch.tensor(draws)]


SHUFFLED = {
    "loader": lambda: numbered(12, 4, shuffle=True),
    "persistent": lambda: numbered(12, 4, shuffle=True, num_workers=1, persistent_workers=True),
    "iterable": Drawn,
}


@pytest.mark.parametrize("kind", SHUFFLED)
def test_the_order_is_a_plain_loops_over_calls_validation_and_draws(make, journal, kind):
    def script(train, evaluate):
        seed_all(7)
        train(2, True), train(1, False), evaluate(), train(1, False)
        torch.randn(100), np.random.rand(5), random.random()
        train(1, True)
        seed_all(8)
        train(2, False)

    def by_hand(epochs, validates):
        for _ in range(epochs):
            wanted.extend(read(plain))
            list(held_out if validates else ())

    wanted, plain, held_out = [], SHUFFLED[kind](), numbered(4, 2, shuffle=True)
    script(by_hand, lambda: list(held_out))
    wrapper, data = make(), SHUFFLED[kind]()
    script(
        lambda epochs, checks: wrapper.fit(data, epochs, validation=held_out if checks else None),
        lambda: wrapper.evaluate(held_out),
    )
    assert order(journal) == wanted


def test_that_order_outlasts_stops_and_evaluations_within_a_pass(make, journal, tmp_path):
    held_out, wanted = numbered(4, 2), []
    seed_all(3)
    for _ in range(3):
        for batch in numbered(12, 4, shuffle=True):
            wanted += batch[0].tolist()
            list(held_out)
    scoring = listener(on_round_end=lambda event: event.wrapper.evaluate(held_out))
    for seed, limit in enumerate([2, 3, 7, 9], 3):
        with make(checkpoints=tmp_path / "run", listeners=scoring) as wrapper:
            seed_all(seed)
            wrapper.fit(numbered(12, 4, shuffle=True), 3, max_batches=limit, resume=True)
    assert order(journal) == wanted


def test_new_data_goes_on_from_the_draws_of_an_unfinished_pass(make, journal):
    wrapper = make()
    for _ in range(3):
        wrapper.fit(numbered(1000, 8, shuffle=True), max_batches=1)
    assert len({tuple(ids) for _, ids in journal.take()}) == 3


class ByEpoch:
    """A sampler or a data set, whose every item is its epoch."""

    def __init__(self, name="epoch"):
        self.name, self.told = name, []
        vars(self)[name] = 0

    def set_epoch(self, epoch):
        vars(self)[self.name] = epoch
        self.told.append(epoch)

    def __len__(self):
        return 2

    def __iter__(self):
        return iter([vars(self)[self.name]] * 2)

    def __getitem__(self, _):
        return (vars(self)[self.name],)


def with_epochs(place, name="epoch"):
    owner = ByEpoch(name)
    return owner, numbered(99, sampler=owner) if place == "sampler" else DataLoader(owner)


@pytest.mark.parametrize("name", ["epoch", "offset"])
@pytest.mark.parametrize("place", ["sampler", "data set"])
def test_set_epoch_is_called_unless_the_user_has(make, journal, place, name):
    wrapper, (owner, data) = make(), with_epochs(place, name)
    wrapper.fit(data, 2), wrapper.fit(data, max_batches=1), wrapper.fit(data, 2)
    assert (order(journal)[::2], owner.told) == ([0, 1, 2, 3], [0, 1, 2, 3])

    owner, data = with_epochs(place, name)
    for epoch, epochs in [(10, 1), (10, 1), (20, 2), (5, 1)]:
        owner.set_epoch(epoch)
        wrapper.fit(data, epochs)
    assert order(journal)[::2] == [10, 10, 20, 21, 5]


@pytest.mark.parametrize("name", ["epoch", "offset"])
def test_epochs_go_on_after_a_resume(make, journal, tmp_path, name):
    for limit in (3, 4, 7, 8):
        with make(checkpoints=tmp_path / "run") as wrapper:
            wrapper.fit(with_epochs("sampler", name)[1], 4, max_batches=limit, resume=True)
    assert order(journal) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_users_epoch_outranks_the_checkpoints(make, journal, tmp_path):
    wrapper, (owner, data) = make(checkpoints=tmp_path / "run"), with_epochs("sampler")
    for done in range(3):
        owner.set_epoch(10 * done)
        wrapper.fit(data, done + 1, resume=True)
    assert order(journal)[::2] == [0, 10, 20]


class Numbers(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return (index,)


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_distributed_sampler_gives_every_sample_once(make, journal, processes, drop_last):
    sampler = DistributedSampler(Numbers(), num_replicas=3, rank=1, drop_last=drop_last)
    data, alone = DataLoader(Numbers(), 4, sampler=sampler, num_workers=processes), []
    before, wrapper = dict(vars(sampler)), make()
    whole = DistributedSampler(Numbers(), num_replicas=1, rank=0)
    for epoch in range(2):
        whole.set_epoch(epoch)
        alone += whole
    wrapper.fit(data, 2)
    assert order(journal) == alone
    assert wrapper.evaluate(batch for _ in range(2) for batch in data)["samples"] == 20
    assert vars(sampler) == before | {"epoch": 1}


class ShardsByEnvironment(IterableDataset):
    """As WebDataset's `split_by_node` does."""

    def __iter__(self):
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return ((number,) for number in range(rank, 10, ranks))


@pytest.mark.parametrize("processes", [0, 1])
def test_a_stream_that_shards_by_rank_gives_every_shard(make, journal, monkeypatch, processes):
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "4")
    make().fit(DataLoader(ShardsByEnvironment(), 4, num_workers=processes))
    assert (order(journal), os.environ["WORLD_SIZE"]) == (list(range(10)), "4")


def test_persistent_workers_keep_an_unfinished_pass(make, journal):
    data = DataLoader(Numbers(), 2, shuffle=True, num_workers=1, persistent_workers=True)
    wrapper = make()
    wrapper.fit(data, max_batches=2)
    assert wrapper.evaluate(data)["samples"] == len(read(data)) == 10
    wrapper.fit(data)
    assert journal.take_ids() == list(range(10))
