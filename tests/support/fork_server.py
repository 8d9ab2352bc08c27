"""Workers forked from a process that has done their imports, which take seconds each time.

They are real children of the test process, and run the real entry point.
"""

import contextlib
import ctypes
import fcntl
import gc
import json
import os
import socket
import subprocess
import sys
import threading
import time
import traceback

import psutil

from paralleltrain.launch import bootstrap, processes
from tests.support import ROOT, standin

_SET_CHILD_SUBREAPER = 36
_MOST_FDS = 200
_SECONDS = 100


def adopt_orphans(is_on):
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, int(is_on), 0, 0, 0)


class Child:
    """The part of `subprocess.Popen` that a pool uses."""

    def __init__(self, pid):
        self.pid, self.returncode = pid, None

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout):
        try:
            self.returncode = psutil.Process(self.pid).wait(timeout)
        except psutil.TimeoutExpired:
            raise subprocess.TimeoutExpired("worker", timeout) from None


class ForkServer:
    def __init__(self, is_prepared=False):
        """After `prepare`, the server can be a fork. It then ends with this process."""
        self._lock = threading.Lock()
        self._socket, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_SECONDS)
        with far_end:
            if is_prepared:
                if os.fork() == 0:
                    self._socket.close()
                    os.dup2(far_end.fileno(), 0)
                    try:
                        _serve()
                    finally:
                        os._exit(0)
                return
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", __name__],
                cwd=ROOT,
                env=processes.worker_environment(threads=1),
                stdin=far_end,
            )

    def start_worker(self, launch, inherited):
        with self._lock:
            return self._start(launch, inherited)

    def _start(self, launch, inherited):
        fds = [1, 2, *inherited]
        order = [os.getpid(), launch._asdict(), fds, processes.worker_environment(launch.threads)]
        # While this is set, the orphan of a double fork becomes this process's child.
        adopt_orphans(True)
        try:
            socket.send_fds(self._socket, [json.dumps(order).encode()], fds)
            pid = int(self._socket.recv(32))
            while psutil.Process(pid).ppid() != os.getpid():
                time.sleep(0.001)
        finally:
            adopt_orphans(False)
        return Child(pid)

    def close(self):
        self._socket.close()
        self._process.kill()
        self._process.wait()


def _save_coverage_between_loans():
    """Or a test that kills a warm worker would lose what every earlier test ran on it."""
    from paralleltrain.worker.loop import Worker

    unload = Worker._unload

    def save_and_unload(worker, command):
        sys.modules["coverage"].Coverage.current().save()
        unload(worker, command)

    Worker._unload = save_and_unload


def prepare():
    import torch._dynamo  # noqa: F401

    from paralleltrain.sync.averaging import compile_mean

    compile_mean()
    if "COVERAGE_PROCESS_CONFIG" in os.environ:
        _save_coverage_between_loans()
    gc.freeze()


def _serve():
    control = socket.socket(fileno=0)
    while (message := socket.recv_fds(control, 1 << 17, _MOST_FDS))[0]:
        if (middle := os.fork()) == 0:
            if os.fork() == 0:
                _become_worker(control, message[1], *json.loads(message[0]))
            os._exit(0)
        os.waitpid(middle, 0)
        for fd in message[1]:
            os.close(fd)


def _become_worker(control, received, caller, launch, numbers, environment):
    code = 1
    try:
        os.setsid()
        control.send(b"%d" % os.getpid())
        # Out of the way first, as a received descriptor may have a number that another needs.
        aside = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(*numbers, *received) + 1) for fd in received]
        os.dup2(os.open(os.devnull, os.O_RDONLY), control.detach())
        for fd in received:
            os.close(fd)
        for fd, number in zip(aside, numbers, strict=True):
            os.dup2(fd, number)
            os.close(fd)
        os.environ.clear()
        os.environ.update(environment)
        with contextlib.suppress(psutil.NoSuchProcess):
            while os.getppid() != caller and psutil.Process(caller):
                time.sleep(0.001)
        if launch.get("device") in standin.DEVICES:
            standin.join()
        sys.argv[1:] = [str(caller), json.dumps(launch)]
        bootstrap.main()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


if __name__ == "__main__":
    prepare()
    _serve()
