"""Workers step the user's weights where they lie, and the user's objects stay ordinary."""

import copy
import io

import numpy as np
import pytest
import torch

from paralleltrain.state.layout import Entry
from paralleltrain.state.shared_weights import SharedWeights, WeightLayout
from paralleltrain.sync.stepping.slices import BLOCK
from paralleltrain.system.shared_memory import Block
from tests.synchronous.cases import assert_same
from tests.synchronous.places import CASE


def test_views_that_the_user_holds_follow_the_weights(synchronous):
    model, options, batches = CASE.made()
    before = model[0].weight.detach()
    wrapper = synchronous(model, **options)
    wrapper.fit(batches[:20])
    between = model.state_dict()
    wrapper.fit(batches[20:])
    wrapper.close()
    wanted = CASE.plain_loop()[0]
    torch.testing.assert_close(before, wanted[0].weight, rtol=0, atol=1e-9)
    torch.testing.assert_close(between, wanted.state_dict(), rtol=0, atol=1e-9)
    between["0.bias"].zero_()
    assert not model[0].bias.any()


def test_copies_do_not_and_are_no_larger_than_the_model(synchronous):
    model, options, batches = CASE.made()
    files = io.BytesIO(), io.BytesIO()
    torch.save(model.state_dict(), files[0])
    wrapper = synchronous(model, **options)
    wrapper.fit(batches[:20])
    kept = copy.deepcopy(model), copy.deepcopy(wrapper.optimizer)
    torch.save(model.state_dict(), files[1])
    wrapper.fit(batches[20:])
    wanted, _, optimizer, _ = CASE.plain_loop(20)
    assert_same(kept[0], wanted)
    assert_same(kept[1], optimizer)
    assert files[0].tell() == files[1].tell()


def test_two_wrappers_and_a_plain_loop_take_turns_on_one_model(synchronous):
    model, options, batches = CASE.made()
    optimizer = options["optimizer"] = options["optimizer"](model)
    wrappers = [synchronous(model, **options, workers=count, fresh=True) for count in (2, 3)]
    for number in range(4):
        wrappers[number % 2].fit(batches[10 * number : 10 * (number + 1)])
    for wrapper in wrappers:
        wrapper.close()
    for inputs, labels in batches[40:]:
        optimizer.zero_grad()
        options["loss"](model(inputs), labels).backward()
        optimizer.step()
    assert_same(model, CASE.plain_loop()[0])


class Interrupted:
    """Kernels that stop after the second block, with only half of that block written."""

    def __init__(self, kernels, is_journal_whole):
        self.kernels, self.is_journal_whole = kernels, is_journal_whole

    def step(self, values, gradients, table, bounds, stop, mark, journal):
        before = values.copy()
        self.kernels.step(values, gradients, table, bounds, 2 * BLOCK, mark, journal)
        unwritten = slice(BLOCK + BLOCK // 2 * self.is_journal_whole, None)
        values[:, unwritten], mark[0] = before[:, unwritten], 2 * BLOCK + self.is_journal_whole


@pytest.mark.parametrize("is_journal_whole", [False, True])
def test_a_slice_that_was_left_in_mid_block_is_finished(is_journal_whole):
    weight = torch.randn(7 * BLOCK + 5, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([weight], lr=0.1)
    layout = WeightLayout(Block(0, 0), (Entry.of(("", 0, "weight"), weight),), (1,), 2, 2)
    shared = SharedWeights(layout, np.zeros(layout.size, np.uint8))
    shared.views(0)[0].copy_(weight.detach())
    shared.begin([0])
    kernels = shared.kernels
    for half in (0, 1, 0):
        parts = torch.randn(2, len(weight), dtype=torch.float64)
        for rank, part in enumerate(parts):
            shared.gradients_of(rank)[0][:] = part
        shared.plan_step(half, [optimizer], np.ones(1, bool), 0.5)
        shared.kernels = Interrupted(kernels, is_journal_whole)
        shared.step_slice(half, 0)
        shared.kernels = kernels
        for rank in (1, 0, 1, 0):
            shared.step_slice(half, rank)
        weight.grad = parts.mean(0)
        optimizer.step()
    torch.testing.assert_close(shared.views(0)[0], weight.detach(), rtol=0, atol=1e-12)
