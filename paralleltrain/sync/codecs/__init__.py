"""Updates as few bytes, and back. A decoder checks a whole message before it writes anything."""

from collections.abc import Sequence
from typing import Any

import torch

from paralleltrain.sync.codecs import portable


class MessageError(ValueError):
    """A peer's message is truncated, too long, or out of range."""


def operations_for(tensor: torch.Tensor) -> Any:
    """The compiled kernels on the CPU, and elsewhere the same functions in plain torch."""
    if not tensor.is_cpu:
        return portable
    # Imported late, as numba is slow to load.
    from paralleltrain.sync.codecs import compiled

    return compiled


def to_bytes(sections: Sequence[torch.Tensor]) -> bytes:
    """End to end. From a device, that takes one copy, and so one wait."""
    sections = [each for each in sections if each.numel()]
    if sections and not sections[0].is_cpu:
        sections = [torch.cat([each.view(-1).view(torch.uint8) for each in sections]).cpu()]
    return b"".join(each.numpy().tobytes() for each in sections)


def to_device(received: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Pageable memory has been read by the time that the copy returns."""
    return received.to(device, non_blocking=True)


def require_length(message: Any, length: int) -> None:
    if not isinstance(message, bytes) or len(message) != length:
        found = f"{len(message)} bytes" if isinstance(message, bytes) else type(message).__name__
        raise MessageError(f"A message must have {length} bytes, but is {found}.")
