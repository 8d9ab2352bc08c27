"""Copies between the host and an accelerator that do not make the host wait for it."""

import functools
from typing import Any

import torch


@functools.cache
def has_streams(device: torch.device) -> bool:
    """Whether it has streams, events and pinned memory. Any other device's copies block."""
    if device.type in ("cpu", "meta", "mps"):
        return False
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def mark(device: torch.device) -> Any:
    """An event that follows all that is on the device's current stream."""
    return torch.accelerator.current_stream(device).record_event()


def wait_for(event: Any) -> None:
    if not event.query():
        event.synchronize()


def pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """torch reuses the memory only once the transfers that read it have ended."""
    pinned = torch.empty_like(tensor, device="cpu", pin_memory=True)
    return pinned.copy_(tensor, non_blocking=True)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A host tensor's copy, made on a stream of its own while earlier kernels still run."""
    current = torch.accelerator.current_stream(device)
    side = _side_stream(current.device)
    is_borrowed = tensor.is_pinned()
    source = tensor if is_borrowed else pinned_copy(tensor)
    with torch.accelerator.device_index(current.device_index):
        torch.accelerator.set_stream(side)
        try:
            # From the side stream's own pool, as queued kernels may still use a block of the other.
            moved = source.to(device, non_blocking=True)
        finally:
            torch.accelerator.set_stream(current)
    current.wait_event(copied := side.record_event())
    moved.record_stream(current)
    if is_borrowed:  # Its owner may fill it again. The copy is behind no kernel, so this is brief.
        wait_for(copied)
    return moved


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)
