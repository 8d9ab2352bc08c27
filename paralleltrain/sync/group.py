"""The workers, as a sync rule talks to them."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch

from paralleltrain.serialization import wire
from paralleltrain.serialization.tensors import tensor_bytes, tensor_from_bytes
from paralleltrain.transport.collective import Collective

# Each payload ends with the kind of call that sent it.
_GATHER, _SCATTER, _REDUCE, _FINISH = b"g", b"s", b"r", b"f"


class Group:
    """The workers, as a rule talks to them. Each must make the same calls in the same order.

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
        received = self._collective.all_gather(wire.encode(value) + _GATHER)
        return list(map(wire.decode, _bodies(received, _GATHER)))

    def all_to_all(self, values: Sequence[Any]) -> list[Any]:
        """Send `values[i]` to worker i, and return what each worker sent to this one."""
        if len(values) != self.workers:
            raise ValueError(f"all_to_all takes {self.workers} values, not {len(values)}.")
        received = self._collective.all_to_all([wire.encode(each) + _SCATTER for each in values])
        return list(map(wire.decode, _bodies(received, _SCATTER)))

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Replace `tensor` by its sum over the workers, with the same bits on each."""
        is_direct = not tensor.is_cpu and self._collective.on_device.is_direct
        flat = (tensor.detach() if is_direct else tensor.detach().cpu()).contiguous().view(-1)
        if is_direct:
            self._collective.on_device.all_reduce(flat).wait()
        else:
            self._sum_on_host(flat)
        if flat.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(flat.view(tensor.shape))

    def _sum_on_host(self, flat: torch.Tensor) -> None:
        stripes = flat.tensor_split(self.workers)
        own = stripes[self.rank]
        parts = _bodies(self._collective.all_to_all(list(map(_for_reduction, stripes))), _REDUCE)
        total, *others = (_like(own, part) for part in parts)
        for other in others:
            total += other
        totals = _bodies(self._collective.all_gather(_for_reduction(total)), _REDUCE)
        for stripe, data in zip(stripes, totals, strict=True):
            stripe.copy_(_like(stripe, data))


def broadcast(tensor: torch.Tensor, root: int, group: Group) -> None:
    group.all_reduce(tensor if group.rank == root else tensor.zero_())


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor_bytes(tensor).data)


def is_same_everywhere(tensor: torch.Tensor, group: Group) -> bool:
    return len(set(group.all_gather(checksum(tensor)))) == 1


def confirm_calls_match(collective: Collective) -> None:
    """A worker that has made a call too many meets this one, instead of waiting for ever."""
    _bodies(collective.all_gather(_FINISH), _FINISH)


def _bodies(payloads: Sequence[bytes], call: bytes) -> list[memoryview]:
    if not all(each.endswith(call) for each in payloads):
        raise ValueError(
            "The workers' sync rules made different calls on their Group. Each must make the same "
            "ones in the same order, whatever its rank, share or data."
        )
    return [memoryview(each)[:-1] for each in payloads]


def _for_reduction(stripe: torch.Tensor) -> bytes:
    return b"".join([tensor_bytes(stripe).data, _REDUCE])


def _like(stripe: torch.Tensor, data: memoryview) -> torch.Tensor:
    if len(data) != stripe.nbytes:
        raise ValueError("all_reduce needs a tensor of the same size and dtype on every worker.")
    return tensor_from_bytes(data, stripe.dtype, stripe.shape)
