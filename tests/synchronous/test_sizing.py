"""With no workers named, counts decide whether and when they take over."""

import math

import pytest
from torch import nn

from paralleltrain.config import settings
from paralleltrain.driver.synchronous import sizing
from paralleltrain.driver.synchronous.sizing import StepCost
from tests.support.helpers import listener
from tests.synchronous.cases import IN_THE_DRIVER, Case, assert_same, network

CASE = Case(lambda: network(nn.Softsign(), nn.BatchNorm1d(8)))


@pytest.fixture
def slow_steps(monkeypatch):
    """Three cores, and steps that count as a tenth of the time that workers take to start."""
    monkeypatch.setattr(settings, "usable_cores", lambda: 3)
    monkeypatch.setattr(StepCost, "seconds", lambda _, workers, *__: 0.4 / (workers or 1))


def test_a_small_job_starts_no_worker(synchronous):
    model, options, batches = CASE.made()
    wrapper = synchronous(model, **options, **IN_THE_DRIVER)
    result = wrapper.fit(batches)
    assert (wrapper.worker_pids, result.fallback, result.bytes_sent) == ([], None, 0)


def test_workers_take_over_at_a_step_that_counts_decide(synchronous, slow_steps):
    model, options, batches = CASE.made()
    sent = []
    noting = listener(on_round_end=lambda event: sent.append(event.bytes_sent))
    wrapper = synchronous(model, **options, **IN_THE_DRIVER, listeners=noting)
    assert wrapper.worker_pids == []
    result = wrapper.fit(batches)
    assert (len(wrapper.worker_pids), result.fallback, result.batches) == (3, None, 50)
    assert sent.count(0) == 1 + 5 + 10  # To count a step, to be worth a start, and during it.
    assert_same(model, CASE.plain_loop()[0])


@pytest.mark.parametrize("stop", [1, 8, 15, 20])
def test_a_resumed_run_hands_over_where_an_unbroken_one_does(
    synchronous, slow_steps, tmp_path, stop
):
    def run(directory, *limits):
        for limit in limits:
            model, options, batches = Case(lambda: network(nn.Dropout(0.3))).made(30)
            options |= IN_THE_DRIVER | {"seed": 3, "checkpoints": directory}
            with synchronous(model, **options) as wrapper:
                wrapper.fit(batches, max_batches=limit, resume=True)
        return model

    assert_same(run(tmp_path / "a", stop, 30), run(tmp_path / "b", 30), tolerance=0)


def test_a_job_that_does_not_pickle_stays_and_says_why(synchronous, slow_steps):
    model, options, batches = CASE.made()
    model.numbers = (each for each in range(3))
    wrapper = synchronous(model, **options, **IN_THE_DRIVER)
    assert "numbers" in wrapper.fit(batches).fallback
    assert wrapper.worker_pids == []
    assert_same(model, CASE.plain_loop()[0])


def test_a_step_is_counted_by_its_arithmetic(synchronous, monkeypatch):
    costs = []
    monkeypatch.setattr(StepCost, "seconds", lambda cost, *_: costs.append(cost) or math.inf)
    monkeypatch.setattr(sizing, "_LEAST_ROWS", 100)
    model, options, batches = Case().made(2)
    synchronous(model, **options, **IN_THE_DRIVER).fit(batches)
    assert (costs[0].arithmetic, costs[0].samples) == (3 * 2 * 13 * (6 * 8 + 8 * 4), 13)


def test_workers_win_by_loading_and_by_cores_but_not_on_tiny_steps():
    tiny, large = StepCost(30, 1e7, 1e5, 64, 0, 1), StepCost(600, 1e11, 1e8, 256, 0, 1)
    assert tiny.seconds(0, 16, 1e5) < tiny.seconds(16, 1, 1e5)
    assert large.seconds(0, 16, 1e6) > large.seconds(16, 1, 1e6)
    loading = tiny._replace(samples=256, loading=0.02)
    assert loading.seconds(0, 2, 1e5) > loading.seconds(2, 1, 1e5)
    for other in (loading._replace(loaders=2), loading._replace(splits_loading=False)):
        assert other.seconds(0, 2, 1e5) < other.seconds(2, 1, 1e5)
