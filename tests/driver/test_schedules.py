"""Step k trains at the rate that a plain loop gives its step k."""

import copy
import math

import pytest
import torch
from torch.optim import lr_scheduler

from paralleltrain import ParallelTrainError
from tests.support.helpers import (
    Journal,
    assert_close,
    listener,
    loader,
    momentum,
    network,
    numbered,
)
from tests.support.oracle import Simulation, plain_loop

# In torch 2.8, SequentialLR itself passes an epoch to its schedulers, in a plain loop too.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The epoch parameter in")

SCHEDULES = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=22),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, 17)],
        [5],
    ),
}


def settings_of(optimizer):
    return [float(optimizer.param_groups[0][name]) for name in ("lr", "momentum")]


def plain_schedule(make_scheduler, steps):
    """Rate and momentum before each step and after the last."""
    optimizer = momentum(network())
    scheduler = make_scheduler(optimizer)
    seen = [settings_of(optimizer)]
    for _ in range(steps):
        optimizer.step()
        scheduler.step()
        seen.append(settings_of(optimizer))
    return seen


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path, lambda _, batch, optimizer: [int(batch[0]), settings_of(optimizer)])


def in_data_order(journal):
    return [settings for _, settings in sorted(note for _, note in journal.take())]


@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_follow_the_data_over_several_fits(build, group, journal, name):
    wrapper = build(
        network(),
        optimizer=momentum,
        scheduler=SCHEDULES[name],
        train_step=journal,
        averaging_frequency=2,
        **group,
    )
    data, seen = numbered(11), []
    for limit in (5, None, None):
        wrapper.fit(data, max_batches=limit)
        seen += in_data_order(journal)

    assert [*seen, settings_of(wrapper.optimizer)] == plain_schedule(SCHEDULES[name], 22)
    assert wrapper.scheduler.last_epoch == 22


@pytest.mark.parametrize(("scaling", "power"), [("sqrt", 0.5), ("linear", 1)])
def test_scaling_reaches_the_workers_but_not_the_callers_optimizer(build, group, scaling, power):
    model, data = network(), loader(40)
    rates = [rate for rate, _ in plain_schedule(SCHEDULES["lambda"], 10)]
    scaled = [rate * group["workers"] ** power for rate in rates]
    expected = Simulation(model, momentum, group["workers"]).run(data, rates=scaled)

    wrapper = build(
        model, optimizer=momentum, scheduler=SCHEDULES["lambda"], lr_scaling=scaling, **group
    )
    wrapper.fit(data)

    assert_close(model.state_dict(), expected.model.state_dict())
    assert wrapper.optimizer.param_groups[0]["lr"] == rates[-1]


@pytest.mark.parametrize("name", ["lambda", "sequential"])
def test_a_stop_leaves_the_scheduler_at_the_last_trained_step(build, journal, name):
    stopper = listener(False, on_round_end=lambda e: e.batches > 1100 and e.wrapper.stop_fit())
    wrapper = build(
        network(),
        optimizer=momentum,
        scheduler=SCHEDULES[name],
        train_step=journal,
        listeners=stopper,
    )
    data = numbered(1600)
    expected = plain_schedule(SCHEDULES[name], 1600)

    trained = wrapper.fit(data).batches
    assert 1100 < trained == wrapper.scheduler.last_epoch < 1600
    assert settings_of(wrapper.optimizer) == expected[trained]

    wrapper.set_listeners()
    wrapper.fit(data)
    assert in_data_order(journal) == expected[:-1]


def test_an_epoch_scheduler_steps_once_per_whole_pass(build, group, journal):
    halving = (lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5), "epoch")
    wrapper = build(network(), optimizer=momentum, scheduler=halving, train_step=journal, **group)
    data = numbered(4)
    wrapper.fit(data, epochs=None, max_batches=6)
    wrapper.fit(data, epochs=2)

    rates = sorted((settings[0] for _, (_, settings) in journal.take()), reverse=True)
    assert rates == [0.1] * 4 + [0.05] * 4 + [0.025] * 4


def test_a_rate_held_in_a_tensor(build, journal):
    def make(model):
        return torch.optim.SGD(model.parameters(), torch.tensor(1.0), momentum=0.5)

    wrapper = build(
        network(),
        optimizer=make,
        scheduler=lambda o: lr_scheduler.StepLR(o, 1, 0.5),
        train_step=journal,
    )
    wrapper.fit(numbered(4))
    assert [rate for rate, _ in in_data_order(journal)] == [1, 0.5, 0.25, 0.125]


class RecordingPlateau(lr_scheduler.ReduceLROnPlateau):
    def __init__(self, optimizer):
        super().__init__(optimizer, factor=0.5, patience=0, threshold=0.99)
        self.fed = []

    def step(self, metric):
        self.fed.append(metric)
        super().step(metric)


@pytest.mark.parametrize(
    ("monitor", "figure"),
    [(None, "val_loss"), ("loss", "loss"), ("val_accuracy",) * 2, ("accuracy", "val_accuracy")],
)
def test_a_plateau_scheduler_is_fed_one_global_figure(build, monitor, figure):
    wrapper = build(network(), scheduler=(lambda o: RecordingPlateau(o), "epoch", monitor))
    result = wrapper.fit(loader(20), epochs=3, validation=loader(9))

    assert wrapper.scheduler.fed == [epoch[figure] for epoch in result.history]
    assert math.isclose(wrapper.optimizer.param_groups[0]["lr"], 0.025)


def test_monitoring_validation_needs_validation(build):
    wrapper = build(network(), scheduler=(lambda o: RecordingPlateau(o), "epoch", "val_loss"))
    with pytest.raises(ValueError, match="needs validation="):
        wrapper.fit(loader(8))


def test_schedulers_by_name_get_their_optimizers(build):
    wrapper = build(
        network(),
        optimizer={"body": lambda m: momentum(m[0]), "head": lambda m: momentum(m[2])},
        scheduler={"head": lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5)},
    )
    wrapper.fit(loader(12))
    assert [settings_of(each)[0] for each in wrapper.optimizer.values()] == [0.1, 0.1 / 8]


def test_a_schedule_that_is_too_short_is_named(build):
    wrapper = build(network(), optimizer=momentum, scheduler=SCHEDULES["one cycle"], workers=1)
    expected = copy.deepcopy(wrapper.model)
    with pytest.raises(ParallelTrainError, match=r"OneCycleLR.*all workers together"):
        wrapper.fit(loader(4 * 30))
    # The scheduler is back at the last round that the model holds.
    batches, optimizer = list(loader(4 * 30))[: wrapper.scheduler.last_epoch], momentum(expected)
    plain_loop(expected, optimizer, batches, scheduler=SCHEDULES["one cycle"](optimizer))
    assert_close(wrapper.model.state_dict(), expected.state_dict())


def test_a_schedule_by_samples_goes_on_over_fits(build):
    def rates(optimizer, samples_before, samples):
        optimizer.param_groups[0]["lr"] = samples / (40 + samples_before)

    model, data = network(), loader(22)
    expected = Simulation(model, lambda model: torch.optim.SGD(model.parameters()), 2)
    for before in (0, 22):
        expected.run(data, rates=[len(y) / (40 + before + 4 * n) for n, (_, y) in enumerate(data)])
    wrapper = build(model, scheduler=(rates, "sample"))
    wrapper.fit(data)
    wrapper.fit(data)
    assert_close(model.state_dict(), expected.model.state_dict())
