"""ZeroMQ's contexts end whole."""

import signal
import threading

import zmq

from paralleltrain.transport import messaging
from tests.conftest import held_resources


def test_a_signal_during_the_end_of_a_context_is_handled_and_leaks_nothing(short_folder):
    handled, before = [], held_resources()
    usual = signal.signal(signal.SIGUSR1, lambda *_: handled.append(True))
    context = zmq.Context()
    socket = context.socket(zmq.DEALER)
    socket.connect(f"ipc://{short_folder}/nobody")
    socket.send(b"lingers")
    timer = threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    timer.start()
    try:
        messaging.destroy(context, linger=500)
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, usual)
    assert handled
    assert not [each for each in held_resources() - before if each[0] == "descriptor"]
