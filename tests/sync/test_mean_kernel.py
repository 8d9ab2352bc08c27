"""The compiled kernel for averaging against torch, bit for bit."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from paralleltrain.sync.averaging import mean_of
from paralleltrain.sync.mean import weighted_mean
from tests.support.helpers import assert_identical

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

    given = as_array(rows) if seed % 3 else list(as_array(rows))
    mean_of(weights, dtype)(given, start, start + length, as_array(out))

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
