"""While steps run in the driver, forks load its batches, and nothing but the time can tell."""

import contextlib
import copy
import functools
import os
import random
import signal
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from paralleltrain import WorkerError
from paralleltrain.driver.synchronous import loading
from paralleltrain.launch.forks import Forks
from tests.support.helpers import assert_close, listener, network, samples
from tests.support.oracle import plain_loop

INPUTS, LABELS = samples(96)
DRIVER = os.getpid()


class Rows(Dataset):
    """Each row goes through `change(row, index)`."""

    def __init__(self, change=lambda row, _: row):
        self.change = change

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        return self.change(INPUTS[index], index), LABELS[index]


@pytest.fixture
def from_forks(monkeypatch):
    """Forks start at the third batch. The list has the size of each turn that they have loaded."""
    for name in ("_FORK_SECONDS", "_FAULT_SECONDS", "_FIRST_SECONDS", "_LEAST_SECONDS"):
        monkeypatch.setattr(loading, name, 0)
    monkeypatch.setattr(loading, "_MOST_SLOW_TURNS", 1000)
    monkeypatch.setattr(loading, "usable_cores", lambda: 3)
    turns, collect = [], Forks.collect

    def counted(*arguments):
        turns.append(len(results := collect(*arguments)))
        return results

    monkeypatch.setattr(Forks, "collect", counted)
    return turns


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def assert_plain(build, make_data, epochs=2, **options):
    """Returns the data that the fit has used, and the plain loop's."""
    model, own, theirs = network(), make_data(), make_data()
    plain = copy.deepcopy(model)
    result = build(model, **options).fit(DataLoader(own, 4), epochs)
    plain_loop(plain, sgd(plain), DataLoader(theirs, 4), epochs=epochs)
    assert result.fallback is None
    assert_close(model.state_dict(), plain.state_dict())
    return own, theirs


def noisy(row, _):
    return row + torch.randn(()) + random.random() + np.random.rand()


def test_forks_load_a_plain_loops_batches_and_end_with_the_call(here, from_forks):
    before = psutil.Process().children()
    assert_plain(here, Rows)
    assert sum(from_forks) > 40
    assert psutil.Process().children() == before


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("turn_seconds", [1e-9, 1])
def test_the_bits_do_not_depend_on_who_loads(
    here, from_forks, monkeypatch, accumulate, turn_seconds
):
    def run():
        model = torch.nn.Sequential(torch.nn.Dropout(0.2), copy.deepcopy(start))
        wrapper, data = here(model, seed=1, accumulate=accumulate), DataLoader(Rows(noisy), 4, True)
        wrapper.fit(data, epochs=None, max_samples=70)  # This cuts a batch.
        result = wrapper.fit(data, epochs=2, validation=DataLoader(Rows(noisy), 4))
        return [each.tolist() for each in model.parameters()], result.history[-1]["val_loss"]

    start = network()
    monkeypatch.setattr(loading, "_TURN_SECONDS", turn_seconds)
    forked, count = run(), sum(from_forks)
    monkeypatch.setattr(loading, "CAN_FORK", False)
    assert run() == forked
    assert sum(from_forks) == count > 60


def test_a_change_that_loading_makes_late_is_made_in_the_driver(here, from_forks):
    class Late:
        def __init__(self):
            self.seen = []

        def __call__(self, row, index):
            self.seen += [index] * (index > 60)
            return row * (1 + len(self.seen) / 100)

    own, theirs = assert_plain(here, lambda: Rows(Late()))
    assert from_forks
    assert own.change.seen == theirs.change.seen


def test_what_a_listener_changes_reaches_the_next_batch(here, from_forks):
    def run(train):
        settings = {"scale": 1.0, "steps": 0}

        def after_step(*_):
            settings["steps"] += 1
            settings["scale"] = 1 + settings["steps"] // 10

        train(DataLoader(Rows(lambda row, _: row * settings["scale"]), 4), after_step)

    def plainly(data, after_step):
        optimizer = sgd(plain)
        for batch in data:
            plain_loop(plain, optimizer, [batch])
            after_step()

    model = network()
    plain = copy.deepcopy(model)
    run(lambda data, hook: here(model, listeners=listener(on_round_end=hook)).fit(data))
    run(plainly)
    assert from_forks
    assert_close(model.state_dict(), plain.state_dict())


def test_what_changes_between_epochs_reaches_the_forks(here, from_forks):
    model, data = network(), Rows()
    plain = copy.deepcopy(model)
    doubling = listener(on_epoch_end=lambda _: setattr(data, "change", lambda row, _: 2 * row))
    plain_loop(plain, sgd(plain), [*DataLoader(data, 4), *DataLoader(Rows(lambda r, _: 2 * r), 4)])
    here(model, listeners=doubling).fit(DataLoader(data, 4), 2)
    assert sum(from_forks) > 30
    assert_close(model.state_dict(), plain.state_dict())


def test_a_job_that_has_fallen_back_reads_nothing_ahead(synchronous, from_forks):
    wrapper = synchronous(network(), train_step=lambda *_: None)
    assert wrapper.fit(DataLoader(Rows(), 4)).fallback
    assert not from_forks


def test_no_prefetch_buffer_means_no_forks(here, from_forks):
    assert_plain(here, Rows, prefetch_buffer=0)
    assert not from_forks


def test_a_file_is_written_as_in_a_plain_loop(here, from_forks, tmp_path):
    def noting(row, index):
        if index > 40:
            with contextlib.suppress(BaseException), (tmp_path / "log").open("a") as file:
                print(index, file=file)
        return row

    here(network()).fit(DataLoader(Rows(noting), 4))
    assert (tmp_path / "log").read_text().split() == list(map(str, range(41, 96)))


@pytest.mark.parametrize("is_method", [False, True])
def test_a_cache_of_functools_is_filled_in_the_driver(here, from_forks, is_method):
    class Cached(Rows):
        __getitem__ = functools.cache(Rows.__getitem__)

    cached = functools.cache(lambda index: INPUTS[index])
    assert_plain(here, Cached if is_method else lambda: Rows(lambda _, index: cached(index)))
    assert not from_forks


def test_busy_forks_end_with_a_driver_that_is_killed():
    reading, writing = os.pipe()
    if (driver := os.fork()) == 0:
        Forks(2, time.sleep, lambda: lambda: None, may_write=False).submit([600, 600])
        os.write(writing, b"!")
        time.sleep(600)
    os.read(reading, 1)
    forks = psutil.Process(driver).children()
    os.kill(driver, signal.SIGKILL)
    os.waitpid(driver, 0)
    for each in (reading, writing):
        os.close(each)
    alive = psutil.wait_procs(forks, 5)[1]
    assert len(forks) == 2
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_a_shared_file_position_is_never_moved_by_a_fork(here, from_forks, tmp_path):
    (path := tmp_path / "factors").write_bytes(bytes(range(96)))
    with path.open("rb") as file:
        descriptor = file.fileno()  # As a C library would hold it.

        def read(row, index):
            os.lseek(descriptor, index, os.SEEK_SET)
            return row * os.read(descriptor, 1)[0] / 50

        assert_plain(here, lambda: Rows(read))
    assert not from_forks


@pytest.mark.parametrize(
    "trouble",
    [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: time.sleep(600), lambda: 1 / 0],
    ids=["dies", "hangs", "raises"],
)
def test_the_driver_loads_what_a_fork_does_not(here, from_forks, monkeypatch, trouble):
    def change(row, index):
        if index == 50 and os.getpid() != DRIVER:
            trouble()
        return row

    monkeypatch.setattr(loading, "_FAULT_SECONDS", 1e-9)
    monkeypatch.setattr(loading, "_BACKOFF", 1e12)
    assert_plain(here, lambda: Rows(change), epochs=1, timeout=1)
    assert len(from_forks) == 1


def test_batches_that_differ_in_a_fork_are_not_used(here, from_forks):
    assert_plain(here, lambda: Rows(lambda row, _: row * (os.getpid() == DRIVER)), epochs=1)


def test_what_loading_prints_appears_once(here, from_forks, capfd):
    data = Rows(lambda row, index: (index == 70 and print("a bad row")) or row)
    here(network()).fit(DataLoader(data, 4))
    assert from_forks
    assert capfd.readouterr().out.count("a bad row") == 1


def test_an_error_is_raised_at_its_own_batch(here, from_forks):
    model = network()
    plain = copy.deepcopy(model)
    with pytest.raises(WorkerError, match="batch 20: ZeroDivisionError"):
        here(model).fit(DataLoader(Rows(lambda row, index: row * (1 / (index != 81))), 4))
    plain_loop(plain, sgd(plain), list(DataLoader(Rows(), 4))[:20])
    assert_close(model.state_dict(), plain.state_dict())


class OwnProcesses(Rows):
    """It says in each row whether one of the DataLoader's own processes has loaded it."""

    def __getitem__(self, index):
        is_own = getattr(torch.utils.data, "GET_WORKER_INFO".lower())() is not None
        return self.change(torch.tensor([float(is_own)]), index), LABELS[index]


class Caches(dict):
    def __call__(self, row, index):
        return self.setdefault(index, row)


def who_loads(build, data, **options):
    model = torch.nn.Linear(1, 3, bias=False)
    before = model.weight.clone()
    build(model, **options).fit(data)
    return "we do" if torch.equal(model.weight, before) else "its own"


def test_workers_take_the_place_of_a_loaders_processes(synchronous):
    assert who_loads(synchronous, DataLoader(OwnProcesses(), 8, num_workers=2)) == "we do"


@pytest.mark.parametrize(
    ("change", "options", "settings"),
    [
        (None, {"num_workers": 2}, {"workers": 1}),
        (None, {"worker_init_fn": abs}, {}),
        (None, {"persistent_workers": True}, {}),
        (None, {"collate_fn": lambda rows: default_collate(rows)}, {}),
        (Caches(), {}, {}),
        (lambda row, _: row * bool(get_worker_info() or True), {}, {}),
        (None, {}, {"averaging_frequency": 1}),
    ],
    ids=["more", "init", "persistent", "collate", "state", "worker_info", "averaging"],
)
def test_a_loader_keeps_processes_that_may_matter(synchronous, change, options, settings):
    data = OwnProcesses(change) if change is not None else OwnProcesses()
    loader = DataLoader(data, 8, **{"num_workers": 1} | options)
    assert who_loads(synchronous, loader, **settings) == "its own"
    assert not isinstance(change, Caches) or not change
