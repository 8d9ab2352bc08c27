"""Counting the samples of a batch, cutting it into parts, and joining them again."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paralleltrain.errors import DataError
from paralleltrain.input import batches
from tests.support.helpers import assert_identical


@given(st.integers(2, 9), st.data())
def test_a_cut_batch_joins_up_again(samples, data):
    count = data.draw(st.integers(1, samples - 1))
    batch = {"x": (torch.randn(samples, 3), np.arange(samples)), "text": ["a"] * samples}
    parts = batches.split_batch(batch, count)
    joined = batches.join_outputs(parts, [count, samples - count])
    assert joined["text"] == batch["text"]
    assert_identical(joined["x"], batch["x"])


@pytest.mark.parametrize(
    ("batch", "indices", "expected"),
    [
        ((torch.zeros(4, 7), torch.zeros(4)), None, 4),
        ((torch.zeros(9, 4, 2), torch.zeros(4)), None, 4),
        ({"scale": torch.tensor(2.0), "x": torch.zeros(3, 5)}, None, 3),
        ((torch.zeros(9, 4), torch.zeros(9, 4)), 4, 4),
        ((torch.zeros(3, 7), torch.zeros(3)), 4, 3),
        (([torch.zeros(3, 8, 8)] * 2, [{}, {}]), 2, 2),
        (["a", "b"], None, 2),
    ],
)
def test_samples_are_counted_in_any_form(batch, indices, expected):
    assert batches.count_samples(batch, indices) == expected


def test_a_batch_that_cannot_be_cut_says_so():
    with pytest.raises(DataError, match="multiple of the batch size"):
        batches.split_batch((torch.zeros(9, 4, 2), torch.zeros(4)), 3)
