"""Hosts in network namespaces of our own, joined by a bridge over links of limited rate."""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from paralleltrain.launch import processes
from paralleltrain.protocol.messages import Launch

INTERFACE = "eth0"
_UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
_OUTSIDE = "BENCHMARK_OUTER_NAMESPACES"
_TOOLS_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
_CLONE_NEWNET = 0x40000000
_SWITCH = "switch"
_PORT = 5000
_COMMAND_SECONDS = 30


def is_possible() -> bool:
    if not all(shutil.which(tool, path=_TOOLS_PATH) for tool in ("unshare", "ip", "tc")):
        return False
    probe = "ip link add v0 type veth && tc qdisc add dev v0 root tbf rate 1mbit burst 9k limit 9k"
    with contextlib.suppress(subprocess.SubprocessError):
        _run(*_UNSHARE, "sh", "-c", probe)
        return True
    return False


def isolate() -> None:
    """Start this program again in new namespaces, where it cannot touch the machine's network."""
    if not is_possible():
        raise SystemExit("This benchmark needs Linux, iproute2, and the right to `unshare --user`.")
    if not is_isolated():
        os.environ[_OUTSIDE] = " ".join(_namespaces())
        os.execvp("unshare", [*_UNSHARE, sys.executable, *sys.orig_argv[1:]])


def is_isolated() -> bool:
    outside = os.environ.get(_OUTSIDE, "").split()
    return bool(outside) and not set(_namespaces()) & set(outside)


def _namespaces() -> list[str]:
    return [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt")]


def open_loopback() -> None:
    """Call `isolate` first."""
    _run("ip", "link", "set", "lo", "up")


class Network:
    """Call `isolate` first. The hosts go with this process and its children."""

    def __init__(self, hosts: int) -> None:
        self._names = [f"host{rank}" for rank in range(hosts)]
        _run("mount", "-t", "tmpfs", "none", "/run")
        _run("ip", "netns", "attach", _SWITCH, str(os.getpid()))
        _run("ip", "link", "add", "relay", "up", "type", "bridge")
        for rank, name in enumerate(self._names):
            _run("ip", "netns", "add", name)
            _run(*f"ip link add {name} type veth peer name {INTERFACE} netns {name}".split())
            _run("ip", "link", "set", name, "master", "relay", "up")
            _run("ip", "-n", name, "address", "add", f"{address_of(rank)}/16", "dev", INTERFACE)
            for device in ("lo", INTERFACE):
                _run("ip", "-n", name, "link", "set", device, "up")

    def limit(self, megabits: int | None) -> None:
        """What each host may send per second. A millisecond's worth may leave at once."""
        queue = "pfifo"
        if megabits is not None:
            queue = f"tbf rate {megabits}mbit burst {max(125 * megabits, 3000)} limit 64m"
        for name in self._names:
            _run(*f"tc -n {name} qdisc replace dev {INTERFACE} root {queue}".split())

    def plug(self, rank: int, is_in: bool) -> None:
        """Unplugged, a host's packets vanish, and no one is told."""
        bridge = "master relay" if is_in else "nomaster"
        _run(*f"ip -n {_SWITCH} link set {self._names[rank]} {bridge}".split())

    def bytes_sent(self) -> int:
        """By all hosts so far, with the headers of TCP, IP and Ethernet."""
        shown = (_run("ip", "-n", n, "-j", "-s", "link", "show", INTERFACE) for n in self._names)
        return sum(json.loads(each)[0]["stats64"]["tx"]["bytes"] for each in shown)

    @contextlib.contextmanager
    def on_host(self, rank: int) -> Iterator[None]:
        """Processes that this thread starts meanwhile run on that host."""
        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path("/run/netns", self._names[rank]).open() as host,
        ):
            _enter(host.fileno())
            try:
                yield
            finally:
                _enter(home.fileno())

    @contextlib.contextmanager
    def agents(self, address: str, key: Path) -> Iterator[list[subprocess.Popen[bytes]]]:
        """Each host but the first offers a worker of one thread to the driver at the address."""
        command = [sys.executable, "-m", "paralleltrain", "worker", address, "--key-file", str(key)]
        command += ["--devices", "cpu", "--threads-per-worker", "1"]
        with contextlib.ExitStack() as stack:
            agents = []
            for rank in range(1, len(self._names)):
                with self.on_host(rank):
                    agents.append(stack.enter_context(subprocess.Popen(command)))
                stack.callback(agents[-1].kill)
            yield agents

    def placing_workers(self) -> contextlib.AbstractContextManager[object]:
        """Wrappers built meanwhile have a worker on each host, and their ZeroMQ runs over TCP."""
        start_worker = processes.start_worker
        endpoints = [f"tcp://{address_of(rank)}:{_PORT}" for rank in range(len(self._names))]

        def start_on_host(launch: Launch, inherited: list[int]) -> subprocess.Popen[bytes]:
            with self.on_host(launch.slot):
                return start_worker(launch._replace(endpoints=endpoints), inherited)

        return mock.patch.object(processes, "start_worker", start_on_host)


def address_of(rank: int) -> str:
    return f"10.0.{rank}.1"


def _enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "Could not enter a network namespace")


def _run(*command: str) -> str:
    environment = {**os.environ, "PATH": _TOOLS_PATH}
    return subprocess.check_output(command, text=True, env=environment, timeout=_COMMAND_SECONDS)
