"""Keeping a fork that loads data from disturbing the process that has made it."""

import ctypes
import gc
import io
import os
import signal
import sys

import torch

_SET_PARENT_DEATH_SIGNAL = 1


def isolate(kept: set[int], parent: int) -> io.StringIO:
    """In the fork, which can then use only the `kept` descriptors. Gives what takes its output."""
    gc.freeze()  # The parent's garbage must not be finalized here too.
    os.setsid()
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    # An open file shares its position with the parent's. Using it now fails, and its number stays
    # taken.
    useless = os.open("/", os.O_PATH)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {*kept, useless}:
        os.dup2(useless, descriptor)
    sys.stdout = sys.stderr = output = io.StringIO()
    torch.set_num_threads(1)  # OpenMP's threads have not come along.
    return output
