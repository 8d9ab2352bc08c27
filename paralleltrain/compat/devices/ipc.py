"""Device memory that other processes can open. torch has only private names for that."""

from typing import Any

import torch

# Where a handle, less its device, has the name and the offset of its reference counter.
_COUNTER = 3


def can_share_memory(device: torch.device) -> bool:
    """Other accelerators name their methods after CUDA's."""
    has_events = hasattr(getattr(torch.get_device_module(device), "Event", None), "from_ipc_handle")
    return has_events and hasattr(torch.UntypedStorage, f"_share_{device.type}_")


def export_memory(memory: torch.Tensor) -> list[Any]:
    """Plain values for any number of processes, valid for as long as the caller keeps `memory`."""
    kind = memory.device.type
    _, *handle = getattr(memory.untyped_storage(), f"_share_{kind}_")()
    # torch keeps memory until each process that got it has counted it off, which a dead one never
    # does. So it is counted off here, and the others get no counter, which torch lets pass.
    getattr(torch.UntypedStorage, f"_release_ipc_counter_{kind}")(*handle[_COUNTER:][:2])
    handle[_COUNTER] += b"-none"
    return handle


def open_memory(handle: list[Any], device: torch.device) -> torch.Tensor:
    """Its bytes, mapped for `device`, so that this process needs no context on their own one."""
    storage = getattr(torch.UntypedStorage, f"_new_shared_{device.type}")(device.index, *handle)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
