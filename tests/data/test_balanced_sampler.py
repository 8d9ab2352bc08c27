"""The sampler that evens out the lengths of sequences between workers."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paralleltrain.data import FrameBalancedSampler


@given(st.lists(st.integers(0, 99), min_size=4, max_size=90), st.integers(1, 4), st.data())
def test_the_balanced_sampler_deals_each_sequence_once(lengths, size, data):
    least, shuffle = data.draw(st.integers(1, size)), data.draw(st.booleans())
    sampler = FrameBalancedSampler(lengths, size, minimum_batch_size=least, shuffle=shuffle)
    batches, (whole, rest) = list(sampler), divmod(len(lengths), size)
    assert list(map(len, batches)) == [size] * whole + [rest] * (rest >= least)
    assert len(sampler) == len(batches)
    dealt = [index for batch in batches for index in batch]
    assert len(set(dealt) & set(range(len(lengths)))) == len(dealt)


def test_the_balanced_sampler_evens_out_neighbours_and_varies_by_epoch():
    lengths = (torch.randn(1024) * 0.6 + 4).exp().long()

    def imbalance(batches):
        frames = [int(lengths[batch].sum()) for batch in batches]
        return sum(map(max, frames[::2], frames[1::2])) / (sum(frames) / 2) - 1

    sampler = FrameBalancedSampler(lengths, 8)
    assert imbalance(sampler) < 0.02 < 0.1 < imbalance(torch.randperm(1024).split(8))
    first, second = ({frozenset(batch) for batch in sampler} for _ in range(2))
    assert not first & second
    twins = (FrameBalancedSampler(lengths, 8, generator=torch.Generator()) for _ in range(2))
    assert all(itertools.starmap(list.__eq__, zip(*twins, strict=True)))


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([3, -1], {}, "lengths must be at least 0"),
        ([3, 4], {"minimum_batch_size": 5}, "at most 4"),
        ([3, 4], {"minimum_batch_size": 3}, "make no batch"),
    ],
)
def test_the_balanced_sampler_refuses_what_gives_no_batches(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        FrameBalancedSampler(lengths, 4, **options)
