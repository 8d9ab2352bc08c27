"""What the direct collectives have in common: a stream of their own, and a watchdog.

A device that waits for a dead peer blocks the thread that trains, in any later call that waits for
the device. So a second thread gives signs of life in its place, and ends the wait.
"""

import contextlib
import os
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch

from paralleltrain.transport.device_collective import DeviceCollective, Hosts, Operation, Pending

#: The exit code of a worker whose device still waits for a peer after an abort. It is not to blame.
STUCK = 75
#: How long a device has to come back after an abort.
STUCK_SECONDS = 15.0
#: How long the owner has to notice a peer's death, before the collective reports it.
GRACE_SECONDS = 20.0
_WATCH_SECONDS = 0.05


class Owner(NamedTuple):
    """The worker, as a collective's watchdog sees it."""

    #: As a `Collective` calls it. It raises once the group `is_disbanded`.
    on_wait: Callable[[], None]
    #: These two are called from the watchdog's thread.
    is_disbanded: Callable[[], bool]
    beat: Callable[[], None]
    #: A call that waits longer for its peers has failed, although none of them has.
    patience_seconds: float


@dataclass(eq=False)
class _Call:
    #: Events on either side of it. There is no second while the host is in the call.
    reached: Any
    ended: Any = None
    waiting_since: float | None = None


@dataclass(eq=False)
class _OnStream(Pending):
    module: Any
    device: torch.device
    ended: Any
    #: The allocator knows nothing of the second stream, and must not reuse them before `wait`.
    tensors: tuple[torch.Tensor, ...] = field(repr=False)

    def wait(self) -> None:
        self.ended.wait(self.module.current_stream(self.device))
        self.tensors = ()


class StreamedCollective(DeviceCollective):
    """The CPU has no streams, so there each call has ended when it returns."""

    def __init__(self, hosts: Hosts, device: torch.device, owner: Owner) -> None:
        super().__init__(hosts)
        self._device, self._owner = device, owner
        self._module = torch.get_device_module(device)
        self._stream = self._new_stream()
        #: Those that may still be running, in order. Only the watchdog removes any.
        self._calls: deque[_Call] = deque()
        self._last: _Call | None = None
        self._problem: str | None = None
        self._closing = threading.Event()
        self._watchdog = threading.Thread(
            target=self._watch, name="paralleltrain-watchdog", daemon=True
        )
        self._watchdog.start()

    def raise_if_spoiled(self, seconds: float = 0.0) -> None:
        deadline = time.monotonic() + (0 if self._digest is None else seconds)
        while self._problem is None and time.monotonic() < deadline:
            time.sleep(_WATCH_SECONDS)
        if self._problem is not None:
            self._fail()

    def close(self) -> None:
        self._closing.set()
        self._watchdog.join()

    @abstractmethod
    def _run(self, operation: Operation, result: torch.Tensor, given: torch.Tensor) -> None:
        """Put the call on the current stream, which is the collective's own."""

    @abstractmethod
    def _abort(self) -> None:
        """From another thread: end the device's waits for its peers, now and for good."""

    def _has_failed(self) -> bool:
        return False

    def _new_stream(self) -> Any:
        # Ahead of the backward pass's kernels, as every peer waits for these.
        is_cpu = self._device.type == "cpu"
        return self._module.Stream() if is_cpu else self._module.Stream(self._device, priority=-1)

    def _start(self, operation: Operation, result: torch.Tensor, given: torch.Tensor) -> Pending:
        self.raise_if_spoiled()
        self._count(operation, result, given)
        self._event_on(self._module.current_stream(self._device)).wait(self._stream)
        call = self._last = _Call(self._event_on(self._stream))
        self._calls.append(call)
        try:
            with self._module.stream(self._stream):
                self._run(operation, result, given)
        finally:
            call.ended = self._event_on(self._stream)
        return _OnStream(self._module, self._device, call.ended, (result, given))

    def _finish(self) -> None:
        if self._last is not None:
            self._last.ended.synchronize()
        self._note_failure()
        self.raise_if_spoiled()

    def _event_on(self, stream: Any) -> Any:
        event = self._module.Event()
        event.record(stream)
        return event

    def _note_failure(self) -> None:
        if self._problem is None and self._has_failed():
            self._problem = "the backend has reported an error"

    def _fail(self) -> NoReturn:
        # The owner knows better what to do about a death, but may learn of it later.
        deadline = time.monotonic() + GRACE_SECONDS
        while True:
            self._owner.on_wait()
            if time.monotonic() > deadline:
                raise ConnectionError(
                    f"The device of worker {self.rank} has lost its peers: {self._problem}. "
                    "transport('zmq') exchanges through the host instead."
                )
            time.sleep(_WATCH_SECONDS / 5)

    def _watch(self) -> None:
        # After an error on the device, every call raises, and so also on the thread that trains.
        with contextlib.suppress(RuntimeError):
            self._module.set_device(self._device)
            while self._problem is None and not self._closing.wait(_WATCH_SECONDS):
                self._look()
        self._problem = self._problem or "the collective has been closed"
        self._end_waits()

    def _look(self) -> None:
        if self._owner.is_disbanded():
            self._problem = "the group has been disbanded"
        self._note_failure()
        # Until its device has reached the call, it is this worker that the others wait for.
        if (call := self._running()) is not None and call.reached.query():
            self._owner.beat()
            call.waiting_since = call.waiting_since or time.monotonic()
            if time.monotonic() - call.waiting_since > (limit := self._owner.patience_seconds):
                self._problem = f"an exchange took more than {limit:g} s"

    def _running(self) -> _Call | None:
        calls = self._calls
        while calls and calls[0].ended is not None and calls[0].ended.query():
            calls.popleft()
        return calls[0] if calls else None

    def _end_waits(self) -> None:
        # On yet another thread, as an abort can block too.
        aborting = threading.Thread(target=self._abort_quietly, daemon=True)
        aborting.start()
        deadline = time.monotonic() + STUCK_SECONDS
        with contextlib.suppress(RuntimeError):
            while aborting.is_alive() or self._running() is not None:
                if time.monotonic() > deadline:
                    os._exit(STUCK)  # Only a new process can use the device again.
                self._owner.beat()
                time.sleep(_WATCH_SECONDS / 10)

    def _abort_quietly(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._module.set_device(self._device)
            self._abort()
