"""Copying many tensors between a device and the host, without a wait for each."""

from collections import deque
from collections.abc import Callable, Sequence

import torch

from paralleltrain.compat.tensor_internals import copy_each
from paralleltrain.system.shared_memory import ALIGNMENT, round_up

_CHUNK_BYTES = 1 << 24
# Smaller tensors are joined on the device, as each transfer takes microseconds however small.
_SMALL_BYTES = 1 << 14

_Pairs = list[tuple[torch.Tensor, torch.Tensor]]


class Downloads:
    """To the host, through two pinned chunks. One is emptied while the device fills the other.

    A source is read in the current stream's order, so later work on that stream may overwrite it.
    """

    def __init__(self, on_progress: Callable[[], None] = lambda: None) -> None:
        self._on_progress = on_progress
        self._chunk: torch.Tensor | None = None
        self._used = 0
        self._waiting: _Pairs = []
        self._filled: deque[tuple[torch.Event, torch.Tensor, _Pairs]] = deque()
        self._free: list[torch.Tensor] = []
        self._joined: list[tuple[list[torch.Tensor], torch.Tensor]] = []

    def add(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """`target` has no gaps, and has its values after `finish`."""
        source = source.detach()
        if source.is_cpu or not source.numel():
            target.copy_(source)
            return
        self._device = source.device
        form = source.shape, source.stride(), source.dtype
        if form != (target.shape, target.stride(), target.dtype) or source.is_conj():
            source = torch.empty_like(target, device=source.device).copy_(source)
        sources, targets = _bytes(source), _bytes(target)
        while len(sources):
            if self._chunk is None:
                self._chunk, self._used = self._free_chunk(), 0
            count = min(len(sources), _CHUNK_BYTES - self._used)
            pinned = self._chunk[self._used : self._used + count]
            self._waiting.append((targets[:count], pinned.copy_(sources[:count], True)))
            sources, targets = sources[count:], targets[count:]
            self._used = round_up(self._used + count, ALIGNMENT)
            if self._used == _CHUNK_BYTES:
                self._seal()

    def add_joined(self, targets: list[torch.Tensor], source: torch.Tensor) -> None:
        """`source` holds the values of all of them, end to end."""
        self._joined.append((targets, torch.empty_like(source, device="cpu")))
        self.add(self._joined[-1][1], source)

    def finish(self) -> None:
        self._seal()
        while self._filled:
            self._empty_oldest()
        while self._joined:
            targets, joined = self._joined.pop()
            copy_each(targets, _split_like(joined, targets))

    def _seal(self) -> None:
        if self._chunk is not None:
            event = torch.Event(self._device)
            event.record(torch.accelerator.current_stream(self._device.index))
            self._filled.append((event, self._chunk, self._waiting))
            self._chunk, self._waiting = None, []

    def _free_chunk(self) -> torch.Tensor:
        if len(self._filled) > 1:
            self._empty_oldest()
        if self._free:
            return self._free.pop()
        return torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)

    def _empty_oldest(self) -> None:
        event, chunk, pairs = self._filled.popleft()
        event.synchronize()
        for target, pinned in pairs:
            target.copy_(pinned)
        self._free.append(chunk)
        self._on_progress()


@torch.no_grad()
def copy_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], downloads: Downloads) -> None:
    """Give each target its source's values. Those on the host have them after `finish`."""
    groups: dict[tuple[torch.device, torch.device, torch.dtype], _Pairs] = {}
    for target, source in pairs:
        if source.is_cpu == target.is_cpu or source.nbytes < _SMALL_BYTES:
            groups.setdefault((target.device, source.device, source.dtype), []).append(
                (target, source)
            )
        elif target.is_cpu:
            downloads.add(target, source)
        else:
            target.copy_(source)
    for (to, origin, _), members in groups.items():
        targets, sources = [each for each, _ in members], [each for _, each in members]
        if to == origin:
            copy_each(targets, sources)
        elif to.type == "cpu":
            downloads.add_joined(targets, torch.cat([each.reshape(-1) for each in sources]))
        else:
            # torch keeps pinned memory from other uses until the copy has read it.
            joined = torch.cat([each.reshape(-1) for each in sources]).pin_memory()
            copy_each(targets, _split_like(joined.to(to, non_blocking=True), targets))


def _split_like(joined: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = joined.split([each.numel() for each in tensors])
    return [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
