"""Plain values, tensors and collections come back from a checkpoint as they went in."""

import collections
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from paralleltrain.serialization import tree
from tests.support.helpers import assert_identical

leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text("$/'aé") | st.binary()
keys = st.integers() | st.text("$/'a", max_size=2) | st.tuples(st.integers())
values = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner)
)


def round_trip(value):
    tensors = {}
    text = json.dumps(tree.flatten({"value": value}, tensors), allow_nan=False)
    stored = safetensors.torch.load(safetensors.torch.save(tensors)) if tensors else {}
    return tree.rebuild(json.loads(text), stored)["value"]


@given(values)
def test_any_plain_value_comes_back_the_same(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        torch.rand(2, 3, 2, 2).to(torch.bfloat16, memory_format=torch.channels_last),
        torch.rand(3, dtype=torch.complex128),
        torch.tensor(7),
        torch.empty(0, 2),
        torch.eye(3).to_sparse(),
        np.arange(6, dtype=np.uint32).reshape(2, 3).T,
        np.float64(0.1),
        collections.Counter([1, 1, 2]),
        collections.deque([1.0], 3),
        collections.defaultdict(list, {1: [2]}),
        collections.OrderedDict(b=1, a=2),
        {1},
    ],
    ids=lambda value: type(value).__name__,
)
def test_tensors_arrays_and_collections_come_back_the_same(value):
    back = round_trip(value)
    assert (type(back), repr(back)) == (type(value), repr(value))
    if isinstance(value, torch.Tensor):
        assert_identical(back, value, check_stride=not value.is_sparse)
