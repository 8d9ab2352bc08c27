"""Running other Python programs, and checking that they end."""

import contextlib
import os
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import ROOT

# The engines listen on every interface, and their processes must end with the test.
ISOLATED = "unshare --net --pid --fork --kill-child --mount-proc"


def run_python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, check=True, timeout=600, stdout=subprocess.PIPE).stdout


def run_isolated(script, folder, as_root=False):
    """`as_root` is for daemons that change their groups, which a user namespace forbids."""
    unshare = ISOLATED + " --user --map-root-user" * (not as_root)

    def run(command):
        variables = {
            "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
            "PYTHON": sys.executable,
            "FOLDER": str(folder),
            "RAY_TMPDIR": str(folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # At Ray's 15, its actors starve on a busy machine.
        }
        return subprocess.run(
            ["env", *unshare.split(), "sh", "-ec", f"ip link set lo up; {command}"],
            env=os.environ | variables,
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=280,
        )

    if run("true").returncode:
        pytest.skip(f"needs iproute2 and the right to run `{unshare}`")
    done = run(script)
    assert done.returncode == 0, done.stdout + done.stderr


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
