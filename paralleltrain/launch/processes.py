"""Starting, watching and ending child processes: workers and parameter servers."""

import contextlib
import glob
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import zmq

from paralleltrain.embeddings.access import ServerLaunch
from paralleltrain.errors import ParallelTrainError
from paralleltrain.protocol.control_block import WorkerStatus
from paralleltrain.protocol.runtime_env import search_path
from paralleltrain.system.allocator import LARGEST_KEPT_BYTES, MOST_KEPT_BYTES
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.devices.streamed import STUCK

WATCH_SECONDS = 0.1
START_SECONDS = 300.0
SEE_OUTPUT = " See its output on standard error."
WAS_STUCK = "has exited, as its device could not stop waiting for a peer"

_BOOTSTRAP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap.py")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_KILL_SECONDS = 10
# A socket's whole path must fit in about 100 bytes.
_LONGEST_FOLDER = 60


def worker_environment(threads: int, has_large_model: bool = False) -> dict[str, str]:
    defaults = {
        "MALLOC_MMAP_THRESHOLD_": str(LARGEST_KEPT_BYTES),
        "MALLOC_TRIM_THRESHOLD_": str(MOST_KEPT_BYTES),
        # The order of a set of strings must not differ between workers, or between runs.
        "PYTHONHASHSEED": "0",
        # torch's profiler would print a line at each start and stop.
        "KINETO_LOG_LEVEL": "6",
    }
    if has_large_model:
        # glibc's thread cache keeps the scraps around an aligned block, so that the block's place
        # is too small for the next gradient. Without the cache, a tiny step takes 3% longer.
        defaults["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0"
    return {**defaults, **os.environ, **dict.fromkeys(_THREAD_VARIABLES, str(threads))}


def owned_by(owner: object) -> tuple[contextlib.ExitStack, weakref.finalize]:
    """Resources that end with `owner` or with this process, and a call that ends them sooner."""
    resources, pid = contextlib.ExitStack(), os.getpid()

    def release() -> None:
        if os.getpid() == pid:  # A fork has a copy of the owner, but the children are not its own.
            resources.close()

    return resources, weakref.finalize(owner, release)


def socket_folder(resources: contextlib.ExitStack) -> str:
    """A folder that only this user can enter."""
    too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_FOLDER
    folder = tempfile.mkdtemp(prefix="paralleltrain-", dir="/tmp" if too_long else None)
    resources.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder


def pipe(resources: contextlib.ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        resources.callback(os.close, end)
    return ends


@contextlib.contextmanager
def starting(count: int, kind: str) -> Iterator[None]:
    """Explains the errors that a lack of descriptors or processes causes."""
    try:
        yield
    except (OSError, zmq.ZMQError) as error:
        raise ParallelTrainError(
            f"Could not start {count} {kind}(s): {error}. If a limit on open files or "
            f"processes is the cause, raise it with ulimit, or use fewer {kind}s."
        ) from error


def start_worker(launch: Any, inherited: Iterable[int]) -> subprocess.Popen[bytes]:
    """A fresh interpreter, for a Launch or a ServerLaunch.

    It has a session of its own, so that Ctrl-C reaches only the driver.
    """
    return subprocess.Popen(
        [sys.executable, "-u", _BOOTSTRAP, str(os.getpid()), json.dumps(launch._asdict())],
        stdin=subprocess.DEVNULL,
        env=worker_environment(launch.threads, launch.has_large_model),
        pass_fds=tuple(inherited),
        start_new_session=True,
    )


def start_server(
    interface: str | None, secret: bytes, resources: contextlib.ExitStack
) -> tuple[str | Address, subprocess.Popen[bytes]]:
    """It can be connected to at once, at the address returned, and ends with `resources`.

    Args:
        interface: Where to listen for those who have the secret; None for no TCP at all.
    """
    with starting(1, "parameter server"), contextlib.ExitStack() as inherited:
        folder, (parent_fd, _) = socket_folder(resources), pipe(resources)
        internet = socket.AF_INET6 if ":" in (interface or "") else socket.AF_INET
        listener = inherited.enter_context(socket.socket(internet if interface else socket.AF_UNIX))
        listener.bind((interface, 0) if interface else os.path.join(folder, "server"))
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        name = listener.getsockname()
        address = Address(interface, name[1]) if interface else name
        secret_out, secret_in = pipe(inherited)
        os.write(secret_in, secret)
        fds = parent_fd, listener.fileno(), secret_out
        process = start_worker(ServerLaunch(address, 1, search_path(), folder, *fds), fds)
    resources.callback(kill, [process])
    return address, process


def has_ended(process: subprocess.Popen[bytes]) -> bool:
    """If it has, whatever it started is ended too."""
    if process.returncode is None and process.poll() is not None:
        _kill_group(process)
    return process.returncode is not None


def kill(processes: Iterable[subprocess.Popen[bytes]]) -> None:
    living = [process for process in processes if process.returncode is None]
    for process in living:
        _kill_group(process)
    for process in living:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_KILL_SECONDS)


def remove_handle_counters(process: subprocess.Popen[bytes]) -> None:
    """torch counts the users of a GPU's shared memory in a file, which a killed process leaves."""
    for path in glob.glob(f"/dev/shm/torch_{process.pid}_*"):
        with contextlib.suppress(OSError):
            os.unlink(path)


def cause_of_death(process: subprocess.Popen[bytes]) -> str | None:
    """None while it lives."""
    if not has_ended(process):
        return None
    if (code := process.returncode) >= 0:
        return WAS_STUCK if code == STUCK else f"exited with code {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}"


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


@dataclass
class WorkerProcess:
    """The process that fills a slot."""

    #: Its name on the driver's socket, which no other process of the pool has had.
    identity: int
    process: subprocess.Popen[bytes]
    status: WorkerStatus
    #: Closing this ends the process, and frees what only it used.
    resources: contextlib.ExitStack
    is_replacement: bool
    ready: bool = False
    #: None while it starts, so that getting ready counts as a sign of life.
    _beats: int | None = None
    _silent_seconds: float = 0.0

    def failure(self, elapsed: float, timeout: float) -> tuple[str, str] | None:
        """Why it has failed and what to do about that, unless it is alive and working."""
        if cause := cause_of_death(self.process):
            if self.ready:
                is_killed = self.process.returncode == -signal.SIGKILL
                return cause, " That also happens when memory runs out." * is_killed
            return f"{cause} while starting", SEE_OUTPUT
        if not self.ready or self.status.is_loading:
            timeout = max(timeout, START_SECONDS)
        beats = self.status.beats if self.ready else None
        self._silent_seconds = self._silent_seconds + elapsed if beats == self._beats else 0.0
        self._beats = beats
        # An idle worker beats only every so often, which a tiny timeout must allow for.
        if self._silent_seconds <= timeout + 2 * WATCH_SECONDS:
            return None
        advice = " If one step can take that long, raise timeout(seconds)."
        return f"timed out: it was silent for more than {timeout:g} s", advice
