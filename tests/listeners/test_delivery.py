"""The thread between a fit and a tracker, with a tracker that fails when it is told to."""

import logging
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paralleltrain import ParallelTrainError
from paralleltrain.listeners.trackers import delivery
from paralleltrain.listeners.trackers.delivery import Delivery, Ending, Point, Run


class Recording(Run):
    """Each call takes the next of `errors`, and raises it unless it is None."""

    def __init__(self, errors=()):
        self.errors, self.calls, self.may_answer = iter(errors), [], threading.Event()
        self.may_answer.set()

    def note(self, *calls):
        self.may_answer.wait()
        if error := next(self.errors, None):
            raise error
        self.calls += calls

    def open(self):
        self.note("open")

    def send(self, points):
        self.note(*(each.batches for each in points))

    def close(self, ending):
        self.note(ending)

    def may_pass(self, error):
        return isinstance(error, OSError)


@pytest.fixture(autouse=True, scope="module")
def _short_pauses():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delivery, "PAUSE_SECONDS", 1e-4)
        yield


def deliver(run, steps, ending=Ending.FINISHED, seconds=60, earlier=None):
    made = Delivery("Tracker", run, earlier)
    made.begin(seconds)
    for step in steps:
        made.add(Point({"loss": 1.0}, step, 0.0))
    made.end(ending, seconds)
    return made


@given(st.lists(st.sampled_from([None, OSError]), max_size=6), st.integers(0, 500))
def test_each_point_arrives_once_and_in_order_whichever_calls_fail(errors, count):
    deliver(run := Recording(errors), range(count), Ending.FAILED)
    assert run.calls == ["open", *range(count), Ending.FAILED]


def test_a_silent_server_holds_up_no_fit_and_gets_the_latest_points(monkeypatch, caplog):
    monkeypatch.setattr(delivery, "MOST_WAITING", 2)
    run = Recording()
    run.may_answer.clear()
    first = deliver(run, [1, 2, 3], seconds=0.01)
    assert run.calls == []
    assert "3 record(s) are unsent" in caplog.text
    run.may_answer.set()
    deliver(run, [4], earlier=first)
    assert run.calls == ["open", 2, 3, Ending.FINISHED, "open", 4, Ending.FINISHED]
    assert "has lost 1 record(s)" in caplog.text


def test_a_refusal_is_raised_at_the_start_and_only_logged_later(caplog):
    run = Recording([ValueError("No entry at https://me:hunter2@tracker, hunter2")])
    run.address = "https://me:hunter2@tracker"
    with pytest.raises(ParallelTrainError, match=r"No entry at https://\*\*\*@tracker, \*\*\*$"):
        deliver(run, [1])
    assert run.calls == [Ending.FAILED]
    with caplog.at_level(logging.WARNING):
        deliver(run := Recording([None, ValueError("Bad name")]), [1])
    assert run.calls == ["open", Ending.FINISHED]
    assert "refused: ValueError: Bad name" in caplog.text
