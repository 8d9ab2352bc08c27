"""Process groups that torch.distributed does not know of, made with its private options."""

import contextlib
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_UNUSED_TAG = 1
# Left to itself, torch ends a process whose peer has died, and polls the store while it lives.
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    # After an error, torch's watchdog sleeps for four times this, with a lock that calls need.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
    # An overflow in fp16 is no error.
    "TORCH_NCCL_NAN_CHECK": "0",
}
_NCCL_DEFAULTS = {
    # Sums in an NVLink switch may differ from run to run.
    "NCCL_NVLS_ENABLE": "0",
    # torch cannot abort NCCL while that connects, so it must not put that off until a step.
    "NCCL_RUNTIME_CONNECT": "0",
}


def gloo_on_loopback(
    store: dist.Store, rank: int, size: int, connect_timeout: timedelta, timeout: timedelta
) -> Any:
    """It has one thread, and connects at once."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1", lazy_init=False)]
    # In torch 2.8 a group keeps the timeout that it connects with, so that must be the long one.
    is_adjustable = hasattr(gloo, "set_timeout")
    options._threads, options._timeout = 1, connect_timeout if is_adjustable else timeout
    try:
        group = gloo(store, rank, size, options)
    finally:
        options._devices = []  # Or a traceback would keep the device's thread and socket alive.
    if is_adjustable:
        group.set_timeout(timeout)
    return group


def abort_gloo(group: Any) -> None:
    """gloo ignores `abort`. But a receive that times out closes every connection."""
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            nothing = [torch.empty(1, device="cpu")]
            group.recv(nothing, peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def backend_for(device: torch.device) -> str | None:
    """The name of the one that torch would choose, if this build has it."""
    if not dist.is_available():
        return None
    name = dist.Backend.default_device_backend_map.get(device.type)
    if name == "nccl":
        return name if dist.is_nccl_available() else None
    if name == "gloo":
        return name if dist.is_gloo_available() and device.type == "cpu" else None
    plugin = dist.Backend._plugins.get((name or "").upper())
    return name if plugin and not plugin.extended_api and name != "fake" else None


class ProcessGroup:
    """The device's backend. Each call starts on flat tensors, and returns torch's `Work`.

    Args:
        is_local: All ranks are on this machine, and always will be.
    """

    def __init__(
        self,
        device: torch.device,
        store: dist.Store,
        place: tuple[int, int],
        timeouts: tuple[timedelta, timedelta],
        is_local: bool,
    ) -> None:
        self._name, (connect_timeout, self._timeout) = backend_for(device) or "", timeouts
        # A store that is written in Python lives only as long as Python refers to it.
        self._store = store
        self._backend: Any
        if self._name == "gloo":
            self._backend = gloo_on_loopback(store, *place, *timeouts)
        elif self._name == "nccl":
            self._backend = _nccl(store, *place, connect_timeout, self._timeout, is_local)
        else:
            create = dist.Backend._plugins[self._name.upper()].creator_fn
            self._backend = create(store, *place, self._timeout)

    def reduce_scatter(self, share: torch.Tensor, whole: torch.Tensor) -> Any:
        options = self._timed(dist.ReduceScatterOptions())
        return self._backend._reduce_scatter_base(share, whole, options)

    def all_gather(self, whole: torch.Tensor, share: torch.Tensor) -> Any:
        options = self._timed(torch._C._distributed_c10d.AllgatherOptions())
        return self._backend._allgather_base(whole, share, options)

    def all_reduce(self, values: torch.Tensor) -> Any:
        return self._backend.allreduce([values], self._timed(dist.AllreduceOptions()))

    def all_to_all(self, received: torch.Tensor, sent: torch.Tensor) -> Any:
        options = self._timed(dist.AllToAllOptions())
        return self._backend.alltoall_base(received, sent, [], [], options)

    def has_failed(self) -> bool:
        """NCCL finds its errors in the background."""
        return self._name == "nccl" and self._backend.get_error().name != "SUCCESS"

    def abort(self) -> None:
        """From any thread: end the calls that are under way."""
        if self._name == "gloo":
            abort_gloo(self._backend)
        else:
            self._backend.abort()

    def _timed(self, options: Any) -> Any:
        options.timeout = self._timeout
        return options


def _nccl(
    store: dist.Store,
    rank: int,
    size: int,
    connect_timeout: timedelta,
    timeout: timedelta,
    is_local: bool,
) -> Any:
    """Only a communicator that does not block can be aborted safely, or give up connecting."""
    defaults = _NCCL_DEFAULTS | ({"NCCL_SOCKET_IFNAME": "lo"} if is_local else {})
    defaults["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = str(int(connect_timeout.total_seconds()))
    os.environ.update({**defaults, **os.environ, **_NCCL_SETTINGS})
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout, options.config.blocking = timeout, 0
    options.is_high_priority_stream = True
    return dist.ProcessGroupNCCL(store, rank, size, options)
