"""A rank other than 0: it lends its workers, and waits for rank 0's announcements."""

import logging
import os
import queue
import socket
import threading
import time
import weakref

from paralleltrain.config.placement import Placement
from paralleltrain.errors import ParallelTrainError
from paralleltrain.launch.agent import Agent
from paralleltrain.transport.addresses import Address

logger = logging.getLogger("paralleltrain")

#: How long a rank tries to reach rank 0, before it leaves the rest to the engine.
_MOST_WAIT_SECONDS = 60.0
_GRACE_SECONDS = _PROBE_SECONDS = 5.0
_LEAVE_SECONDS = 30.0


class _AgentThread:
    """One Agent, on a thread, so that it answers the driver between calls too."""

    def __init__(self, address: Address, secret: bytes, placement: Placement, wait: float) -> None:
        #: Announcements in order, and last the reason why there are no more.
        self.inbox: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()
        self._agent = Agent(
            address, secret, placement, wait_seconds=wait, on_announcement=self.inbox.put
        )
        self._owner = os.getpid()
        self.thread = threading.Thread(target=self._run, name="paralleltrain-agent", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        try:
            self._agent.run()
        except Exception as error:
            self.inbox.put(error)
        else:
            self.inbox.put(
                ParallelTrainError(
                    "Rank 0 has closed its wrapper without ending this call. Its own output says "
                    "why, unless it never made the call: every rank must make the same ones."
                )
            )

    def count_unread(self) -> int:
        return sum(isinstance(self.inbox.get(), bytes) for _ in range(self.inbox.qsize()))

    def end(self, grace_seconds: float) -> None:
        """Rank 0 goes first if it will, as it may still be announcing to other ranks."""
        if os.getpid() != self._owner or threading.current_thread() is self.thread:
            return self._agent.leave()
        try:
            self.thread.join(grace_seconds)
        finally:
            self._agent.leave()
            self.thread.join(_LEAVE_SECONDS)


class Follower:
    def __init__(self, address: Address, secret: bytes, placement: Placement) -> None:
        self._address, self._secret, self._placement = address, secret, placement
        self._agent: _AgentThread | None = None

    def next_announcement(self) -> bytes:
        """This lasts as long as rank 0's call. The Agent bounds it, by noticing a silence."""
        timeout = self._placement.timeout_seconds
        wait, deadline = min(timeout, _MOST_WAIT_SECONDS), time.monotonic() + timeout
        while True:
            began = time.monotonic()
            if self._agent is None:
                self._agent = _AgentThread(self._address, self._secret, self._placement, wait)
                self._finalizer = weakref.finalize(self, self._agent.end, _GRACE_SECONDS)
            received = self._agent.inbox.get()
            if not isinstance(received, Exception):
                return received
            self.close(at_once=True)
            # A rank 0 that is late for its call gets longer than one that has gone.
            if not (began + wait <= time.monotonic() < deadline and self._is_listening()):
                raise received

    def close(self, at_once: bool) -> None:
        agent, self._agent = self._agent, None
        if agent is not None:
            self._finalizer.detach()
            # Were this rank to go first, its next call could reach a driver about to close.
            agent.end(_GRACE_SECONDS if at_once else self._placement.timeout_seconds)
            if not at_once and (unread := agent.count_unread()):
                logger.warning(
                    "Rank 0 has made %d more call(s) than this rank, whose model and results may "
                    "therefore be those of earlier ones. Make every call on every rank.",
                    unread,
                )

    def _is_listening(self) -> bool:
        try:
            socket.create_connection(self._address, _PROBE_SECONDS).close()
        except OSError:
            return False
        return True
