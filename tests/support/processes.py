"""Running other Python programs, and checking that they end."""

import contextlib
import subprocess
import sys
import time

import psutil

from tests.support import ROOT


def run_python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, check=True, timeout=600, stdout=subprocess.PIPE).stdout


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_all_end(processes, folder):
    deadline = time.monotonic() + 10
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    survivors = list(filter(is_running, processes))
    for process in survivors:
        process.kill()
    assert not survivors
    assert list(folder.glob("paralleltrain*")) == []
