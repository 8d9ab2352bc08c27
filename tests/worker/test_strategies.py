"""Strategies that the library does not have, each written against `Strategy` alone."""

import copy

import pytest
import torch

from paralleltrain import CheckpointError, WorkerError, sync
from paralleltrain.state.model_state import STRATEGY
from paralleltrain.worker.strategies.averaging import Averaging
from tests.support.helpers import assert_close, assert_identical, loader, momentum, network
from tests.support.oracle import Simulation, cross_entropy_step, plain_loop

STEPS = pytest.mark.parametrize("train_step", [None, cross_entropy_step], ids=["built-in", "own"])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


class Median(Averaging):
    owns_weights = True

    def end_round(self, round):
        super().end_round(round)
        for weights in round.weights:
            weights.copy_(torch.stack(round.group.all_gather(weights)).median(0).values)


class ForgetsToOwn(Median):
    owns_weights = False


class MisnamesState(Averaging):
    def state_dict(self):
        return {"count": torch.zeros(1)}


class MakesStateLate(Averaging):
    count = None

    def end_round(self, round):
        super().end_round(round)
        self.count = torch.ones(1)

    def state_dict(self):
        return {} if self.count is None else {(STRATEGY, "count"): self.count}


class SignedGradients(Averaging):
    def after_backward(self, optimizer):
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad.sign_()


class HeavyBall(Averaging):
    """Momentum, kept as the strategy's own state."""

    buffers = ("velocity",)

    def setup(self, context, state):
        super().setup(context, state)
        self.velocities = {
            key: state.get((STRATEGY, "velocity", *key), torch.zeros_like(weight)).clone()
            for key, weight in context.weights.items()
        }

    def state_dict(self):
        return {(STRATEGY, "velocity", *key): each for key, each in self.velocities.items()}

    def optimizer_step(self, optimizer, step, closure):
        for key, weight in self.context.weights.items():
            weight.grad.copy_(self.velocities[key].mul_(0.9).add_(weight.grad))
        return step()


def test_a_strategy_can_take_the_weights_over(build, transport):
    model, batches = network(), list(loader(36))
    expected = copy.deepcopy(model)
    for start in range(0, 9, 3):
        replicas = [copy.deepcopy(expected) for _ in range(3)]
        for replica, batch in zip(replicas, batches[start : start + 3], strict=True):
            cross_entropy_step(replica, batch, sgd(replica))
        for own, *others in zip(*(m.parameters() for m in (expected, *replicas)), strict=True):
            own.data = torch.stack(others).median(0).values.detach()
    build(model, workers=3, transport=transport, training_mode=Median()).fit(batches)
    assert_close(model.state_dict(), expected.state_dict())


@STEPS
def test_a_strategy_sees_the_gradients_before_they_are_clipped(build, train_step):
    def step(model, batch, optimizer):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        for weight in model.parameters():
            weight.grad.sign_()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    model, data = network(), loader(20)
    expected = Simulation(model, sgd, 2).run(data, step=step).model
    options = {"train_step": train_step, "clip_grad_norm": 0.5}
    build(model, training_mode=SignedGradients(), **options).fit(data)
    assert_close(model.state_dict(), expected.state_dict())


@STEPS
def test_a_strategys_state_lasts_over_fits_and_restarts(build, train_step):
    model, data = network(), loader(20)
    expected = copy.deepcopy(model)
    plain_loop(expected, momentum(expected), data, epochs=3)
    wrapper = build(model, workers=1, training_mode=HeavyBall(), train_step=train_step)
    wrapper.fit(data)
    wrapper.fit(data)
    wrapper.close()
    wrapper.fit(data)
    assert_close(model.state_dict(), expected.state_dict())


def test_a_strategys_state_is_checkpointed_under_its_name(build, tmp_path):
    first, data = network(), loader(24)
    unbroken, resumed = copy.deepcopy(first), network()
    build(unbroken, training_mode=HeavyBall(), seed=1).fit(data, 2)
    build(first, training_mode=HeavyBall(), seed=1, checkpoints=tmp_path).fit(data, max_batches=3)
    with pytest.raises(CheckpointError, match=r"was HeavyBall \(keeping velocity\)"):
        build(resumed, seed=1, checkpoints=tmp_path).fit(data, 2, resume=True)
    build(resumed, training_mode=HeavyBall(), seed=1, checkpoints=tmp_path).fit(
        data, 2, resume=True
    )
    assert_identical(resumed.state_dict(), unbroken.state_dict())


def test_a_strategy_refuses_the_parts_of_a_mode(build):
    with pytest.raises(ValueError, match="outer_optimizer has no effect under Median"):
        build(network(), training_mode=Median(), outer_optimizer=sync.BlockMomentum())


@pytest.mark.parametrize(
    ("kind", "advice"),
    [(ForgetsToOwn, "owns_weights"), (MisnamesState, "STRATEGY"), (MakesStateLate, "in setup")],
)
def test_a_strategy_that_would_lose_its_work_is_told_so(build, kind, advice):
    with pytest.raises(WorkerError, match=advice):
        build(network(), training_mode=kind()).fit(loader(8))
