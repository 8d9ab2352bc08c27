"""Device tensors by way of the host's collective: it blocks, but serves every group."""

from collections.abc import Sequence

import torch

from paralleltrain.serialization.tensors import tensor_bytes, tensor_from_bytes
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.device_collective import (
    DONE,
    DeviceCollective,
    Operation,
    Pending,
    add_up,
    describe,
)
from paralleltrain.transport.tiered import TieredCollective

# Bounds the copies in host memory.
_BLOCK_BYTES = 1 << 25
# Up to here, one trip with all the values is quicker than two with parts of them.
_SMALL_BYTES = 1 << 14


class StagedCollective(DeviceCollective):
    """Each call has ended when it returns."""

    def __init__(self, collective: Collective) -> None:
        super().__init__(collective)
        self._collective = collective
        self.is_direct = self.size == 1

    def confirm(self) -> None:
        """A call that does not end well raises."""

    def _start(self, operation: Operation, result: torch.Tensor, given: torch.Tensor) -> Pending:
        self._meet(describe(operation, given))
        length = _BLOCK_BYTES // given.element_size()
        if operation is Operation.ALL_REDUCE:
            for block in given.split(length):
                block.copy_(self._sum(block.cpu()))
            return DONE
        results = result.view(1 if operation is Operation.REDUCE_SCATTER else self.size, -1)
        givens = given.view(1 if operation is Operation.ALL_GATHER else self.size, -1)
        width = max(length // self.size, 1)
        for out, block in zip(results.split(width, 1), givens.split(width, 1), strict=True):
            on_host = list(block.cpu())
            if operation is Operation.REDUCE_SCATTER:
                out.copy_(_own_sum(self._collective, on_host))
            elif operation is Operation.ALL_GATHER:
                out.copy_(torch.stack(_gather(self._collective, on_host[0])))
            else:
                out.copy_(torch.stack(_scatter(self._collective, on_host)))
        return DONE

    def _sum(self, values: torch.Tensor) -> torch.Tensor:
        if values.nbytes <= _SMALL_BYTES:
            return _total(_gather(self._collective, values))
        own = _own_sum(self._collective, values.tensor_split(self.size))
        return torch.cat(_gather(self._collective, own))


def _own_sum(collective: Collective, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """The sum of the parts that all workers have for this one."""
    if not isinstance(collective, TieredCollective):
        return _total(_scatter(collective, parts))
    # Each host sums its own workers' first, so that the network carries one copy.
    local, nothing = collective.local, parts[0][:0]
    stripe = _own_sum(local, torch.cat(tuple(parts)).tensor_split(local.size))
    stripes = _scatter(local, [stripe, *[nothing] * (local.size - 1)])
    sums: Sequence[torch.Tensor] = [nothing] * local.size
    if collective.between is not None:
        lengths = [[len(parts[rank]) for rank in host] for host in collective.hosts]
        by_host = torch.cat(stripes).split(list(map(sum, lengths)))
        sums = _own_sum(collective.between, by_host).split(lengths[collective.host])
    return _scatter(local, sums)[0]


def _total(rows: list[torch.Tensor]) -> torch.Tensor:
    if len(rows) > 1:
        add_up(rows, rows[0])
    return rows[0]


def _gather(collective: Collective, own: torch.Tensor) -> list[torch.Tensor]:
    return _tensors(collective.all_gather(tensor_bytes(own).tobytes()), own.dtype)


def _scatter(collective: Collective, parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    payloads = [tensor_bytes(each).tobytes() for each in parts]
    return _tensors(collective.all_to_all(payloads), parts[0].dtype)


def _tensors(payloads: list[bytes], dtype: torch.dtype) -> list[torch.Tensor]:
    return [tensor_from_bytes(each, dtype, len(each) // dtype.itemsize) for each in payloads]
