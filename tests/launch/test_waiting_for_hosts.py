"""`stop_fit` and `close` end a wait for hosts that never come."""

import logging
import threading

import pytest

from tests.support.helpers import listener, loader, network


@pytest.fixture
def once_waiting(caplog):
    """Has another thread do something when the next wait begins."""
    threads, actions, handler = [], [], logging.Handler()

    def emit(record):
        if record.msg.startswith("Waiting at") and actions:
            threads.append(threading.Thread(target=actions.pop()))
            threads[-1].start()

    handler.emit = emit
    caplog.set_level(logging.INFO, "paralleltrain")
    logging.getLogger("paralleltrain").addHandler(handler)
    yield actions.append
    logging.getLogger("paralleltrain").removeHandler(handler)
    for each in threads:
        each.join(30)


def test_a_stop_ends_the_wait_and_the_next_call_waits_again(cluster, once_waiting):
    wrapper = cluster.build(network(), 1, least=2, timeout=30)
    once_waiting(wrapper.stop_fit)
    assert wrapper.fit(loader(8)).batches == 0
    once_waiting(cluster.add)
    result = wrapper.fit(loader(8))
    assert (result.batches, result.rounds) == (2, 1)
    wrapper.close()


def test_close_ends_the_wait_of_an_evaluation(cluster, once_waiting):
    wrapper = cluster.build(network(), 1, least=2, timeout=30)
    once_waiting(wrapper.close)
    assert wrapper.evaluate(loader(8))["samples"] == 8
    assert wrapper.worker_pids == []


def test_a_stop_ends_the_wait_of_a_driver_that_has_lost_its_only_host(cluster, once_waiting):
    def leave(event):
        if len(cluster.hosts) == 1:
            cluster.hosts[0].leave()
            cluster.hosts[0].outcome()
            once_waiting(wrapper.stop_fit)

    wrapper = cluster.build(network(), 0, 1, listeners=listener(on_epoch_end=leave), timeout=30)
    assert wrapper.fit(data := loader(8), 2).batches == 2
    once_waiting(wrapper.stop_fit)
    assert wrapper.fit(data).batches == 0
    once_waiting(cluster.add)
    assert wrapper.fit(data).batches == 2
    wrapper.close()
