"""`lr_scaling("auto")`."""

import copy
import math
import random

import pytest
import torch
from torch import nn

from paralleltrain import DivergedError, TrainingMode, sync
from paralleltrain.embeddings import HostDeviceMix
from paralleltrain.optim.rate_gain import SAMPLE_SIZE, GradientSampler, RateGain, limit_for
from tests.support.helpers import adam, assert_close, loader, momentum, network, weights_of
from tests.support.oracle import Simulation, cross_entropy_step, plain_loop


def gain_after(steps, signal, workers=8, limit=10):
    """Each worker's gradient is `signal` plus noise of 1."""
    gain, dice = RateGain(), torch.Generator().manual_seed(0)
    for _ in range(steps):
        samples = signal + torch.randn(workers, SAMPLE_SIZE, generator=dice)
        gain.note_gradient(samples[0])
        gain.note_round(list(samples), 1)
    return gain, gain.value(workers, limit)


def test_the_gain_follows_the_noise_after_a_warm_up():
    assert gain_after(40, signal=1000)[1] == pytest.approx(1, abs=1e-3)
    assert gain_after(40, signal=0)[1] == 10
    assert gain_after(5, signal=0)[1] == 1 + 10 * 4 / 16
    adascale = (1 + 1) / (1 / 8 + 1)
    assert gain_after(40, signal=1)[1] == pytest.approx(1 + 5 * (adascale - 1), rel=0.02)


def test_a_spike_takes_the_gain_away_at_once_and_it_comes_back():
    gain, _ = gain_after(40, signal=0)
    gain.note_gradient(torch.full([SAMPLE_SIZE], 10.0))
    assert gain.value(8, 10) == 1
    for _ in range(40):
        gain.note_gradient(torch.ones(SAMPLE_SIZE))
    assert gain.value(8, 10) == 10


def test_a_loss_that_climbs_takes_it_back_to_adascales():
    gain, bold = gain_after(40, signal=1)
    for loss in [2, 1, 0.5, 0.6, 0.7]:
        gain.note_loss(loss, 50)
    assert gain.value(8, 10) == bold
    gain.note_loss(2, 100)
    assert gain.value(8, 10) == pytest.approx(1 + (bold - 1) / 5, rel=1e-3)
    gain.note_loss(0.1, 10_000)
    assert gain.value(8, 10) == pytest.approx(bold)


def test_no_gradient_takes_it_out_of_its_range():
    dice, gain = random.Random(0), RateGain()
    sizes = [0, 1e-200, 1e-20, 1, 1, 1, 1e20, 1e200, math.inf, math.nan]
    for _ in range(500):
        samples = [dice.choice(sizes) * torch.randn(8).double() for _ in range(dice.randint(1, 4))]
        gain.note_gradient(samples[0])
        gain.note_round(samples, dice.randint(1, 1000))
        gain.note_loss(dice.choice(sizes) * dice.choice([1, -1]), dice.randint(1, 1000))
        assert 1 <= gain.value(4, 5) <= 5


@pytest.mark.parametrize(
    ("is_split", "is_joint", "for_sgd", "for_adam"),
    [(False, False, 20, 20), (False, True, 20, 5), (True, False, 1, 5), (True, True, 1, 1)],
)
def test_the_limit_is_a_quarter_above_the_scaling_rules(is_split, is_joint, for_sgd, for_adam):
    assert [limit_for(16, is_split, is_joint, each) for each in (False, True)] == [
        for_sgd,
        for_adam,
    ]
    assert limit_for(1, is_split, is_joint, True) == 1


def test_the_sample_is_the_same_for_any_form_of_gradient():
    weights = [torch.zeros(shape) for shape in [(300, 7), (0,), (), (4, 3, 5, 5), (50,)]]
    for each in weights[:-1]:
        each.grad = torch.randn_like(each)
    expected = GradientSampler(weights)()
    assert 0.9 * SAMPLE_SIZE < expected.count_nonzero() < len(expected) == SAMPLE_SIZE
    weights[0].grad = weights[0].grad.to_sparse(1)
    weights[3].grad = weights[3].grad.contiguous(memory_format=torch.channels_last)
    assert torch.equal(GradientSampler(weights)(), expected)


def test_workers_step_with_the_gain_of_their_first_gradients(build):
    torch.manual_seed(0)
    model, data, workers, frequency = network(), list(loader(288)), 3, 2
    expected = Simulation(model, momentum, workers, frequency)
    gains, firsts, used = [RateGain() for _ in range(workers)], {}, []

    def step(replica, batch, optimizer):
        gain = gains[rank := expected.models.index(replica)]

        def scale(*_):
            gain.note_gradient(sample := GradientSampler(list(replica.parameters()))())
            firsts.setdefault(rank, sample)
            used.append(gain.value(workers, 1.25 * workers))
            optimizer.param_groups[0]["lr"] = 0.1 * used[-1]

        with optimizer.register_step_pre_hook(scale):
            cross_entropy_step(replica, batch, optimizer)

    for start in range(0, len(data), workers * frequency):
        expected.run(data[start : start + workers * frequency], step=step)
        for each in gains:
            each.note_round(list(firsts.values()), frequency)
        firsts.clear()
    options = {"workers": workers, "averaging_frequency": frequency, "optimizer": momentum}
    wrapper = build(model, lr_scaling="auto", **options)

    wrapper.fit(data[:36])
    wrapper.fit(data[36:])

    assert (min(used), max(used)) == (1, 1.25 * workers)
    torch.testing.assert_close(weights_of(model), weights_of(expected.model), rtol=0, atol=1e-6)
    assert wrapper.optimizer.param_groups[0]["lr"] == 0.1


def test_one_worker_is_a_plain_loop(build):
    expected = copy.deepcopy(model := network())
    plain_loop(expected, adam(expected), loader(100))
    build(model, optimizer=adam, workers=1, lr_scaling="auto").fit(loader(100))
    assert_close(weights_of(model), weights_of(expected))


@pytest.mark.parametrize(
    "mode", [{}, {"training_mode": "synchronous", "full_batch": False}], ids=["averaging", "ddp"]
)
def test_it_gains_on_a_low_rate_and_survives_a_high_one(build, mode):
    def loss_after(rate, scaling):
        torch.manual_seed(0)
        model, inputs = nn.Linear(20, 1), torch.randn(180, 4, 20)
        data = [(each, each.sum(1, keepdim=True)) for each in inputs * rate]
        options = {"loss": nn.functional.mse_loss, "workers": 3, "lr_scaling": scaling, **mode}
        with build(model, **options) as wrapper:
            try:
                wrapper.fit(data)
            except DivergedError:
                return math.inf
        return (model.weight - 1).square().mean().item()

    assert loss_after(0.2, "auto") < loss_after(0.2, "linear") < loss_after(0.2, "none") / 2
    assert loss_after(1.25, "auto") < 1 < loss_after(1.25, "linear")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"training_mode": TrainingMode.SHARED_GRADIENTS}, "with DecayingTopKAccumulator"),
        ({"outer_optimizer": sync.OuterNesterov(), "averaging_frequency": 20}, "OuterNesterov"),
        ({"table_placement": HostDeviceMix()}, "with table_placement"),
        ({"training_mode": TrainingMode.SYNCHRONOUS}, "no effect under SYNCHRONOUS"),
    ],
)
def test_it_is_refused_where_something_else_decides_the_step(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(network(), lr_scaling="auto", **options)
