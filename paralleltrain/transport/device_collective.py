"""The interface through which workers exchange tensors that lie on their devices."""

import enum
import struct
import zlib
from abc import ABC, abstractmethod
from typing import Protocol

import torch

from paralleltrain.errors import NotSplitError

_CALL = struct.Struct("<BqB")
# It ends the messages on the host, where no other exchange's tag is the same.
_TAG = b"\xd0"


class Operation(enum.IntEnum):
    REDUCE_SCATTER = 0
    ALL_GATHER = 1
    ALL_REDUCE = 2
    ALL_TO_ALL = 3


class Pending:
    """A call that may still be running. This one is not."""

    def wait(self) -> None:
        """Make the current stream wait for the call. Only with CPU tensors does the host wait."""


DONE = Pending()


class Hosts(Protocol):
    """The same workers' `Collective`."""

    rank: int
    size: int
    bytes_sent: int

    def all_gather(self, payload: bytes) -> list[bytes]: ...


class DeviceCollective(ABC):
    """Asynchronous calls on contiguous tensors, which give every worker the same bits.

    A call follows what is on the current stream, and its tensors must be left alone until `wait`.
    All workers make the same calls in the same order, also among those on their `Collective`.

    A call that a peer's death cuts short leaves arbitrary values, and does not raise. So nothing
    that depends on a call may be committed before `confirm`.
    """

    #: Data goes from device to device, and the host never waits for a device.
    is_direct = True

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self.rank, self.size = hosts.rank, hosts.size
        #: Of the calls since the last `confirm`; None if there have been none.
        self._digest: int | None = None

    def reduce_scatter(self, share: torch.Tensor, whole: torch.Tensor) -> Pending:
        """Sum this worker's part of every worker's `whole` into `share`, which may be that part."""
        _check(whole, share, self.size)
        return self._call(Operation.REDUCE_SCATTER, share, whole)

    def all_gather(self, whole: torch.Tensor, share: torch.Tensor) -> Pending:
        """Fill `whole` with every worker's `share`, which may be its own part of that."""
        _check(whole, share, self.size)
        return self._call(Operation.ALL_GATHER, whole, share)

    def all_reduce(self, values: torch.Tensor) -> Pending:
        """Replace `values` by their sum over the workers."""
        _check(values, values, 1)
        return self._call(Operation.ALL_REDUCE, values, values)

    def all_to_all(self, received: torch.Tensor, sent: torch.Tensor) -> Pending:
        """Send part i of `sent` to worker i. The parts are equal, and the tensors lie apart."""
        _check(received, sent, 1)
        if sent.numel() % self.size:
            raise ValueError(f"{sent.numel()} elements do not make {self.size} equal parts.")
        return self._call(Operation.ALL_TO_ALL, received, sent)

    def broadcast(self, values: torch.Tensor, root: int) -> Pending:
        """Give every worker the bits of worker `root`."""
        _check(values, values, 1)
        bits = _flat(values).view(torch.uint8)
        return self.all_reduce(bits if self.rank == root else bits.zero_())

    def confirm(self) -> None:
        """Block until every call so far has ended well on every worker. All must call this."""
        if self._digest is not None:
            # First, as calls that do not match may never end.
            self._meet(b"%d" % self._digest)
            self._finish()
            # A peer that aborts may have passed arbitrary values on. It never gets here.
            self._meet(b"")
            self._digest = None

    def raise_if_spoiled(self, seconds: float = 0.0) -> None:  # noqa: B027
        """Raise as a wait for a lost peer would, if a call may have left arbitrary values.

        Args:
            seconds: How long to wait for news of that, unless all calls have been confirmed.
        """

    def close(self) -> None:  # noqa: B027
        """Let go of the peers, also of dead ones."""

    @abstractmethod
    def _start(self, operation: Operation, result: torch.Tensor, given: torch.Tensor) -> Pending:
        """The tensors are flat and not empty. They hold real numbers to sum, or else bytes."""

    def _finish(self) -> None:  # noqa: B027
        """Block until this worker's calls have ended, and raise if one has failed."""

    def _call(self, operation: Operation, result: torch.Tensor, given: torch.Tensor) -> Pending:
        if not given.numel():
            return DONE
        result, given = _flat(result), _flat(given)
        if self.size == 1:
            if result.data_ptr() != given.data_ptr():
                result.copy_(given)
            return DONE
        is_sum = operation in (Operation.REDUCE_SCATTER, Operation.ALL_REDUCE)
        dtype = given.dtype.to_real() if is_sum else torch.uint8
        result, given = result.view(dtype), given.view(dtype)
        self._digest = zlib.crc32(describe(operation, given), self._digest or 0)
        return self._start(operation, result, given)

    def _meet(self, message: bytes) -> None:
        """A barrier of the hosts, at which all must say the same."""
        if len(set(self._hosts.all_gather(message + _TAG))) > 1:
            raise NotSplitError(
                "The step takes different paths for different parts of a batch, so the workers' "
                "exchanges do not match. Use a mask in place of a condition on the samples."
            )

    def _count(self, operation: Operation, result: torch.Tensor, given: torch.Tensor) -> None:
        """For data that does not pass through the `Collective`, which counts its own."""
        trips = 2 if operation is Operation.ALL_REDUCE else 1
        whole = max(result.nbytes, given.nbytes)
        self._hosts.bytes_sent += trips * whole * (self.size - 1) // self.size


def describe(operation: Operation, given: torch.Tensor) -> bytes:
    return _CALL.pack(operation, given.numel(), given.element_size())


def add_up(rows: list[torch.Tensor], out: torch.Tensor) -> None:
    """Sum in rank order, in at least float32. `out` may be the first row."""
    is_narrow = out.is_floating_point() and out.element_size() < 4
    total = rows[0].float().add_(rows[1]) if is_narrow else torch.add(*rows[:2], out=out)
    for row in rows[2:]:
        total += row
    if is_narrow:
        out.copy_(total)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    # Not `view(-1)`, which leaves any stride on a single element.
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def _check(whole: torch.Tensor, part: torch.Tensor, parts: int) -> None:
    is_alike = whole.dtype == part.dtype and whole.device == part.device
    if not (is_alike and whole.is_contiguous() and part.is_contiguous()):
        raise ValueError("A collective needs contiguous tensors of one dtype on one device.")
    if whole.numel() != parts * part.numel():
        raise ValueError(f"{whole.numel()} elements are not {parts} times {part.numel()}.")
