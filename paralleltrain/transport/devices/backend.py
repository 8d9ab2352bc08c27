"""Device tensors over torch.distributed: NCCL between GPUs, and gloo on the CPU.

The process group is private, and leaves torch.distributed uninitialised for users' code.
"""

import contextlib
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from paralleltrain.compat.process_groups import ProcessGroup
from paralleltrain.serialization import wire
from paralleltrain.transport.device_collective import Hosts, Operation
from paralleltrain.transport.devices.streamed import Owner, StreamedCollective

CONNECT_SECONDS = 180.0
# The watchdog bounds the waits.
_FOREVER = timedelta(days=365)
_RELAY_SECONDS = 0.005


class BackendCollective(StreamedCollective):
    """All workers make it together. It raises ConnectionError on all if any cannot connect.

    Args:
        device: NCCL needs each worker to have a GPU of its own.
        is_local: All workers are on this machine, and always will be.
    """

    def __init__(self, hosts: Hosts, device: torch.device, owner: Owner, is_local: bool) -> None:
        # Never in a local variable, where a traceback would keep its threads and sockets alive.
        self._group: Any = _Joining(hosts, device, is_local).result()
        super().__init__(hosts, device, owner)

    def close(self) -> None:
        super().close()
        self._group = None

    def _run(self, operation: Operation, result: torch.Tensor, given: torch.Tensor) -> None:
        try:
            return _start_on(self._group, operation, result, given)
        except RuntimeError as error:
            self._problem = self._problem or str(error)
        if self._last is not None:  # The device waits for nothing while the owner decides.
            self._last.ended = self._event_on(self._stream)
        self._fail()

    def _abort(self) -> None:
        self._group.abort()

    def _has_failed(self) -> bool:
        return self._group.has_failed()


def _start_on(
    group: ProcessGroup, operation: Operation, result: torch.Tensor, given: torch.Tensor
) -> None:
    """It makes the current stream wait for the backend's."""
    if operation is Operation.ALL_REDUCE:
        group.all_reduce(result).wait()
    else:
        getattr(group, operation.name.lower())(result, given).wait()


class _Joining:
    """Connects on a second thread, as backends block, while this one relays their store's keys.

    So there is no store to reach, and none that must outlive the meeting.
    """

    def __init__(self, hosts: Hosts, device: torch.device, is_local: bool) -> None:
        self._hosts, self._store = hosts, _RelayedStore()
        self._group: Any = None
        self._is_connected, self._problem = False, ""
        # If a peer dies meanwhile, nothing interrupts it, and it is left to its timeout.
        self._thread = threading.Thread(
            target=self._connect, args=(device, is_local), name="paralleltrain-connect", daemon=True
        )

    def result(self) -> ProcessGroup:
        self._thread.start()
        try:
            self._relay()
        except BaseException:
            self._store.cancel()
            if self._group is not None:
                threading.Thread(target=self._give_up, daemon=True).start()
            raise
        self._thread.join()
        self._store.cancel()
        return self._group

    def _relay(self) -> None:
        for _ in range(int(2 * CONNECT_SECONDS / _RELAY_SECONDS)):
            own = wire.encode([self._is_connected, self._problem, self._store.take_news()])
            states = list(map(wire.decode, self._hosts.all_gather(own)))
            for rank, (_, problem, news) in enumerate(states):
                if problem:
                    raise ConnectionError(f"worker {rank} could not connect: {problem}")
                self._store.learn(news)
            if all(is_connected for is_connected, _, _ in states):
                return
            self._store.wait_for_news(_RELAY_SECONDS)
        raise ConnectionError("the workers took too long to connect")

    def _connect(self, device: torch.device, is_local: bool) -> None:
        place = self._hosts.rank, self._hosts.size
        timeouts = timedelta(seconds=CONNECT_SECONDS), _FOREVER
        try:
            torch.get_device_module(device).set_device(device)
            self._group = ProcessGroup(device, self._store, place, timeouts, is_local)
            self._try_out(device)
            self._is_connected = True
        except Exception as error:
            self._problem = str(error) or type(error).__name__
        if self._store.is_cancelled:
            self._give_up()

    def _try_out(self, device: torch.device) -> None:
        """NCCL connects on first use. A broken link between GPUs shows here too."""
        rank, size = self._hosts.rank, self._hosts.size
        module = torch.get_device_module(device)
        # Not on the default stream, which a dead peer would hold up for good.
        with module.stream(None if device.type == "cpu" else module.Stream(device)):
            sent = torch.full((size,), float(rank), device=device)
            received = torch.zeros_like(sent)
            _start_on(self._group, Operation.ALL_TO_ALL, received, sent)
            _start_on(self._group, Operation.ALL_REDUCE, received, received)
            if received.tolist() != [float(peer * size) for peer in range(size)]:
                raise RuntimeError("a first exchange gave wrong values")

    def _give_up(self) -> None:
        with contextlib.suppress(RuntimeError):
            if self._group is not None:
                self._group.abort()


class _RelayedStore(dist.Store):
    """One worker's copy of the keys that all have set. Backends only set, wait and get."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}
        self._news: list[tuple[str, bytes]] = []
        self._changed = threading.Condition()
        self.is_cancelled = False

    def take_news(self) -> list[tuple[str, bytes]]:
        with self._changed:
            news, self._news = self._news, []
        return news

    def wait_for_news(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._news, seconds)

    def learn(self, news: list[tuple[str, bytes]]) -> None:
        with self._changed:
            self._values.update(news)
            self._changed.notify_all()

    def cancel(self) -> None:
        """Nothing more will arrive."""
        with self._changed:
            self.is_cancelled = True
            self._changed.notify_all()

    def set(self, key: str, value: Any) -> None:
        with self._changed:
            self._news.append((key, value.encode() if isinstance(value, str) else bytes(value)))
            self.learn(self._news[-1:])

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.check(keys) or self.is_cancelled)
        if not self.check(keys):
            raise RuntimeError("the group has been given up")
