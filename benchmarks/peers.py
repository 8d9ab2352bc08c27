"""Processes for the peers, which stay warm between trials and get our workers' allocator."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.network import INTERFACE, Network
from paralleltrain.launch.processes import worker_environment

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_TRIAL_LIMIT_SECONDS = 1800


def _serve(rank: int, size: int, threads: int, store: str, pipe: Connection) -> None:
    # Accelerate reads these, though it finds the process group made.
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {name: str(value) for name, value in ranks.items()}
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    torch.set_num_threads(threads)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            pipe.send(function(*arguments))


class PeerGroup:
    """`size` processes joined by gloo: on the loopback interface, or on hosts of a `network`."""

    def __init__(self, size: int, threads: int, network: Network | None = None) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        context = multiprocessing.get_context("spawn")
        interface = LOOPBACK if network is None else INTERFACE
        store = os.path.join(self._folder.name, "store")
        with mock.patch.dict(os.environ, worker_environment(threads), GLOO_SOCKET_IFNAME=interface):
            for rank in range(size):
                ours, theirs = context.Pipe()
                arguments = (rank, size, threads, store, theirs)
                process = context.Process(target=_serve, args=arguments, daemon=True)
                with network.on_host(rank) if network else contextlib.nullcontext():
                    process.start()
                theirs.close()
                self._pipes.append(ours)
                self._processes.append(process)

    @property
    def pids(self) -> list[int]:
        return [each.pid for each in self._processes]

    def call(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Each process's result of `function(*arguments)`."""
        for pipe in self._pipes:
            pipe.send((function, arguments))
        if not all(pipe.poll(_TRIAL_LIMIT_SECONDS) for pipe in self._pipes):
            raise TimeoutError(f"The trial {arguments} did not end in {_TRIAL_LIMIT_SECONDS} s.")
        return [pipe.recv() for pipe in self._pipes]

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join(10)
        for pipe in self._pipes:
            pipe.close()
        self._folder.cleanup()
