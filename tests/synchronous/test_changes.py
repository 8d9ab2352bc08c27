"""What the user changes between steps or between fits acts as it would in a plain loop."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from paralleltrain.driver.synchronous import state
from tests.support.helpers import listener
from tests.synchronous.cases import assert_same
from tests.synchronous.places import CASE, PLACES

STEPS, EVERY = 12, 3

# Each is a generator, which makes its next change after every few steps.


def weights(model, optimizer):
    with torch.no_grad():
        model[0].weight.mul_(0.5)
    yield
    model[0].bias.data = model[0].bias.data + 1
    model[2].running_mean.zero_()
    yield
    model[-1].weight.data.clamp_(-0.1, 0.1)
    yield


def rates(model, optimizer):
    optimizer.param_groups[0]["lr"] = 0.1
    yield
    optimizer.param_groups[0].update(betas=(0.5, 0.9), weight_decay=0.3)
    yield
    optimizer.param_groups[0]["maximize"] = True
    yield


def freezing(model, optimizer):
    model[0].requires_grad_(False)
    yield
    model[2].eval()
    yield
    model.requires_grad_(True).train()
    yield


def layers(model, optimizer):
    model[3] = nn.ELU()
    yield
    model.insert(1, nn.LayerNorm(8).double())
    optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.05})
    yield
    del model[2]
    yield


def parameter_group(model, optimizer):
    model.append(nn.PReLU().double())  # It has gradients, but no optimizer yet.
    yield
    optimizer.add_param_group({"params": model[-1].parameters(), "betas": (0.5, 0.5)})
    yield
    optimizer.param_groups[1]["lr"] = 0.2
    yield


def state_dicts(model, optimizer):
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    yield
    model.load_state_dict(saved[0])
    yield
    optimizer.load_state_dict(saved[1])
    yield


def optimizer_state(model, optimizer):
    optimizer.state[model[0].weight]["exp_avg"].zero_()
    yield
    del optimizer.state[model[0].bias]
    yield
    optimizer.state.clear()
    yield


CHANGES = [weights, rates, freezing, layers, parameter_group, state_dicts, optimizer_state]


def check(wrapper, results, change):
    model, options, batches = CASE.made(STEPS)
    optimizer = options["optimizer"](model)
    changes = change(model, optimizer)
    for step, (inputs, labels) in enumerate(batches, 1):
        model.zero_grad()
        functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        if step % EVERY == 0:
            next(changes, None)
    assert {each.fallback for each in results} == {None}
    assert_same(wrapper.model, model)
    assert_same(wrapper.optimizer, optimizer)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("place", PLACES)
def test_a_listeners_changes_between_steps(synchronous, place, change):
    model, options, batches = CASE.made(STEPS)
    wrapper = synchronous(model, **options, **PLACES[place])
    changes = change(model, wrapper.optimizer)
    wrapper.set_listeners(listener(on_round_end=lambda e: e.batches % EVERY or next(changes, None)))
    check(wrapper, [wrapper.fit(batches)], change)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("place", PLACES)
def test_the_users_changes_between_fits(synchronous, place, change):
    model, options, batches = CASE.made(STEPS)
    wrapper = synchronous(model, **options, **PLACES[place])
    changes, results = change(model, wrapper.optimizer), []
    for start in range(0, STEPS, EVERY):
        results.append(wrapper.fit(batches[start : start + EVERY]))
        next(changes, None)
    check(wrapper, results, change)


def test_an_unchanged_job_is_not_checked_again_but_a_changed_one_is(synchronous, monkeypatch):
    model, options, batches = CASE.made(3)
    wrapper, checked, usual = synchronous(model, **options), [], state.obstacle_in
    wrapper.fit(batches)
    monkeypatch.setattr(state, "obstacle_in", lambda each: checked.append(each) or usual(each))
    assert (wrapper.fit(batches).fallback, checked) == (None, [])
    next(model.parameters()).register_hook(torch.neg)
    assert "has a gradient hook" in wrapper.fit(batches).fallback
