"""Every sample counts once, under any limit and either way of prefetching."""

import copy
import itertools
import random
import sqlite3
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from paralleltrain import DataError
from paralleltrain.input.indices import Fetcher, index_list_length, packed
from tests.support.helpers import Journal, assert_identical, listener, network, numbered


class Restartable:
    """Hides a loader's type and length."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches


@pytest.fixture(params=["tickets", "list", "stream"])
def feed(request):
    return {"tickets": lambda data: data, "list": list, "stream": Restartable}[request.param]


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path)


@pytest.mark.sampled(
    "group", [(1, "shm"), (1, "zmq")], [(2, "shm"), (3, "zmq")], [(2, "zmq"), (3, "shm")]
)
def test_each_batch_is_trained_once_per_epoch_by_worker_k_mod_w(build, group, journal, feed):
    workers = group["workers"]
    wrapper = build(network(), train_step=journal, averaging_frequency=2, **group)
    for count in {1, workers - 1, workers, workers + 1, 7} - {0}:
        result = wrapper.fit(feed(numbered(count)), epochs=3)

        expected = [[wrapper.worker_pids[k % workers], [k]] for k in range(count)] * 3
        assert sorted(journal.take()) == sorted(expected)
        assert (result.batches, result.samples) == (3 * count, 3 * count)
        assert [epoch["epoch"] for epoch in result.history] == [0, 1, 2]


@pytest.mark.parametrize("prefetch", [0, 1, None])
def test_limits_are_exact_and_the_next_fit_goes_on(build, journal, feed, prefetch):
    wrapper = build(network(), train_step=journal, prefetch_buffer=prefetch, workers=3)
    data = feed(numbered(50, 4))

    assert wrapper.fit(data, max_batches=2).samples == 8
    assert journal.take_ids() == list(range(8))
    assert wrapper.fit(data, max_samples=11).samples == 11
    assert journal.take_ids() == list(range(8, 19))
    wrapper.fit(numbered(3), max_batches=1)
    assert journal.take_ids() == [0]
    assert wrapper.fit(data, epochs=None, max_samples=33).samples == 33
    assert journal.take_ids() == [0, 1, *range(19, 50)]
    assert wrapper.fit(data).samples == 48
    assert journal.take_ids() == list(range(2, 50))


def test_any_run_of_limits_and_stops_covers_a_shuffled_pass_once(build, journal, feed):
    chooser = random.Random(0)
    wrapper = build(network(), train_step=journal, averaging_frequency=3, workers=3)
    for _ in range(5):
        data, trained = feed(numbered(200, chooser.randint(1, 9), shuffle=True)), 0
        while trained < 200:
            stopper = listener(chooser.random() < 0.5, on_round_end=lambda e: e.wrapper.stop_fit())
            wrapper.set_listeners([stopper] * chooser.randint(0, 1))
            limit = chooser.choice(["max_batches", "max_samples"])
            trained += wrapper.fit(data, **{limit: chooser.randint(1, 40)}).samples
        assert journal.take_ids() == list(range(200))


def test_a_limit_at_the_very_end_of_a_pass_costs_no_epoch(build, journal, feed):
    ends = []
    wrapper = build(network(), train_step=journal, listeners=listener(on_epoch_end=ends.append))
    data = feed(numbered(6))
    wrapper.fit(data, max_batches=6)
    assert len(ends) == (not isinstance(data, Restartable))

    assert wrapper.fit(data).batches == 6
    assert len(ends) == 2


def test_an_endless_generator_is_not_read_past_max_batches(build, journal):
    endless = ([torch.tensor([number])] for number in itertools.count())
    wrapper = build(network(), train_step=journal)
    wrapper.fit(endless, max_batches=5)
    assert next(endless)[0] == 5
    wrapper.fit(endless, max_samples=3)
    assert journal.take_ids() == [0, 1, 2, 3, 4, 6, 7, 8]


def test_an_unbounded_fit_ends_with_its_generator(build, journal):
    result = build(network(), train_step=journal).fit(iter(numbered(5)), epochs=None)
    assert (result.batches, len(result.history)) == (5, 1)


@pytest.mark.parametrize("tickets", [True, False])
@pytest.mark.parametrize("prefetch", [0, 5])
def test_reading_ahead_fills_the_buffer_and_no_more(build, tmp_path, tickets, prefetch):
    gate, read, seen = tmp_path / "gate", [], []

    def counted():
        for number in range(40):
            read.append(number)
            yield [number]

    def step(model, batch, optimizer):
        while not gate.exists():
            time.sleep(0.01)
        return 0.0

    def open_gate():
        deadline = time.monotonic() + 30
        while len(read) < prefetch + 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.3)
        seen.append(len(read))
        gate.touch()

    data = DataLoader(range(40), batch_sampler=counted()) if tickets else counted()
    wrapper = build(network(), train_step=step, prefetch_buffer=prefetch, averaging_frequency=50)
    opener = threading.Thread(target=open_gate)
    opener.start()
    assert wrapper.fit(data).batches == 40
    opener.join()
    assert seen == [prefetch + 2]


class Squares(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return (index * index,)


class ManyAtOnce(Squares):
    def __getitems__(self, indices):
        return [(-index,) for index in indices]


class Unpicklable(Squares):
    def __init__(self):
        self.lock = threading.Lock()


class Stream(IterableDataset):
    def __iter__(self):
        return ((number,) for number in range(10))


class Doubling(DataLoader):
    def __iter__(self):
        return ([2 * ids] for (ids,) in super().__iter__())


def ids():
    return TensorDataset(torch.arange(10))


LOADERS = {
    "drop_last": lambda: DataLoader(ids(), 3, drop_last=True),
    "sampler": lambda: DataLoader(ids(), 2, sampler=[9, 9, 0, -1, 4]),
    "batch_sampler": lambda: DataLoader(ids(), batch_sampler=[[1], [5, 2, 3], np.array([0, 7])]),
    "collate_fn": lambda: DataLoader(ids(), 4, collate_fn=lambda rows: [sum(rows[0]).view(1)]),
    "generator": lambda: DataLoader(ids(), 3, True, generator=torch.Generator().manual_seed(3)),
    "subset": lambda: DataLoader(Subset(Subset(ids(), [9, 7, 5, 3]), [3, 0, 1]), 2),
    "map-style": lambda: DataLoader(Squares(), 4),
    "__getitems__": lambda: DataLoader(ManyAtOnce(), 4),
    "unpicklable": lambda: DataLoader(Unpicklable(), 4),
    "iterable": lambda: DataLoader(Stream(), 4),
    "subclass": lambda: Doubling(ids(), 4),
    "ready batches": lambda: DataLoader([[torch.arange(n)] for n in (2, 3)], batch_size=None),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_gives_workers_the_batches_that_it_gives_a_loop(build, journal, name):
    plain = LOADERS[name]()
    expected = [batch[0].tolist() for _ in range(2) for batch in plain]

    result = build(network(), train_step=journal, workers=1).fit(LOADERS[name](), epochs=2)

    assert [batch for _, batch in journal.take()] == expected
    assert result.samples == sum(map(len, expected))


def test_a_loader_keeps_its_own_processes(build, journal):
    class WhoLoads(Squares):
        def __getitem__(self, index):
            return (torch.utils.data.get_worker_info().id,)

    build(network(), train_step=journal).fit(DataLoader(WhoLoads(), 5, num_workers=2))
    assert journal.take_ids() == [0] * 5 + [1] * 5


def test_tickets_and_streams_give_the_same_order(build, journal):
    orders = []
    for feed in (lambda data: data, Restartable):
        with build(network(), train_step=journal, workers=1, seed=5) as wrapper:
            wrapper.fit(feed(numbered(30, 4, shuffle=True)), epochs=2)
        orders.append([batch for _, batch in journal.take()])
    assert orders[0] == orders[1]
    assert orders[0][:8] != orders[0][8:]


def test_an_iterable_may_reuse_its_tensor(build, journal):
    def refilled():
        buffer = torch.zeros(1, dtype=torch.int64)
        for number in range(30):
            yield [buffer.fill_(number)]

    build(network(), train_step=journal).fit(refilled())
    assert journal.take_ids() == list(range(30))


def test_without_prefetching_the_callers_thread_reads(build, journal):
    rows = sqlite3.connect(":memory:").execute("select 1 union select 2")
    wrapper = build(network(), train_step=journal, prefetch_buffer=0)
    wrapper.fit([torch.tensor(row)] for row in rows)
    assert journal.take_ids() == [1, 2]


def test_empty_data_is_refused_and_the_wrapper_stays_usable(build, group, journal, feed):
    wrapper = build(network(), train_step=journal, **group)
    for call in (wrapper.fit, wrapper.evaluate, wrapper.predict):
        with pytest.raises(DataError, match="empty"):
            call(feed(numbered(0)))
    assert wrapper.fit(numbered(2)).batches == 2


def test_the_cause_of_empty_data_is_named(build, journal):
    wrapper = build(network(), train_step=journal)
    with pytest.raises(DataError, match="drop_last"):
        wrapper.fit(numbered(3, 4, drop_last=True))
    with pytest.raises(DataError, match="only once"):
        wrapper.fit((batch for batch in numbered(3)), epochs=2)
    assert journal.take() == []
    with pytest.raises(DataError, match="only once"):
        wrapper.fit(iter(list(numbered(3))), epochs=2)


@given(st.lists(st.integers(-9, 8), min_size=1, max_size=12), st.sampled_from(["", "subset", "t"]))
def test_a_packed_ticket_gives_the_loaders_batch(indices, form):
    inputs = torch.arange(81.0).view(9, 9)
    data = TensorDataset(inputs.t() if form == "t" else inputs, torch.arange(9))
    data = Subset(data, list(range(8, -1, -1))) if form == "subset" else data
    source = DataLoader(data, batch_sampler=[indices])
    ticket = copy.copy(packed(indices))
    assert index_list_length(ticket) == len(indices)
    assert_identical(Fetcher(data, source.collate_fn)(ticket), next(iter(source)))
