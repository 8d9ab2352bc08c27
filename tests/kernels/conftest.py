"""Fixtures that send small inputs down the fast paths on any processor, and count the calls."""

import collections

import pytest

from paralleltrain import kernels
from paralleltrain.compat.dispatcher import Overrides
from paralleltrain.kernels import batch_norm, channels_last, dropout, matmul, packed_lstm


@pytest.fixture
def calls(monkeypatch):
    """How often this process has taken each fast path."""
    counts = collections.Counter()

    def count(name, owner, attribute):
        function = getattr(owner, attribute)

        def counted(*args):
            counts[name] += 1
            return function(*args)

        monkeypatch.setattr(owner, attribute, counted)

    count("matmul", matmul, "_linear")
    count("dropout", dropout, "bernoulli")
    count("lstm", packed_lstm._Padding, "run")
    count("layout", channels_last.ChannelsLast, "_call")
    count("batch norm", batch_norm, "statistics")
    return counts


@pytest.fixture
def overrides(monkeypatch):
    if not Overrides.are_possible:
        pytest.skip("before torch 2.9, no kernel is replaced")
    monkeypatch.setattr(matmul, "is_faster_than_mkl", lambda: True)
    monkeypatch.setattr(matmul, "_LEAST_WORK", 1)
    monkeypatch.setattr(kernels, "_LEAST_WEIGHT", 1)


@pytest.fixture
def small_images(monkeypatch):
    monkeypatch.setattr(channels_last, "_LEAST_WORK", 0)
    monkeypatch.setattr(batch_norm, "_LEAST_VALUES", 64)
    monkeypatch.setattr(channels_last, "has_compiled_code", lambda: False)  # Other tests' code.
