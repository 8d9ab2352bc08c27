"""One worker is a plain loop, and several average their rounds as the manual defines."""

import copy

import pytest
import torch
from torch import nn

from paralleltrain import StepResult
from tests.support.helpers import (
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    momentum,
    network,
    optimizer_state,
    samples,
)
from tests.support.oracle import Simulation, cross_entropy_step, plain_loop


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("make_optimizer", [adam, momentum])
@pytest.mark.parametrize("frequency", [1, 4])
def test_one_worker_gives_the_bits_of_a_plain_loop(build, transport, make_optimizer, frequency):
    def shuffled():
        generator = torch.Generator().manual_seed(7)
        return loader(43, 8, torch.float32, shuffle=True, generator=generator)

    model = network(nn.BatchNorm1d(8), dtype=torch.float32)
    expected = copy.deepcopy(model)
    expected_optimizer = make_optimizer(expected)
    plain_loop(expected, expected_optimizer, shuffled(), epochs=3)

    wrapper = build(
        model,
        optimizer=make_optimizer,
        workers=1,
        transport=transport,
        averaging_frequency=frequency,
    )
    result = wrapper.fit(shuffled(), epochs=3)

    assert_identical(model.state_dict(), expected.state_dict())
    assert_identical(optimizer_state(wrapper.optimizer), optimizer_state(expected_optimizer))
    assert (result.samples, result.batches, result.bytes_sent) == (129, 18, 0)


@pytest.mark.parametrize("average_updaters", [True, False])
@pytest.mark.parametrize("frequency", [1, 3])
def test_training_matches_the_simulation(build, group, frequency, average_updaters):
    model, data = network(nn.BatchNorm1d(8)), loader(50)
    model[0].bias = None  # Its gradient is rounding noise, which Adam would magnify.
    expected = Simulation(model, adam, group["workers"], frequency, average_updaters)
    expected.run(data).run(data)

    wrapper = build(
        model,
        optimizer=adam,
        averaging_frequency=frequency,
        average_updaters=average_updaters,
        **group,
    )
    result = wrapper.fit(data, epochs=2)

    assert_close(model.state_dict(), expected.model.state_dict())
    assert_close(optimizer_state(wrapper.optimizer), optimizer_state(expected.optimizer))
    assert result.rounds == len(expected.rounds) - 1


def test_a_round_of_plain_sgd_is_one_step_on_the_joined_batch(build, group):
    sizes = [8, 2, 5][: group["workers"]]
    inputs, targets = samples(sum(sizes))
    model = network()
    expected = copy.deepcopy(model)
    (loss,) = plain_loop(expected, torch.optim.SGD(expected.parameters(), 0.1), [(inputs, targets)])

    batches = list(zip(inputs.split(sizes), targets.split(sizes), strict=True))
    result = build(model, **group).fit(batches)

    assert_close(model.state_dict(), expected.state_dict())
    assert result.loss == pytest.approx(loss)


def unmasked(batch):
    return (batch[1] != -100).sum()


def weighted_step(model, batch, optimizer):
    return StepResult(cross_entropy_step(model, batch, optimizer), weight=unmasked(batch))


@pytest.mark.parametrize("options", [{"batch_weight": unmasked}, {"train_step": weighted_step}])
@pytest.mark.parametrize("kept", [3, 0])
def test_batches_can_be_weighted_by_their_tokens(build, options, kept):
    inputs, targets = samples(60)
    targets[30 + kept :] = -100
    model = network()
    expected = copy.deepcopy(model)
    (loss,) = plain_loop(expected, torch.optim.SGD(expected.parameters(), 0.1), [(inputs, targets)])

    result = build(model, **options).fit(
        list(zip(inputs.split(30), targets.split(30), strict=True))
    )

    assert_close(model.state_dict(), expected.state_dict())
    assert (result.samples, result.loss) == (60, pytest.approx(loss))


def test_rounds_count_steps_not_parameter_groups(build, group):
    def three_groups(model):
        first, second, *rest = model.parameters()
        groups = [
            {"params": [first]},
            {"params": [second], "lr": 0.3},
            {"params": rest, "lr": 0.01},
        ]
        return torch.optim.SGD(groups, lr=0.1, momentum=0.5)

    model, data, seen = network(), loader(4 * 9 * group["workers"]), []
    expected = Simulation(model, three_groups, group["workers"], frequency=3).run(data)
    watcher = listener(on_round_end=lambda e: seen.append(copy.deepcopy(e.model.state_dict())))

    wrapper = build(
        model, optimizer=three_groups, averaging_frequency=3, listeners=watcher, **group
    )

    assert wrapper.fit(data).rounds == 3
    assert_close(seen, expected.rounds[1:])


@pytest.mark.parametrize("count", [1, 7])
def test_idle_workers_do_not_dilute_the_average(build, transport, count):
    model, batches = network(), list(loader(4 * count))
    expected = Simulation(model, adam, workers=3).run(batches)

    wrapper = build(model, optimizer=adam, workers=3, transport=transport)
    result = wrapper.fit(batch for batch in batches)

    assert result.batches == count
    assert_close(model.state_dict(), expected.model.state_dict())
    assert_close(optimizer_state(wrapper.optimizer), optimizer_state(expected.optimizer))


def test_a_limit_ends_a_round_and_the_next_fit_keeps_the_turn(build, group):
    model, data = network(), loader(60)
    batches = list(data)
    expected = Simulation(model, momentum, group["workers"], 2, average_updaters=False)
    expected.run(batches[:5]).run(batches[5:], first=5)

    wrapper = build(
        model, optimizer=momentum, averaging_frequency=2, average_updaters=False, **group
    )
    wrapper.fit(data, max_batches=5)
    wrapper.fit(data)

    assert_close(model.state_dict(), expected.model.state_dict())


def test_two_optimizers_step_in_turn_or_as_the_train_step_says(build):
    def both(model):
        return {"body": momentum(model[0]), "head": adam(model[2])}

    def own_step(model, batch, optimizers):
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizers["body"].step()
        optimizers["head"].step()
        return StepResult(loss, metrics={"twice": 2 * loss})

    original, data = network(), loader(24)
    expected = copy.deepcopy(original)
    plain_loop(expected, both(expected), data, step=own_step)

    for step in (None, own_step):
        model = copy.deepcopy(original)
        with build(model, optimizer=both, train_step=step, workers=1) as wrapper:
            (epoch,) = wrapper.fit(data).history
        assert_close(model.state_dict(), expected.state_dict())
    assert epoch["twice"] == pytest.approx(2 * epoch["loss"])


def test_bytes_sent_are_those_of_a_ring_all_reduce(build, group):
    model = nn.Linear(5, 4096).double()
    state_bytes = sum(parameter.nbytes for parameter in model.parameters())
    result = build(model, **group).fit(loader(24 * group["workers"]))

    ring = result.rounds * 2 * (group["workers"] - 1) * state_bytes
    assert ring <= result.bytes_sent <= 1.01 * ring
