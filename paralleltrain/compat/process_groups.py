"""Process groups that torch.distributed does not know of, made with its private options."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def gloo_on_loopback(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """It has one thread, and connects at once."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1", lazy_init=False)]
    options._threads, options._timeout = 1, timeout
    try:
        return gloo(store, rank, size, options)
    finally:
        options._devices = []  # Or a traceback would keep the device's thread and socket alive.


def set_timeout(group: Any, timeout: timedelta) -> None:
    """torch 2.8 has only the private name."""
    (getattr(group, "set_timeout", None) or group._set_default_timeout)(timeout)


def abortable_nccl(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Only a communicator that does not block can be aborted while it connects."""
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout, options.config.blocking = timeout, 0
    return dist.ProcessGroupNCCL(store, rank, size, options)
