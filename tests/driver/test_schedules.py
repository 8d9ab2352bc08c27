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
    assert_identical,
    listener,
    loader,
    momentum,
    network,
    numbered,
    weights_of,
)
from tests.support.oracle import Simulation, cross_entropy_step, plain_loop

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


@pytest.mark.sampled("name", list(SCHEDULES))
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


@pytest.mark.parametrize(
    ("make", "in_epochs", "in_steps"),
    [
        (lr_scheduler.StepLR, 1, 15),
        (lr_scheduler.ExponentialLR, 0.7, 0.99),
        (lr_scheduler.MultiStepLR, [3, 6], [15, 30]),
        (lr_scheduler.CosineAnnealingLR, 2, 40),
        (lr_scheduler.PolynomialLR, 2, 40),
        (lr_scheduler.LambdaLR, lambda epoch: 0.5**epoch, lambda step: 1 / (1 + step)),
        (
            lambda o, length: lr_scheduler.SequentialLR(
                o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, length)], [2]
            ),
            8,
            38,
        ),
    ],
)
def test_a_schedule_in_epochs_is_refused_unless_an_interval_is_named(
    here, make, in_epochs, in_steps
):
    def wrapper(argument, *interval):
        return here(network(), scheduler=(lambda o: make(o, argument), *interval))

    refused = wrapper(in_epochs)
    before = weights_of(refused.model)
    with pytest.raises(ValueError, match="interval='epoch'"):
        refused.fit(loader(80), 2)
    assert_identical(refused.model.state_dict(), before)
    assert refused.fit(loader(80), None, max_samples=8).batches == 2
    for each in (wrapper(in_epochs, "step"), wrapper(in_epochs, "epoch"), wrapper(in_steps)):
        assert each.fit(loader(80), 2).batches == 40


def test_a_schedule_in_epochs_is_refused_for_data_without_a_length(here):
    class Stream:
        def __iter__(self):
            return iter(loader(80))

    for length, steps in ((3, 0), (10, 20)):
        wrapper = here(
            network(), scheduler=lambda o, n=length: lr_scheduler.CosineAnnealingLR(o, n)
        )
        with pytest.raises(ValueError, match="interval='epoch'"):
            wrapper.fit(Stream(), 3)
        assert wrapper.scheduler.last_epoch == steps


class Timed:
    """With the interface of timm's schedulers."""

    def __init__(self, optimizer, t_in_epochs):
        self.optimizer, self.t_in_epochs = optimizer, t_in_epochs

    def step(self, epoch, metric=None):
        if self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + epoch)

    def step_update(self, num_updates, metric=None):
        if not self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + num_updates)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("in_epochs", [True, False])
def test_a_scheduler_that_takes_the_time_is_given_it_across_a_resume(
    build, journal, tmp_path, in_epochs
):
    options = {"optimizer": momentum, "train_step": journal, "checkpoints": tmp_path / "run"}
    rates = []
    for limit in (3, 4, 8, 12):
        with build(network(), scheduler=lambda o: Timed(o, in_epochs), **options) as wrapper:
            wrapper.fit(numbered(4), None, max_batches=limit, resume=True)
        rates += [rate for rate, _ in in_data_order(journal)]
    assert rates == [0.1 / (1 + (step // 4 if in_epochs else step)) for step in range(12)]


@pytest.mark.parametrize("is_given_too", [False, True])
def test_a_scheduler_that_the_step_steps_moves_once_a_step(synchronous, is_given_too):
    def step(model, batch, optimizer):
        loss = cross_entropy_step(model, batch, optimizer)
        scheduler.step()
        return loss

    model, data = network(), loader(40, 8)
    expected = copy.deepcopy(model)
    plain = momentum(expected)
    plain_loop(expected, plain, data, 2, SCHEDULES["one cycle"](plain))
    optimizer = momentum(model)
    scheduler = SCHEDULES["one cycle"](optimizer)
    given = scheduler if is_given_too else None
    synchronous(model, optimizer=optimizer, scheduler=given, train_step=step).fit(data, 2)
    assert scheduler.last_epoch == 10
    assert_close(model.state_dict(), expected.state_dict())


def test_a_scheduler_of_the_scripts_own_finds_that_the_optimizer_has_stepped(synchronous, here):
    for make in (synchronous, here):
        wrapper = make(network())
        scheduler = lr_scheduler.StepLR(wrapper.optimizer, 1, 0.5)
        wrapper.fit(loader(8))
        scheduler.step()  # A warning is an error here.
        assert scheduler.get_last_lr() == [0.05]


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
