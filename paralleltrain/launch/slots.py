"""A logical worker's process, and the watch on it."""

import contextlib
import signal
import subprocess
from dataclasses import dataclass

from paralleltrain.launch import processes
from paralleltrain.protocol.control_block import WorkerStatus

WATCH_SECONDS = 0.1
START_SECONDS = 300.0
SEE_OUTPUT = " See its output on standard error."


@dataclass
class WorkerProcess:
    """The process that fills a slot."""

    slot: int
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

    def fate(self, elapsed: float, timeout: float) -> tuple[str, str] | None:
        """What has become of it and what to do about that, unless it is alive and working."""
        if processes.has_ended(self.process):
            cause = processes.cause_of_death(self.process.returncode)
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
