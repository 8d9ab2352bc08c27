"""The compiled kernels against torch, bit for bit."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paralleltrain.sync import momentum
from paralleltrain.sync.averaging import mean_of
from paralleltrain.sync.mean import weighted_mean
from tests.helpers import assert_identical, optimizer_state

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
WEIGHTS = st.lists(st.integers(0, 64), min_size=1, max_size=5).filter(any)


def as_array(tensor):
    return (tensor.view(torch.int16) if tensor.itemsize == 2 else tensor).numpy()


@given(
    st.sampled_from(DTYPES), WEIGHTS, st.integers(0, 700), st.integers(0, 40), st.integers(0, 99)
)
def test_the_mean_kernel_equals_its_oracle(dtype, counts, length, start, seed):
    generator = torch.Generator().manual_seed(seed)
    weights = [count / sum(counts) for count in counts]
    rows = torch.randn(len(counts), start + length + 3, generator=generator).to(dtype)
    rows[:, ::3] = rows[0, ::3].clone()
    rows[torch.tensor(counts) == 0] = float("nan")
    before, columns = rows.clone(), slice(start, start + length)
    expected = weighted_mean(before[:, columns], weights)
    out = torch.empty(length + seed % 2, dtype=dtype)[seed % 2 :]

    mean_of(weights, dtype)(as_array(rows), start, start + length, as_array(out))

    before[:, columns] = expected
    assert_identical(out, expected)
    assert_identical(rows, before, equal_nan=True)


@given(st.sampled_from(DTYPES), WEIGHTS, st.integers(0, 99))
def test_the_oracle_is_a_weighted_mean_that_keeps_equal_values(dtype, counts, seed):
    rows = torch.randn(len(counts), 50, generator=torch.Generator().manual_seed(seed)).to(dtype)
    weights = [count / sum(counts) for count in counts]
    exact = torch.from_numpy(np.average(rows.double().numpy(), 0, counts))
    torch.testing.assert_close(weighted_mean(rows, weights), exact.to(dtype))
    assert_identical(weighted_mean(rows[:1].expand_as(rows), weights), rows[0])


@pytest.mark.usefixtures("one_thread")
@given(
    st.floats(0, 1),
    st.sampled_from([0, 0.5, 0.9]),
    st.sampled_from([{}, {"dampening": 0.3}, {"nesterov": True}, {"maximize": True}]),
    st.sampled_from([0, 0.01]),
    st.integers(0, 200),
)
def test_the_fastest_step_gives_the_bits_of_sgd(rate, inertia, options, decay, length):
    torch.manual_seed(length)
    shapes = [(length,), (2, 3, 4, 5), (3,)]
    ours = [torch.randn(shape) for shape in shapes]
    ours[1] = ours[1].contiguous(memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    settings = {
        "lr": rate,
        "momentum": inertia,
        "weight_decay": decay,
        **(options if inertia else {}),
    }
    optimizer, expected = torch.optim.SGD(ours, **settings), torch.optim.SGD(theirs, **settings)
    step = momentum.fastest_step(optimizer)
    for number in range(4):
        for index, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
            mine.grad = None if index == number == 2 else torch.randn_like(mine)
            other.grad = copy.deepcopy(mine.grad)
        step()
        expected.step()
    assert_identical(ours, theirs)
    assert_identical(optimizer_state(optimizer), optimizer_state(expected))


@pytest.mark.usefixtures("one_thread")
def test_an_optimizers_hooks_still_run():
    parameter, calls = torch.zeros(3), []
    parameter.grad = torch.ones(3)
    optimizer = torch.optim.SGD([parameter], momentum=0.9)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    step = momentum.fastest_step(optimizer)
    step(), step()
    assert len(calls) == 2
