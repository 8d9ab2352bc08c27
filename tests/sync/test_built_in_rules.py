"""Each sync rule on real workers, against its oracle."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

from paralleltrain import EncodedGradientsAccumulator, SymmetricTrainerContext, TrainingMode, sync
from tests.support import rule_oracles
from tests.support.helpers import (
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    momentum,
    network,
    optimizer_state,
)
from tests.support.oracle import Simulation, plain_loop
from tests.support.rule_oracles import flat, joined

SHARED = {"training_mode": TrainingMode.SHARED_GRADIENTS}


def unpadded():
    """Every tensor fills whole cache lines, so densities are those of the parameters alone."""
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 8)).double()


def recorder(wrapper):
    """The agreed weights and the event of each round."""
    weights, events = [], []

    def hook(event):
        weights.append(flat(event.model))
        events.append(event)

    wrapper.set_listeners(listener(on_round_end=hook))
    return weights, events


@pytest.mark.parametrize(("workers", "frequency"), [(2, 1), (3, 2)])
def test_top_k(build, transport, workers, frequency):
    model, data = unpadded(), loader(50)
    expected = rule_oracles.TopK(model, momentum, workers, frequency)
    expected.density = 0.05
    expected.run(data)
    wrapper = build(
        model,
        optimizer=momentum,
        gradients_accumulator=sync.TopKAccumulator(0.05),
        averaging_frequency=frequency,
        workers=workers,
        transport=transport,
        **SHARED,
    )
    weights, events = recorder(wrapper)

    result = wrapper.fit(data)

    assert_close(weights, expected.rounds)
    assert {event.density for event in events} == {12 / 232}
    assert min(event.threshold for event in events) > 0
    assert result.rounds == len(expected.rounds)
    unsent = expected.replicas() - expected.agreed
    error = (flat(model) - expected.replicas().mean(0)).abs().max()
    assert error <= unsent.abs().max() / 127
    assert_close(optimizer_state(wrapper.optimizer), optimizer_state(expected.optimizers[0]))


@pytest.mark.parametrize("options", [SHARED, {"warm_start": 5}], ids=["shared", "warm"])
def test_one_worker_is_a_plain_loop(build, options):
    model, data = network(nn.BatchNorm1d(8)), loader(30)
    expected = copy.deepcopy(model)
    plain_loop(expected, momentum(expected), data, epochs=2)
    assert build(model, optimizer=momentum, workers=1, **options).fit(data, 2).bytes_sent == 0
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("options", "oracle"),
    [
        (
            {
                "training_mode": TrainingMode.CUSTOM,
                "trainer_factory": SymmetricTrainerContext(),
                "gradients_accumulator": EncodedGradientsAccumulator(3, 1e-3),
            },
            {"threshold": 1e-3, "band": (1e-4, 1e-2), "clipping": (5, 5)},
        ),
        ({**SHARED, "threshold_algorithm": sync.FixedThreshold(2e-3)}, {"threshold": 2e-3}),
        (
            {
                **SHARED,
                "gradients_accumulator": EncodedGradientsAccumulator(3),
                "threshold_algorithm": sync.TargetSparsity(0.05, density=0.1),
                "residual_post_processor": sync.ResidualClipping(1, 2),
            },
            {"threshold": 0.05, "band": (0.1, 0.1), "clipping": (1, 2)},
        ),
    ],
    ids=["adaptive", "fixed", "target"],
)
def test_deeplearning4js_rule_carries_over_epochs_and_fits(build, transport, options, oracle):
    model, data = unpadded(), loader(50)
    expected = rule_oracles.Deeplearning4j(model, adam, 3).configure(**oracle)
    expected.run(data).run(data).run(data)
    wrapper = build(model, optimizer=adam, workers=3, transport=transport, **options)
    weights, events = recorder(wrapper)

    wrapper.fit(data, epochs=2)
    wrapper.close()
    wrapper.fit(data)

    assert_close(weights, expected.rounds)
    assert_close([[event.density, event.threshold] for event in events], expected.figures)
    assert_close(flat(model), expected.agreed)


def test_one_bit_steps_at_the_first_batchs_rate(build, group):
    model, data = network(), loader(50)
    expected = copy.deepcopy(model)
    rates = [0.1 * 0.9**step for step in range(13)]
    rule_oracles.one_bit(expected, momentum(expected), group["workers"], data, rates)
    wrapper = build(
        model,
        optimizer=momentum,
        scheduler=lambda optimizer: StepLR(optimizer, 1, 0.9),
        gradients_accumulator=sync.OneBitAccumulator(),
        **SHARED,
        **group,
    )

    wrapper.fit(data, max_batches=6)
    wrapper.fit(data)

    torch.testing.assert_close(flat(model), flat(expected), rtol=0, atol=1e-6)
    assert wrapper.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.9**13)


@pytest.mark.parametrize("frequency", [1, 3])
def test_a_warm_start_is_adam_on_the_joined_batches_and_then_the_rule(build, group, frequency):
    model, batches, workers = network(), list(loader(50)), group["workers"]
    warm = copy.deepcopy(model)
    optimizer = adam(warm)
    plain_loop(warm, optimizer, joined(batches, workers) + joined(batches[:5], workers))
    expected = Simulation(warm, adam, workers, frequency)
    for each in expected.optimizers:
        each.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    expected.run(batches[5:], first=5)
    wrapper = build(model, optimizer=adam, warm_start=18, averaging_frequency=frequency, **group)

    wrapper.fit(batches)
    wrapper.fit(batches)

    assert_close(model.state_dict(), expected.model.state_dict())
    assert_close(optimizer_state(wrapper.optimizer), optimizer_state(expected.optimizer))


@pytest.mark.parametrize(
    ("outer", "oracle"),
    [
        (sync.OuterNesterov(), {"lr": 0.7, "momentum": 0.9, "nesterov": True}),
        (
            sync.OuterNesterov(inner_momentum=0.5),
            {"lr": 0.7, "momentum": 0.9, "nesterov": True, "inner_momentum": 0.5},
        ),
        (sync.BlockMomentum(), {"lr": 1, "momentum": 2 / 3, "nesterov": True, "reset": True}),
        (
            sync.BlockMomentum(lr=0.8, momentum=0.5, nesterov=False, reset_momentum=False),
            {"lr": 0.8, "momentum": 0.5},
        ),
        (
            sync.OuterNesterov(overlap=True),
            {"lr": 0.7, "momentum": 0.9, "nesterov": True, "overlap": True},
        ),
    ],
    ids=["diloco", "damped", "bmuf", "classic", "overlap"],
)
def test_outer_optimizers(build, transport, outer, oracle):
    model, data = network(), loader(78)
    expected = rule_oracles.Outer(model, momentum, 3, 2).configure(**oracle)
    options = {"optimizer": momentum, "averaging_frequency": 2, "workers": 3}
    wrapper = build(model, outer_optimizer=outer, transport=transport, **options)
    for epochs in (2, 1):
        wrapper.fit(data, epochs)
        for _ in range(epochs):
            expected.run(data).close()
        assert_close(flat(model), expected.agreed)


def test_block_momentum_by_hand(build):
    def step(model, batch, optimizer):
        model.weight.data += batch[0]
        return 0.0

    for nesterov, expected in ((False, 2), (True, 3)):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        outer = sync.BlockMomentum(nesterov=nesterov)
        with build(model, train_step=step, outer_optimizer=outer) as wrapper:
            wrapper.fit([[torch.ones(1)], [3 * torch.ones(1)]])
        assert model.weight.item() == expected


@pytest.mark.parametrize("overlap", [False, True])
def test_eight_bit_errors_are_fed_back_and_do_not_add_up(build, transport, overlap):
    model = nn.Linear(1000, 3, bias=False).double()
    # Most of these are below half a level, and would never arrive without feedback.
    slope = torch.rand_like(model.weight) ** 8
    expected = model.weight.detach() + 60 * slope

    def step(model, batch, optimizer):
        model.weight.data += slope
        return 0.0

    outer = sync.OuterNesterov(lr=1, momentum=0, bits=8, overlap=overlap)
    wrapper = build(model, train_step=step, outer_optimizer=outer, transport=transport)
    sent = sum(wrapper.fit([[torch.ones(1)]] * 40).bytes_sent for _ in range(3))

    assert (model.weight - expected).abs().max() < 1 / 127
    assert 60 * 2 * 3000 < sent < 60 * 2 * 3000 * 1.1


def test_outer_optimizers_average_the_inner_state_only_if_told(build):
    model, data = network(), loader(48)
    expected = Simulation(model, adam, 2, 3).run(data)
    plain = sync.OuterNesterov(lr=1, momentum=0)
    options = {"optimizer": adam, "averaging_frequency": 3, "average_updaters": True}
    wrapper = build(model, outer_optimizer=plain, **options)
    wrapper.fit(data)
    assert_close(model.state_dict(), expected.model.state_dict())
    assert_close(optimizer_state(wrapper.optimizer), optimizer_state(expected.optimizer))


@pytest.mark.sampled("threshold", [None], [1e-5, 1e-2])
@pytest.mark.parametrize("threshold", [None, 1e-5, 1e-2])
def test_sharing_converges_from_any_starting_threshold(build, threshold):
    model, data = network(dtype=torch.float32), loader(1600, 8, torch.float32)
    single = copy.deepcopy(model)
    plain_loop(single, adam(single), data, epochs=4)
    inputs, targets = data.dataset.tensors
    accumulator = threshold and EncodedGradientsAccumulator(2, threshold)

    build(model, optimizer=adam, gradients_accumulator=accumulator, **SHARED).fit(data, epochs=8)

    ours, theirs = (nn.functional.cross_entropy(m(inputs), targets) for m in (model, single))
    assert ours < 2 * theirs < 0.15


def test_replicas_jump_from_nothing_to_dense_and_back(build, transport):
    def step(model, batch, optimizer):
        model.weight.data += batch[0]
        return 0.0

    model, sizes = nn.Linear(1000, 10, bias=False), [0, 0, 1, 1, 0, 0]
    nn.init.zeros_(model.weight)
    algorithm = sync.FixedThreshold(1)
    wrapper = build(
        model, train_step=step, threshold_algorithm=algorithm, transport=transport, **SHARED
    )
    _, events = recorder(wrapper)
    wrapper.fit([[torch.tensor([size])] for size in sizes])

    assert [event.density for event in events] == [0, 1, 0]
    assert_identical(model.weight.detach(), torch.full((10, 1000), 2.0))
    assert 0 < events[1].bytes_sent - events[0].bytes_sent - 2 * 10_000 / 4 < 200
