"""Starting and ending the operating system's processes for workers."""

import contextlib
import glob
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from typing import Any

_BOOTSTRAP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap.py")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_KILL_SECONDS = 10
# A socket's whole path must fit in about 100 bytes.
_LONGEST_FOLDER = 60


def worker_environment(threads: int) -> dict[str, str]:
    defaults = {
        # Left alone, glibc unmaps each step's gradients and faults them in again for the next.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
        # The order of a set of strings must not differ between workers, or between runs.
        "PYTHONHASHSEED": "0",
        # torch's profiler would print a line at each start and stop.
        "KINETO_LOG_LEVEL": "6",
    }
    return {**defaults, **os.environ, **dict.fromkeys(_THREAD_VARIABLES, str(threads))}


def make_socket_folder() -> str:
    """A folder that only this user can enter."""
    too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_FOLDER
    return tempfile.mkdtemp(prefix="paralleltrain-", dir="/tmp" if too_long else None)


def start_worker(launch: Any, inherited: Iterable[int]) -> subprocess.Popen[bytes]:
    """A fresh interpreter, for a Launch or a ServerLaunch.

    It has a session of its own, so that Ctrl-C reaches only the driver.
    """
    return subprocess.Popen(
        [sys.executable, "-u", _BOOTSTRAP, str(os.getpid()), json.dumps(launch._asdict())],
        stdin=subprocess.DEVNULL,
        env=worker_environment(launch.threads),
        pass_fds=tuple(inherited),
        start_new_session=True,
    )


def has_ended(process: subprocess.Popen[bytes]) -> bool:
    """If it has, whatever it started is ended too."""
    if process.returncode is None and process.poll() is not None:
        _kill_group(process)
    return process.returncode is not None


def kill_workers(processes: Iterable[subprocess.Popen[bytes]]) -> None:
    living = [process for process in processes if process.returncode is None]
    for process in living:
        _kill_group(process)
    for process in living:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_KILL_SECONDS)


def drain(pipe: int) -> None:
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    while poller.poll(0):
        os.read(pipe, 4096)


def remove_handle_counters(process: subprocess.Popen[bytes]) -> None:
    """torch counts the users of a GPU's shared memory in a file, which a killed process leaves."""
    for path in glob.glob(f"/dev/shm/torch_{process.pid}_*"):
        with contextlib.suppress(OSError):
            os.unlink(path)


def cause_of_death(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}"


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
