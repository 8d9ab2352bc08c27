"""A worker's or server's entry point. It is run as a file, to watch the driver from the start."""

import fcntl
import gc
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
from typing import Any

# A cluster may signal every process of the job, and the worker may outlive that to save.
_WATCH = 'trap "" HUP INT TERM USR1 USR2; read -r _; rm -rf -- "$1"; kill -s KILL 0'


def _die_with_driver(launch: dict[str, Any], driver: int) -> None:
    poller = select.poll()
    poller.register(launch["parent_fd"], select.POLLIN)
    # A fork of the driver may keep the pipe open, so the parent's id is watched as well.
    while not poller.poll(500) and os.getppid() == driver:
        pass
    shutil.rmtree(launch["folder"], ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _set_death_signal(parent_fd: int, sending: int = signal.SIGKILL) -> None:
    """Unlike a thread, this also ends a worker that is stopped, or stuck holding the GIL."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(parent_fd, fcntl.F_SETSIG, sending)
        fcntl.fcntl(parent_fd, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(parent_fd, fcntl.F_SETFL, fcntl.fcntl(parent_fd, fcntl.F_GETFL) | os.O_ASYNC)


def _start_watchdog(launch: dict[str, Any]) -> subprocess.Popen[bytes] | None:
    """Where the kernel cannot. The shell is in this process's group, and so ends with it."""
    if hasattr(fcntl, "F_SETSIG"):
        return None
    command, null = ["/bin/sh", "-c", _WATCH, "sh", launch["folder"]], subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=launch["parent_fd"], stdout=null, stderr=null, env={"PATH": os.defpath}
    )


def main() -> None:
    driver, launch = int(sys.argv[1]), json.loads(sys.argv[2])
    del sys.argv[1:]
    threading.Thread(target=_die_with_driver, args=(launch, driver), daemon=True).start()
    _watcher = _start_watchdog(launch)  # Popen warns if it is dropped while its process runs.
    sys.path[:] = launch["search_path"]
    # Collecting takes a sixth of the imports' time, and finds nothing. Worker turns it on again.
    gc.disable()

    if "listener" in launch:
        from paralleltrain.embeddings.access import ServerLaunch
        from paralleltrain.embeddings.server import Server

        # The thread must remove its socket's name, so the kernel only wakes one that is stopped.
        _set_death_signal(launch["parent_fd"], signal.SIGCONT)
        return Server(ServerLaunch(**launch)).serve()
    from paralleltrain.launch.nesting import mark_as_worker
    from paralleltrain.protocol.messages import Launch
    from paralleltrain.worker.loop import Worker

    mark_as_worker()
    Worker(Launch(**launch)).serve(on_connected=lambda: _set_death_signal(launch["parent_fd"]))


if __name__ == "__main__":
    main()
