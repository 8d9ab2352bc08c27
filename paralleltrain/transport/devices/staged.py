"""Device tensors by way of the host's collective: it blocks, but serves every group."""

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
            if operation is Operation.ALL_GATHER:
                rows = self._gather(block[0].cpu())
            else:
                rows = self._scatter(list(block.cpu()))
            if operation is Operation.REDUCE_SCATTER:
                add_up(rows, rows[0])
                out.copy_(rows[0])
            else:
                out.copy_(torch.stack(rows))
        return DONE

    def _sum(self, values: torch.Tensor) -> torch.Tensor:
        if values.nbytes <= _SMALL_BYTES:
            rows = self._gather(values)
            add_up(rows, rows[0])
            return rows[0]
        rows = self._scatter(list(values.tensor_split(self.size)))
        add_up(rows, rows[0])
        return torch.cat(self._gather(rows[0]))

    def _gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        return _tensors(self._collective.all_gather(tensor_bytes(own).tobytes()), own.dtype)

    def _scatter(self, parts: list[torch.Tensor]) -> list[torch.Tensor]:
        payloads = [tensor_bytes(each).tobytes() for each in parts]
        return _tensors(self._collective.all_to_all(payloads), parts[0].dtype)


def _tensors(payloads: list[bytes], dtype: torch.dtype) -> list[torch.Tensor]:
    return [tensor_from_bytes(each, dtype, len(each) // dtype.itemsize) for each in payloads]
