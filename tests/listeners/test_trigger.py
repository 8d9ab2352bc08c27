"""The "every n" rule that listeners, checkpoints and the estimator's hooks share."""

import time

from paralleltrain.listeners.trigger import Trigger


def test_fires_at_the_first_count_past_each_multiple_without_drifting():
    trigger = Trigger(batches=10)
    assert [count for count in range(4, 45, 4) if trigger.fires(count)] == [12, 20, 32, 40]


def test_a_resumed_run_waits_for_the_next_multiple():
    trigger = Trigger(samples=100, epochs=3)
    trigger.restart(samples=200, epochs=4)
    assert not trigger.is_due(batches=10**9, samples=299, epochs=5)
    assert trigger.is_due(samples=300)
    assert trigger.is_due(epochs=6)


def test_seconds_count_from_the_last_firing(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: now)
    now, fired = 0, []
    trigger = Trigger(seconds=5)
    for now in range(3, 20, 3):
        if trigger.fires():
            fired.append(now)
    assert fired == [6, 12, 18]
