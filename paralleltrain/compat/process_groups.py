"""Process groups that torch.distributed does not know of, made with its private options."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist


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


def abortable_nccl(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Only a communicator that does not block can be aborted while it connects."""
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout, options.config.blocking = timeout, 0
    return dist.ProcessGroupNCCL(store, rank, size, options)
