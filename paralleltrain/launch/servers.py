"""Starting parameter servers on this machine."""

import contextlib
import os
import socket
import subprocess

from paralleltrain.embeddings.access import ServerLaunch
from paralleltrain.launch import processes
from paralleltrain.protocol.runtime_env import search_path
from paralleltrain.transport.addresses import Address


def start_server(
    interface: str | None, secret: bytes, resources: contextlib.ExitStack
) -> tuple[str | Address, subprocess.Popen[bytes]]:
    """It can be connected to at once, at the address returned, and ends with `resources`.

    Args:
        interface: Where to listen for those who have the secret; None for no TCP at all.
    """
    with processes.starting(1, "parameter server"), contextlib.ExitStack() as inherited:
        folder, (lifeline, _) = processes.socket_folder(resources), processes.pipe(resources)
        internet = socket.AF_INET6 if ":" in (interface or "") else socket.AF_INET
        listener = inherited.enter_context(socket.socket(internet if interface else socket.AF_UNIX))
        listener.bind((interface, 0) if interface else os.path.join(folder, "server"))
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        name = listener.getsockname()
        address = Address(interface, name[1]) if interface else name
        secret_out, secret_in = processes.pipe(inherited)
        os.write(secret_in, secret)
        fds = lifeline, listener.fileno(), secret_out
        process = processes.start_worker(ServerLaunch(address, 1, search_path(), folder, *fds), fds)
    resources.callback(processes.kill, [process])
    return address, process
