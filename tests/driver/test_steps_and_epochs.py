"""Limits and intervals in optimizer steps, and the numbers of epochs over several fits."""

import copy
import csv
import itertools
import json

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from paralleltrain import listeners
from paralleltrain.checkpoint import train_state
from tests.support.defaults import named_or_not, options_for
from tests.support.helpers import (
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    network,
    samples,
)
from tests.support.oracle import plain_loop


def joined(batches, size):
    """Each step's batches as one."""
    groups = (batches[at : at + size] for at in range(0, len(batches), size))
    return [tuple(map(torch.cat, zip(*each, strict=True))) for each in groups]


def after_steps(start, batches, size, steps):
    model = copy.deepcopy(start)
    plain_loop(model, adam(model), itertools.islice(itertools.cycle(joined(batches, size)), steps))
    return model


@named_or_not
def test_limits_and_intervals_count_an_epochs_short_last_step(synchronous, tmp_path, workers):
    model, batches, held_out = network(), list(loader(28)), list(loader(9, 9))
    start, seen = copy.deepcopy(model), {"rounds": [], "late": [], "saves": [], "validations": []}
    hooks = {"on_round_end": "rounds", "on_checkpoint": "saves", "on_validation": "validations"}
    waiting = listener(every_steps=2, **{hook: seen[name].append for hook, name in hooks.items()})
    late = listener(False, every_steps=3, on_round_end=seen["late"].append)
    scoring = listeners.EvaluativeListener(held_out, every_steps=5)
    saving = listeners.CheckpointListener(tmp_path / "run", every_steps=7)
    log = listeners.CSVListener(tmp_path / "log.csv", every_steps=6)
    options = {"listeners": (waiting, late, scoring, saving, log), **options_for(workers)}
    wrapper = synchronous(model, optimizer=adam, accumulate=3, **options)

    result = wrapper.fit(batches, None, max_steps=8, validation=held_out, validate_every_steps=4)

    assert (result.steps, result.batches, len(result.history)) == (8, 20, 2)
    assert_close(model.state_dict(), after_steps(start, batches, 3, 8).state_dict())
    assert {name: [(e.steps, e.batches) for e in events] for name, events in seen.items()} == {
        "rounds": [(2, 6), (4, 10), (6, 14), (8, 20)],
        "late": [(3, 7), (6, 14)],
        "saves": [(7, 17), (8, 20)],
        "validations": [(4, 10), (8, 20)],
    }
    ((inputs, labels),) = held_out
    found = [(each["steps"], each["val_loss"]) for each in result.validations]
    found += [(each["steps"], each["loss"]) for each in scoring.results]
    assert [steps for steps, _ in found] == [4, 8, 5]
    for steps, loss in found:
        wanted = cross_entropy(after_steps(start, batches, 3, steps)(inputs), labels)
        assert loss == pytest.approx(wanted.item())
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [f"{row['event']} {row['steps']}" for row in rows] == [
        *("epoch 3", "validation 4", "round 6", "epoch 6", "validation 8")
    ]


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 9), st.integers(1, 4), st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_steps_are_the_schedulers(here, length, size, limits):
    schedule = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1000)  # noqa: E731
    data = loader(4 * length)
    with here(network(), accumulate=size, scheduler=(schedule, "step")) as wrapper:
        assert wrapper.fit(data, max_batches=1).steps == wrapper.scheduler.last_epoch
        for limit in limits:
            before = wrapper.scheduler.last_epoch
            assert wrapper.fit(data, None, max_steps=limit).steps == limit
            assert wrapper.scheduler.last_epoch == before + limit


def test_with_averaging_steps_are_all_workers_and_marks_wait_for_a_rounds_end(build):
    rounds = []
    watch = listener(every_steps=5, on_round_end=rounds.append)
    wrapper = build(network(), accumulate=2, averaging_frequency=2, listeners=watch)
    result = wrapper.fit(itertools.cycle(loader(40)), max_steps=13)
    assert (result.steps, result.batches, result.rounds) == (13, 26, 4)
    assert [each.steps for each in rounds] == [8, 12]


@pytest.mark.parametrize("has_count", [True, False], ids=["counted", "from before the count"])
def test_a_resumed_run_counts_its_steps_in_all(here, tmp_path, monkeypatch, has_count):
    def restore(state, saved, *others):
        saved.state["record"]["total"].pop("steps")
        train_state.restore(state, saved, *others)

    if not has_count:
        monkeypatch.setattr("paralleltrain.driver.driver.restore", restore)
    start, batches = network(), list(loader(28))
    for limit, steps in ((4, 4), (10, 6), (10, 0)):
        model = copy.deepcopy(start)
        with here(model, optimizer=adam, accumulate=3, checkpoints=tmp_path) as wrapper:
            assert wrapper.fit(batches, None, max_steps=limit, resume=True).steps == steps
    assert_close(model.state_dict(), after_steps(start, batches, 3, 10).state_dict())


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"max_steps": 0}, ValueError, "max_steps"),
        ({"first_epoch": -1}, ValueError, "first_epoch"),
        ({"validate_every_steps": 2}, ValueError, "needs validation"),
        ({"validate_every_steps": 2, "validation": iter(())}, TypeError, "read many times"),
        ({"validate_every_steps": 0.5, "validation": loader(4)}, TypeError, "validate_every"),
    ],
)
def test_bad_counts_are_refused(here, options, error, text):
    with pytest.raises(error, match=text):
        here(network()).fit(loader(4), **options)


def test_a_listener_takes_one_period(tmp_path):
    with pytest.raises(ValueError, match="only one"):
        listeners.CSVListener(tmp_path / "log.csv", 3, every_steps=2)


def test_fits_of_one_epoch_go_on_counting(here, tmp_path, capsys):
    log = listeners.JSONLinesListener(tmp_path / "log.jsonl")
    scoring = listeners.EvaluativeListener(loader(4), every_epochs=2)
    wrapper, data = here(network(), listeners=(log, scoring), progress=True), loader(8)
    calls = [{}, {}, {"epochs": 2}, {}, {"epochs": 2, "first_epoch": 10}, {}, {"first_epoch": 0}]
    numbers = [each["epoch"] for call in calls for each in wrapper.fit(data, **call).history]

    assert numbers == [0, 1, 0, 1, 4, 10, 11, 12, 0]
    lines = (tmp_path / "log.jsonl").read_text().splitlines()
    assert [json.loads(each)["epoch"] for each in lines] == numbers
    assert [each["epoch"] for each in scoring.results] == [1, 1, 11]
    titles = [each.partition(":")[0] for each in capsys.readouterr().err.splitlines()]
    assert titles[:5] == ["Epoch 1/1", "Epoch 2/2", "Epoch 1/2", "Epoch 2/2", "Epoch 5/5"]


def test_the_numbers_go_on_after_a_resume(here, tmp_path):
    data = loader(8)
    with here(network(), checkpoints=tmp_path) as first:
        first.fit(data, first_epoch=5)
        first.fit(data)
    wrapper = here(network(), checkpoints=tmp_path)
    assert [each["epoch"] for each in wrapper.fit(data, 3, resume=True).history] == [5, 6, 7]
    assert [each["epoch"] for each in wrapper.fit(data).history] == [8]


@pytest.mark.parametrize("has_set_epoch", [False, True])
def test_a_named_epoch_has_the_order_of_an_unbroken_run(here, has_set_epoch):
    def data():
        rows = TensorDataset(*samples(16))
        if has_set_epoch:
            return DataLoader(rows, 4, sampler=DistributedSampler(rows, 1, 0))
        return DataLoader(rows, 4, shuffle=True)

    unbroken = network(torch.nn.Dropout())
    by_calls, by_wrappers, same = copy.deepcopy(unbroken), copy.deepcopy(unbroken), data()
    here(unbroken, seed=1).fit(data(), 3)
    wrapper = here(by_calls, seed=1)
    for epoch in range(3):
        wrapper.fit(same, first_epoch=0)  # An epoch that has been trained does not come again.
        here(by_wrappers, seed=1).fit(data(), first_epoch=epoch)
    assert_identical(by_calls.state_dict(), unbroken.state_dict())
    assert_identical(by_wrappers.state_dict(), unbroken.state_dict())


@named_or_not
def test_intervals_in_steps_go_on_over_fits_of_one_epoch(synchronous, workers):
    data, waited, late = list(loader(28)), [], []
    watching = (
        listener(every_steps=10, on_round_end=lambda event: waited.append(event.steps)),
        listener(False, every_steps=9, on_round_end=lambda event: late.append(event.steps)),
    )
    wrapper = synchronous(network(), listeners=watching, **options_for(workers))
    results = [wrapper.fit(data, validation=data, validate_every_steps=8) for _ in range(3)]
    assert [each.steps for each in results] == [7, 7, 7]
    assert [each["steps"] for result in results for each in result.validations] == [8, 16]
    assert (waited, late) == ([10, 20], [9, 18])
    assert [event.steps for event in wrapper.iterate(data, every_steps=12)] == [24]
    assert [event.steps for event in wrapper.iterate(data, 2, every_steps=12)] == [12]


def test_a_first_fit_whose_one_epoch_ends_before_max_steps_says_so(here, caplog):
    wrapper = here(network())
    assert [wrapper.fit(loader(28), max_steps=50).steps for _ in range(2)] == [7, 7]
    here(network()).fit(loader(28), max_steps=7)
    (warning,) = caplog.messages
    assert "after 7 of its max_steps=50. With epochs=None" in warning
