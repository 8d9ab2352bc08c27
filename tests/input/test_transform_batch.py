"""`transform_batch` sees each whole batch, and draws the same numbers wherever it runs."""

import copy
import functools
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader

from paralleltrain import DataError
from tests.support.faults import die, is_first_time
from tests.support.helpers import adam, assert_close, assert_identical, loader, network, samples
from tests.support.oracle import Simulation, cross_entropy_step, plain_loop
from tests.synchronous.cases import IN_THE_DRIVER

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def mixed(batch, share, order):
    inputs, labels = batch[0], one_hot(batch[1], 3).double()
    return [share * each + (1 - share) * each[order] for each in (inputs, labels)]


def mix_with_next(batch):
    return mixed(batch, 0.7, torch.arange(len(batch[0])).roll(1))


def mixup(batch):
    return mixed(batch, np.random.beta(0.4, 0.4), torch.randperm(len(batch[0])))


def items(count):
    """They are loaded one by one, so each worker loads only its part."""
    return [(row, int(label), f"row {n}") for n, (row, label) in enumerate(zip(*samples(count)))]  # noqa: B905


DATA = {
    "items": lambda: DataLoader(items(58), 8),
    "tensors": lambda: loader(58, 8),
    "a list": lambda: list(loader(58, 8)),
}


@pytest.mark.parametrize("where", [{"workers": 3}, IN_THE_DRIVER, slow({"workers": 1})], ids=str)
@pytest.mark.parametrize("name", ["items", slow("tensors"), "a list"])
def test_the_result_is_a_plain_loops(synchronous, name, where):
    def transform(batch):
        assert all(
            list(each) == sorted(each, key=len) and len(each) == len(batch[0]) for each in batch[2:]
        )
        return mix_with_next(batch)

    model, data = network(nn.BatchNorm1d(8)), DATA[name]()
    wanted = copy.deepcopy(model)
    wrapper = synchronous(model, optimizer=adam, transform_batch=transform, **where)
    result = wrapper.fit(data, 2, validation=loader(9, 9))
    plain_loop(wanted, adam(wanted), list(map(mix_with_next, data)), 2)
    assert (result.fallback, result.samples) == (None, 116)
    assert_close(model.state_dict(), wanted.state_dict())
    inputs, labels = samples(9)
    assert result.history[1]["val_loss"] == pytest.approx(
        cross_entropy(wanted.eval()(inputs), labels).item()
    )


def test_workers_load_each_item_once(synchronous, tmp_path):
    class Noting(list):
        def __getitem__(self, index):
            descriptor = os.open(tmp_path / "loaded", os.O_CREAT | os.O_APPEND | os.O_WRONLY)
            os.write(descriptor, bytes([index]))
            os.close(descriptor)
            return super().__getitem__(index)

    wrapper = synchronous(network(), transform_batch=mixup, workers=3)
    assert wrapper.fit(DataLoader(Noting(items(63)), 9)).fallback is None
    loaded = (tmp_path / "loaded").read_bytes()
    assert [loaded.count(index) for index in range(36, 63)] == [1] * 27  # These had no trial.


def test_targets_may_take_another_form_under_accumulate_and_a_train_step(synchronous):
    def transform(batch):
        share = batch[0].mean().sigmoid().item()
        return share * batch[0] + (1 - share) * batch[0].flip(0), (
            batch[1],
            batch[1].flip(0),
            share,
        )

    def loss(output, target):
        return target[2] * cross_entropy(output, target[0]) + (1 - target[2]) * cross_entropy(
            output, target[1]
        )

    def step(model, batch, optimizer):
        optimizer.zero_grad()
        (own := loss(model(batch[0]), batch[1])).backward()
        optimizer.step()
        return own

    start, data = network(), loader(48, 8)
    optimizer = adam(wanted := copy.deepcopy(start))
    for number, batch in enumerate(map(transform, data)):
        (loss(wanted(batch[0]), batch[1]) / 2).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    for options in ({"loss": loss}, {"train_step": step}):
        model = copy.deepcopy(start)
        with synchronous(
            model, optimizer=adam, transform_batch=transform, accumulate=2, **options
        ) as wrapper:
            assert wrapper.fit(data).fallback is None
        assert_close(model.state_dict(), wanted.state_dict())


def test_draws_depend_on_neither_the_workers_nor_a_death_nor_a_resume(synchronous, tmp_path):
    start, marker, driver = network(), tmp_path / "died", os.getpid()
    doomed = samples(58)[0][20]

    def dying(batch):
        if os.getpid() != driver and (batch[0] == doomed).all(1).any() and not marker.exists():
            is_first_time(marker) and die()
        return mixup(batch)

    def run(*limits, transform=mixup, **where):
        for limit in limits:
            model, data = copy.deepcopy(start), DataLoader(items(58), 8, shuffle=True)
            with synchronous(model, transform_batch=transform, seed=1, **where) as wrapper:
                result = wrapper.fit(data, 2, max_steps=limit, resume="checkpoints" in where)
            assert (result.fallback, result.worker_failures) == (None, transform is dying)
        return model.state_dict()

    wanted = run(None, workers=2)
    assert_identical(run(3, 11, None, workers=2, checkpoints=tmp_path / "run"), wanted)
    assert_close(run(None, **IN_THE_DRIVER), wanted)
    assert_close(run(None, transform=dying, workers=3, fresh=True), wanted)
    unmixed = run(None, transform=lambda batch: batch[:2], **IN_THE_DRIVER)
    assert not torch.allclose(unmixed["0.weight"], wanted["0.weight"])


@pytest.mark.parametrize("full_batch", [False, True])
def test_with_averaging(build, full_batch):
    model, data = network(), DataLoader(items(48), 8)
    batches = list(map(mix_with_next, data))
    if full_batch:
        batches = [[each[at : at + 4] for each in batch] for batch in batches for at in (0, 4)]
    wanted = Simulation(model, adam, 2).run(batches).model
    build(model, optimizer=adam, transform_batch=mix_with_next, full_batch=full_batch).fit(data)
    assert_close(model.state_dict(), wanted.state_dict())


def test_with_averaging_a_generator_of_its_own_is_seeded_for_each_step(build):
    generator, losses = np.random.default_rng(0), []

    def step(model, batch, optimizer):
        return batch[0].mean()

    def transform(batch):
        return torch.full_like(batch[0], generator.random()), batch[1]

    watch = type("Watch", (), {"on_round_end": lambda _, event: losses.append(event.loss)})()
    build(network(), train_step=step, transform_batch=transform, listeners=watch).fit(loader(32))
    assert len(set(losses)) == 4


def test_a_transform_with_state_trains_in_the_driver(synchronous):
    def transform(batch):
        return mixed(batch, generator.random(), torch.arange(len(batch[0])).roll(1))

    model, data, generator = network(), loader(40, 8), np.random.default_rng(0)
    wanted = copy.deepcopy(model)
    assert (
        "generator"
        in synchronous(model, optimizer=adam, transform_batch=transform).fit(data).fallback
    )
    generator = np.random.default_rng(0)
    plain_loop(wanted, adam(wanted), map(transform, data))
    assert_close(model.state_dict(), wanted.state_dict())


def test_workers_that_mix_differently_are_found_out(synchronous):
    def transform(batch):
        return mixed(batch, np.random.default_rng().random(), torch.randperm(len(batch[0])))

    result = synchronous(network(), transform_batch=transform).fit(loader(16, 8))
    assert "different batches" in result.fallback


def test_lazy_layers_take_the_transformed_shape(here):
    model = nn.LazyLinear(3).double()
    here(model, transform_batch=lambda batch: (batch[0].repeat(1, 2), batch[1])).fit(loader(8))
    assert model.in_features == 10


@pytest.mark.parametrize(
    ("transform", "text"),
    [
        (lambda _: None, "returned None"),
        (lambda batch: [e[:3] for e in batch], "keep their number"),
    ],
)
def test_a_wrong_result_is_refused(synchronous, transform, text):
    with pytest.raises(DataError, match=text):
        synchronous(network(), transform_batch=transform).fit(loader(16, 8))


@pytest.mark.slow
def test_on_devices_it_gets_the_batch_there(synchronous, accelerator):
    def transform(batch):
        assert not batch[0].is_cpu
        return 0.7 * batch[0] + 0.3 * batch[0].roll(1, 0), batch[1]

    model, data = network(), DataLoader(items(58), 8)
    wanted = copy.deepcopy(model)
    wrapper = synchronous(
        model, optimizer=adam, transform_batch=transform, devices=accelerator.devices
    )
    assert wrapper.fit(data).fallback is None
    batches = [(mix_with_next(each)[0], each[1]) for each in data]
    plain_loop(wanted, adam(wanted), batches, step=cross_entropy_step)
    assert_close(model.state_dict(), wanted.state_dict())
