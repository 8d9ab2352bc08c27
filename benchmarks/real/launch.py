"""Runs a script as a fresh process, and times it from start to exit."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import network
from benchmarks.peers import LOOPBACK
from benchmarks.real import DDP, TUNED
from paralleltrain.launch.processes import worker_environment
from paralleltrain.system.resources import usable_cores

RANKS = 2
_LIMIT_SECONDS = 900


class ScriptError(RuntimeError):
    """The message ends with the script's last output."""


def isolate() -> None:
    """torchrun listens on every interface, so this program starts again where there is only one."""
    network.isolate()
    network.open_loopback()


def job(
    name: str, contender: str, data: Path, scale: float, seed: int, **variables: str
) -> dict[str, Any]:
    arguments = ["-m", "benchmarks.real", name, contender, "--launched"]
    arguments += ["--data", str(data.resolve()), "--scale", str(scale), "--seed", str(seed)]
    if contender in (TUNED, DDP):
        variables |= {k: v for k, v in worker_environment(1).items() if k.startswith("MALLOC_")}
    if contender == DDP:
        threads = max(usable_cores() // RANKS, 1)
        variables |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": str(threads)}
        launcher = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {RANKS}"
        arguments = ["-m", "torch.distributed.run", *launcher.split(), *arguments]
    return script(arguments, data, variables, _LIMIT_SECONDS * max(scale, 1))


def script(
    arguments: Sequence[str],
    data: Path,
    variables: Mapping[str, str] | None = None,
    limit: float = _LIMIT_SECONDS,
) -> dict[str, Any]:
    """The JSON that the script prints last, with its `seconds` from start to exit."""
    environment = {**os.environ, **(variables or {}), "HF_HUB_OFFLINE": "1"}
    if environment.pop("PYTHONDONTWRITEBYTECODE", ""):
        # Packages may then lack their bytecode, and compiling torch's would dilute every ratio.
        environment["PYTHONPYCACHEPREFIX"] = str(data.resolve() / "bytecode")
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments],
            env=environment,
            cwd=Path(__file__).parents[2],
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
        # With a timeout, `wait` would poll, and be up to 50 ms late.
        watchdog = threading.Timer(limit, _end, [process])
        watchdog.start()
        try:
            process.wait()
            seconds = time.perf_counter() - began
        finally:
            watchdog.cancel()
            _end(process)
        printed, complaints = (_text_of(file) for file in (output, errors))
    lines = [line for line in printed.splitlines() if line.startswith("{")]
    if process.returncode or not lines:
        ending = f"with status {process.returncode} after {seconds:.0f} s"
        raise ScriptError(f"python {' '.join(arguments)} ended {ending}:\n{complaints[-3000:]}")
    return {"seconds": seconds, **json.loads(lines[-1])}


def _end(process: subprocess.Popen[bytes]) -> None:
    """SIGTERM comes first, because only torchrun can end its ranks."""
    for how in (signal.SIGTERM, signal.SIGKILL):
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, how)
                process.wait(10)


def _text_of(file: Any) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
