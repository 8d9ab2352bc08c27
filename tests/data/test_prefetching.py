"""Reading batches ahead on a thread."""

import itertools
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paralleltrain import DataError, ParallelTrainError
from paralleltrain.data import AsyncDataSetIterator
from paralleltrain.input import prefetcher
from tests.support.helpers import assert_identical, loader, network

WAIT_SECONDS = 30


def prefetch_threads():
    return [each for each in threading.enumerate() if each.name == "paralleltrain-async-data"]


@settings(max_examples=20)
@given(st.lists(st.none() | st.integers(), max_size=20), st.integers(1, 5))
def test_every_pass_gives_the_batches_in_order(batches, queue_size):
    data = AsyncDataSetIterator(batches, queue_size)
    assert (len(data), list(data)) == (len(batches), batches)
    assert list(zip(data, data, strict=True)) == list(zip(batches, batches, strict=True))
    assert not prefetch_threads()


def test_reading_runs_ahead_by_the_queue_size_and_ends_with_its_pass():
    read, is_full = [], threading.Event()

    def source():
        for number in itertools.count():
            read.append(threading.current_thread())
            if number == 3:
                is_full.set()
            yield number

    data = AsyncDataSetIterator(source(), queue_size=3)
    for _ in data:
        assert is_full.wait(WAIT_SECONDS)
        break
    assert not prefetch_threads()
    assert read == [read[0]] * 4
    assert read[0] is not threading.current_thread()
    with pytest.raises(TypeError):
        len(data)
    with pytest.raises(TypeError, match="only once"):
        data.reset()
    with pytest.raises(DataError, match="only one pass"):
        next(iter(data))


@pytest.mark.parametrize("error", [KeyError, SystemExit])
def test_an_error_follows_the_batches_before_it_with_its_own_traceback(error):
    def failing_source():
        yield 1
        raise error("broken")

    batches = iter(AsyncDataSetIterator(failing_source()))
    assert next(batches) == 1
    with pytest.raises(error, match="broken") as caught:
        next(batches)
    assert traceback.extract_tb(caught.tb)[-1].name == "failing_source"
    assert list(batches) == []


@pytest.mark.parametrize("cause", ["broken", "shut down"])
def test_a_blocked_reader_is_released(cause, monkeypatch):
    monkeypatch.setattr(prefetcher, "_PAUSE_SECONDS", 0.01)
    has_begun, may_fail = threading.Event(), threading.Event()

    def source():
        has_begun.set()
        may_fail.wait(WAIT_SECONDS)
        raise RuntimeError("broken")
        yield

    data = AsyncDataSetIterator(source())
    with ThreadPoolExecutor(1) as threads:
        reader = threads.submit(next, iter(data))
        assert has_begun.wait(WAIT_SECONDS)
        (may_fail.set if cause == "broken" else data.shutdown)()
        assert cause in str(reader.exception(WAIT_SECONDS))
    may_fail.set()


def test_reset_starts_again_and_shutdown_is_final():
    with AsyncDataSetIterator(range(100), 2) as data:
        batches = iter(data)
        assert [next(batches), next(batches)] == [0, 1]
        data.reset()
        assert not prefetch_threads()
        assert [next(batches), next(batches)] == [0, 1]
    assert not prefetch_threads()
    data.shutdown()
    for use in (data.reset, data.__iter__, batches.__next__):
        with pytest.raises(ParallelTrainError, match="shut down"):
            use()


def test_prefetching_a_shuffling_loader_leaves_a_seeded_fit_as_it_was(build):
    weights = []
    for wrap in (lambda data: data, AsyncDataSetIterator):
        torch.manual_seed(0)
        model = network()
        generator = torch.get_rng_state()
        with build(model, seed=5) as wrapper:
            wrapper.fit(wrap(loader(40, shuffle=True)), epochs=3)
        assert torch.equal(torch.get_rng_state(), generator)
        weights.append(model.state_dict())
    assert_identical(*weights)
