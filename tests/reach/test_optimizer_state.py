"""Optimizers that keep their state in another optimizer, in lists or in attributes."""

import copy

import pytest
import torch

from tests.reach.modes import both_modes
from tests.support.helpers import assert_close, loader, network
from tests.support.oracle import cross_entropy_step, plain_loop


class Lookahead(torch.optim.Optimizer):
    def __init__(self, model):
        self.inner = torch.optim.Adam(model.parameters(), lr=0.05)
        super().__init__(self.inner.param_groups, self.inner.defaults)
        self.slow, self.steps = [each.detach().clone() for each in model.parameters()], 0

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            if self.steps % 3 == 0:
                fast.copy_(slow.lerp_(fast, 0.5))

    def kept(self):
        return self.inner.state_dict()["state"], self.slow, self.steps


class Listed(torch.optim.Optimizer):
    """Two moments in a list, as Shampoo and SOAP keep their factors."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            first = {"moments": [torch.zeros_like(weight) for _ in range(2)], "step": 0}
            state = self.state[weight] = self.state[weight] or first
            for moment, decay in zip(state["moments"], (0.5, 0.9), strict=True):
                weight.sub_(moment.mul_(decay).add_(weight.grad), alpha=0.05)
            state["step"] += 1

    def kept(self):
        return self.state_dict()["state"]


class WarmingUp:
    """No subclass of Optimizer."""

    def __init__(self, model):
        self.inner, self.steps = torch.optim.Adam(model.parameters()), 0

    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def step(self):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.01 * self.steps
        self.inner.step()

    def kept(self):
        return self.inner.state_dict()["state"], self.steps, self.param_groups[0]["lr"]


@both_modes
@pytest.mark.parametrize("kind", [Lookahead, Listed, WarmingUp])
def test_it_goes_on_over_fits_and_resumes(build, mode, kind, tmp_path):
    first = network()
    wanted = copy.deepcopy(first)
    plain_loop(wanted, optimizer := kind(wanted), loader(16), 3)
    with build(
        copy.deepcopy(first), optimizer=lambda m: kind(m), checkpoints=tmp_path, **mode
    ) as wrapper:
        for epochs in (1, 2):
            assert wrapper.fit(loader(16), epochs, resume=True).fallback is None
    wrapper = build(first, optimizer=lambda m: kind(m), checkpoints=tmp_path, **mode)
    wrapper.fit(loader(16), 3, resume=True)
    assert_close(first.state_dict(), wanted.state_dict())
    assert_close(wrapper.optimizer.kept(), optimizer.kept())


def test_state_in_lists_is_averaged(build):
    """The update is linear, so each round is one step on the joined batch."""
    model = network()
    wanted = copy.deepcopy(model)
    plain_loop(wanted, optimizer := Listed(wanted), loader(32, 8), step=cross_entropy_step)
    wrapper = build(model, optimizer=Listed(model))
    wrapper.fit(loader(32, 4))
    assert_close(model.state_dict(), wanted.state_dict())
    assert_close(wrapper.optimizer.kept(), optimizer.kept())


@both_modes
def test_a_scheduler_may_belong_to_the_wrapped_optimizer(build, mode):
    def made(model):
        optimizer = Lookahead(model)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer.inner, 0.9)

    wanted = copy.deepcopy(model := network())
    optimizer, scheduler = made(wanted)
    plain_loop(wanted, optimizer, loader(16), scheduler=scheduler)
    optimizer, scheduler = made(model)
    assert (
        build(model, optimizer=optimizer, scheduler=scheduler, **mode).fit(loader(16)).fallback
        is None
    )
    assert_close(model.state_dict(), wanted.state_dict())
