"""Starting parameter servers on this machine."""

import contextlib
import os
import shutil
import socket
import subprocess
from typing import NamedTuple

from paralleltrain.embeddings.access import ServerLaunch
from paralleltrain.errors import ParallelTrainError
from paralleltrain.launch import processes
from paralleltrain.launch.host import pipe
from paralleltrain.protocol.runtime_env import search_path
from paralleltrain.transport.addresses import Address


class Started(NamedTuple):
    address: str | Address
    process: subprocess.Popen[bytes]


def start_server(interface: str | None, secret: bytes, resources: contextlib.ExitStack) -> Started:
    """It can be connected to at once, and ends with `resources`.

    Args:
        interface: Where to listen for those who have the secret; None for no TCP at all.
    """
    try:
        folder = processes.make_socket_folder()
        resources.callback(shutil.rmtree, folder, ignore_errors=True)
        lifeline, _ = pipe(resources)
        with contextlib.ExitStack() as handed:
            door, address = _listen(interface, folder, handed)
            kept, given = pipe(handed)
            os.write(given, secret)
            launch = ServerLaunch(address, 1, search_path(), folder, lifeline, door, kept)
            process = processes.start_worker(launch, [lifeline, door, kept])
    except OSError as error:
        raise ParallelTrainError(
            f"Could not start a parameter server: {error}. If a limit on open files or processes "
            "is the cause, raise it with ulimit, or use fewer servers."
        ) from error
    resources.callback(processes.kill_workers, [process])
    return Started(address, process)


def _listen(
    interface: str | None, folder: str, resources: contextlib.ExitStack
) -> tuple[int, str | Address]:
    internet = socket.AF_INET6 if ":" in (interface or "") else socket.AF_INET
    door = resources.enter_context(socket.socket(internet if interface else socket.AF_UNIX))
    door.bind((interface, 0) if interface else os.path.join(folder, "server"))
    door.listen(socket.SOMAXCONN)
    door.setblocking(False)
    name = door.getsockname()
    return door.fileno(), Address(interface, name[1]) if interface else name
