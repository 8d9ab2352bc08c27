"""FTRL and LazyAdam, and the row updates that stand in for torch's optimizers."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from paralleltrain import optim
from paralleltrain.optim.updates import ROW_UPDATES, plain_settings, update_name
from tests.support.helpers import assert_close, assert_identical


def ftrl_by_the_paper(weight, gradients, alpha, l1, l2, n):
    """Algorithm 1 of McMahan et al. (2013) for one coordinate, with beta = 0."""
    z = 0.0
    for g in gradients:
        sigma = (math.sqrt(n + g * g) - math.sqrt(n)) / alpha
        z, n = z + g - sigma * weight, n + g * g
        weight = 0.0 if abs(z) <= l1 else -(z - math.copysign(l1, z)) / (math.sqrt(n) / alpha + l2)
    return weight


@given(
    st.lists(st.floats(-3, 3).map(lambda g: round(g, 3)), min_size=1, max_size=8),
    st.sampled_from([0.0, 0.5]),
    st.sampled_from([0.0, 0.25]),
    st.sampled_from([0.0, 0.1, 1.0]),
)
def test_ftrl_follows_the_published_rule(gradients, l1, l2, start):
    weight = nn.Parameter(torch.tensor([0.3], dtype=torch.float64))
    optimizer = optim.FTRL([weight], 0.05, l1, l2, start)
    for gradient in gradients:
        weight.grad = torch.tensor([gradient], dtype=torch.float64)
        optimizer.step()
    # The paper's penalty is half of l2 * w * w.
    expected = ftrl_by_the_paper(0.3, gradients, 0.05, l1, 2 * l2, start)
    assert weight.item() == pytest.approx(expected, abs=1e-12)


def test_ftrl_sums_duplicate_ids_and_leaves_other_rows():
    table = nn.Embedding(4, 1, sparse=True).double()
    before = table.weight.detach().clone()
    optimizer = optim.FTRL(table.parameters(), lr=0.05, l1=1.5)
    table(torch.tensor([1, 1, 2])).sum().backward()
    optimizer.step()
    expected = [
        ftrl_by_the_paper(before[i].item(), [g], 0.05, 1.5, 0, 0.1) for i, g in [(1, 2), (2, 1)]
    ]
    assert table.weight[1:3, 0].tolist() == pytest.approx(expected)
    assert_identical(table.weight[[0, 3]], before[[0, 3]])


def test_ftrl_waits_while_the_rate_is_zero():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    optim.FTRL([weight], lr=0).step()
    assert weight.tolist() == [1, 1]


def _train(table, optimizer, batches):
    for ids in batches:
        optimizer.zero_grad()
        table(torch.tensor(ids)).sin().sum().backward()
        optimizer.step()
    return table.weight


def test_lazy_adam_is_adamw_on_the_rows_that_are_touched():
    table = nn.Embedding(5, 3, sparse=True).double()
    dense, twin, before = copy.deepcopy(table), copy.deepcopy(table), table.weight.detach().clone()
    dense.sparse = twin.sparse = False
    options, batches = {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.2}, [[0, 2, 2], [2, 0], [0, 2]]
    expected = _train(twin, torch.optim.AdamW(twin.parameters(), **options), batches)
    assert_close(_train(dense, optim.LazyAdam(dense.parameters(), **options), batches), expected)
    trained = _train(table, optim.LazyAdam(table.parameters(), **options), batches)
    assert_close(trained[[0, 2]], expected[[0, 2]])
    assert_identical(trained[[1, 3, 4]], before[[1, 3, 4]])


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.SparseAdam, {"eps": 1e-3}),
        (torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.3}),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_row_updates_do_what_torch_does(kind, options, maximize):
    table = nn.Embedding(3, 2, sparse=True).double()
    optimizer = kind(table.parameters(), lr=0.1, maximize=maximize, **options)
    update, settings = ROW_UPDATES[update_name(optimizer)], plain_settings(optimizer.defaults)
    rows = [table.weight.detach().clone()]
    rows += [torch.full_like(rows[0], each) for each in update.initial_values(settings).values()]
    for step in (1, 2, 3):
        update.apply(rows, rows[0].cos(), {**settings, "step": step})
    assert_close(rows[0], _train(table, optimizer, [[0, 1, 2]] * 3))


@pytest.mark.parametrize("kind", [optim.FTRL, optim.LazyAdam])
def test_state_dicts_carry_on(kind):
    table = nn.Embedding(5, 3, sparse=True)
    optimizer = kind(table.parameters(), lr=0.1)
    _train(table, optimizer, [[0, 1], [1, 2]])
    twin = copy.deepcopy(table)
    other = kind(twin.parameters())
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_identical(_train(twin, other, [[1, 4]]), _train(table, optimizer, [[1, 4]]))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.FTRL, {"l1": -1}),
        (optim.FTRL, {"lr": "0.1"}),
        (optim.LazyAdam, {"betas": 0.9}),
        (optim.LazyAdam, {"betas": (0.9, 1)}),
        (optim.LazyAdam, {"eps": 0}),
    ],
)
def test_wrong_settings_are_named(kind, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        kind(nn.Linear(1, 1).parameters(), **options)
