"""A worker's memory for the flat buffers, on the host or on its device."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from paralleltrain.state.layout import Bucket, flat_buffer_size
from paralleltrain.state.model_state import STRATEGY
from paralleltrain.sync.flat_buffers import Kind
from paralleltrain.system.resources import require_memory
from paralleltrain.system.shared_memory import map_block
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.tiered import on_this_host


class Memory(NamedTuple):
    """As in `FlatBuffer`: arrays on the host, tensors on a device."""

    values: Any
    rows: Any
    stage: np.ndarray


class Workspace:
    """Kept from one fit to the next.

    Args:
        device: Where flat buffers lie if they can; None keeps them all on the host.
    """

    def __init__(self, fd: int, collective: Collective, device: torch.device | None) -> None:
        self.rank = collective.rank
        self.workers = collective.size
        self.device = device
        self.fd = fd
        self.collective = collective
        self._owned_device: torch.device | None = None
        self.memory: dict[Bucket, Memory] = {}

    def place_owned(self, device: torch.device | None) -> None:
        """Say where the strategy wants the weights that it owns."""
        if device != self._owned_device:
            self._owned_device = device
            self.memory = {s: each for s, each in self.memory.items() if s.kind is not Kind.OWNED}

    def use(self, buckets: Iterable[Bucket]) -> None:
        """All workers must call this together, unless there are no buckets."""
        self.memory = {each: self.memory.get(each) or self._map(each) for each in buckets}

    def _map(self, bucket: Bucket) -> Memory:
        size = flat_buffer_size(bucket.entries)
        stage = bucket.map_stage(self.fd, self.workers)
        if bucket.owner == STRATEGY or bucket.kind is Kind.STAGED:  # They have their own memory.
            return Memory(np.empty(0, np.uint8), None, stage)
        # Where devices cannot reach each other, the host's own exchange makes fewer copies.
        is_direct = self.device is not None and self.collective.on_device.is_direct
        devices = {
            Kind.CONTINUOUS: self.device if is_direct else None,
            Kind.OWNED: self._owned_device,
            Kind.PRIVATE: self.device,
            Kind.ROWS: self.device,
        }
        device = devices.get(bucket.kind)
        if self.device and not device:  # The driver has counted on the device's memory.
            require_memory(size, "A replica that its device cannot exchange directly")
        if device or bucket.replicas is None:
            if bucket.kind is Kind.ROWS and not device:
                return Memory(np.zeros(size, np.uint8), None, stage)  # NumPy asks for huge pages.
            values = torch.zeros(size, dtype=torch.uint8, device=device or "cpu")
            return Memory(values if device else values.numpy(), None, stage)
        local = on_this_host(self.collective)
        rows: Any = map_block(self.fd, bucket.replicas)[: local.size * size].reshape(-1, size)
        rows[local.rank] = 0  # The gaps between entries count in checksums.
        return Memory(rows[local.rank], rows, stage)
