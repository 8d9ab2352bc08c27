"""A worker's memory for the arenas, on the host or on its device."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from paralleltrain.engine.layout import Segment, arena_size
from paralleltrain.engine.state import RULE
from paralleltrain.sync.arenas import Kind
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.memory import map_block
from paralleltrain.transport.peers import share_rows
from paralleltrain.transport.tiered import on_this_host


class Memory(NamedTuple):
    """As in `Arena`: arrays on the host, tensors on a device."""

    values: Any
    rows: Any
    stage: np.ndarray


class Workspace:
    """Kept from one fit to the next.

    Args:
        device: Where arenas lie if they can; None keeps them all on the host.
    """

    def __init__(self, fd: int, collective: Collective, device: torch.device | None) -> None:
        self.rank = collective.rank
        self.workers = collective.size
        self.device = device
        self._fd = fd
        self._collective = collective
        self._rule_device: torch.device | None = None
        self.memory: dict[Segment, Memory] = {}

    def place_ruled(self, device: torch.device | None) -> None:
        """Say where the sync rule wants its parameters."""
        if device != self._rule_device:
            self._rule_device = device
            self.memory = {s: each for s, each in self.memory.items() if s.kind is not Kind.RULED}

    def use(self, segments: Iterable[Segment]) -> None:
        """All workers must call this together, unless there are no segments."""
        self.memory = {each: self.memory.get(each) or self._map(each) for each in segments}

    def _map(self, segment: Segment) -> Memory:
        size = arena_size(segment.entries)
        stage = segment.map_stage(self._fd, self.workers)
        if segment.owner == RULE:  # The rule has its own memory.
            return Memory(np.empty(0, np.uint8), None, stage)
        if segment.replicas is None:
            devices = {
                Kind.RULED: self._rule_device,
                Kind.PRIVATE: self.device,
                Kind.ROWS: self.device,
            }
            device = devices.get(segment.kind)
            if segment.kind is Kind.ROWS and not device:
                return Memory(np.zeros(size, np.uint8), None, stage)  # NumPy asks for huge pages.
            values = torch.zeros(size, dtype=torch.uint8, device=device or "cpu")
            return Memory(values if device else values.numpy(), None, stage)
        local = on_this_host(self._collective)
        rows: Any = map_block(self._fd, segment.replicas)[: local.size * size].reshape(-1, size)
        if self.device and segment.kind is Kind.CONTINUOUS and local is self._collective:
            rows = share_rows(rows, self.device, local) or rows
        return Memory(rows[local.rank], rows, stage)
