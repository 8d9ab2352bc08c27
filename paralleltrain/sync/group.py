"""The workers, as a sync rule talks to them."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch

from paralleltrain.transport import wire
from paralleltrain.transport.collective import Collective


class Group:
    """Every worker must make the same calls in the same order.

    A value is bytes, a tensor, an array, a number or a string, or a tuple, list or dict of them.

    Attributes:
        rank: This worker's number, from 0.
        workers: How many there are.
        share: This worker's part of what all have just trained on. The shares sum to 1.
    """

    def __init__(self, collective: Collective, share: float) -> None:
        self._collective = collective
        self.rank = collective.rank
        self.workers = collective.size
        self.share = share

    def all_gather(self, value: Any) -> list[Any]:
        """Every worker's value, in rank order."""
        return [wire.decode(each) for each in self._collective.all_gather(wire.encode(value))]

    def all_to_all(self, values: Sequence[Any]) -> list[Any]:
        """Send `values[i]` to worker i, and return what each worker sent to this one."""
        if len(values) != self.workers:
            raise ValueError(f"all_to_all takes {self.workers} values, not {len(values)}.")
        sent = [wire.encode(each) for each in values]
        return [wire.decode(each) for each in self._collective.all_to_all(sent)]

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Replace `tensor` by its sum over the workers, with the same bits on each."""
        flat = tensor.detach().cpu().contiguous().view(-1)
        stripes = flat.tensor_split(self.workers)
        own = stripes[self.rank]
        parts = self._collective.all_to_all([wire.tensor_bytes(s).tobytes() for s in stripes])
        total, *others = (_like(own, part) for part in parts)
        for other in others:
            total += other
        totals = self._collective.all_gather(wire.tensor_bytes(total).tobytes())
        for stripe, data in zip(stripes, totals, strict=True):
            stripe.copy_(_like(stripe, data))
        if flat.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(flat.view(tensor.shape))


def is_same_everywhere(tensor: torch.Tensor, group: Group) -> bool:
    return len(set(group.all_gather(zlib.crc32(wire.tensor_bytes(tensor).data)))) == 1


def _like(stripe: torch.Tensor, data: bytes) -> torch.Tensor:
    if len(data) != stripe.nbytes:
        raise ValueError("all_reduce needs a tensor of the same size and dtype on every worker.")
    return wire.tensor_from_bytes(data, stripe.dtype, stripe.shape)
