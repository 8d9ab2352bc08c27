"""The driver's own work uses threads without changing the process's settings."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paralleltrain.compat.openmp import on_one_thread
from paralleltrain.protocol import object_store


def test_working_on_one_thread_affects_no_other_and_leaves_no_trace():
    before, seen = torch.get_num_threads(), []
    with on_one_thread():
        other = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
        other.start(), other.join()
        assert torch.get_num_threads() == 1
    assert [torch.get_num_threads()] == seen == [before]


@given(st.integers(0, 999))
def test_comparing_on_several_threads_finds_any_changed_byte(position):
    stored = torch.zeros(1000, dtype=torch.uint8).numpy()
    fresh = stored.copy()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(object_store, "_BYTES_FOR_A_THREAD", 100)
        assert object_store._same_bytes(stored, fresh.data)
        fresh[position] = 1
        assert not object_store._same_bytes(stored, fresh.data)
