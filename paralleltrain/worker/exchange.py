"""Small exchanges within a step, each tagged, so that workers notice when their paths part."""

import contextlib
import enum
import struct
from collections.abc import Callable, Iterator
from typing import Any

import torch

from paralleltrain.errors import NotSplitError
from paralleltrain.metrics.late import Late, now
from paralleltrain.serialization import wire
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.device_collective import DeviceCollective

_CPU = torch.device("cpu")


class Tag(bytes, enum.Enum):
    BATCH_NORM = b"n"
    BATCH_NORM_BACKWARD = b"N"
    REDUCTION = b"r"
    REDUCTION_BACKWARD = b"R"
    BATCH = b"b"
    OUTPUTS = b"o"
    GRADIENTS = b"g"
    METRICS = b"m"
    TRIAL = b"t"
    SNAPSHOT = b"s"
    FAILED = b"f"
    OFFER = b"?"
    ON_DEVICE = b"d"
    LATE = b"l"


class OutOfStepError(NotSplitError):
    """Every worker raises this at the same exchange, so all can go on from there."""


class Exchange:
    """Numbers and shapes go between the hosts, which never wait for their devices to do that."""

    def __init__(self, collective: Collective) -> None:
        self._collective, self._device = collective, _CPU
        self._on_device: DeviceCollective | None = None
        #: Tensors stay on the device, and metrics are exchanged late. All workers agree on this.
        self.is_direct = False
        self._unsent: list[_Unsent] = []
        self.rank, self.workers = collective.rank, collective.size
        #: Without rows of the current batch, this worker runs a copy of the first part, so that it
        #: takes part in every exchange, and adds nothing to any.
        self.has_rows = True
        #: Its share of what that batch counts for. By a `batch_weight`, rows may count for nothing.
        self.share = 1.0
        #: This worker has the whole batch, and exchanges nothing.
        self.is_alone = collective.size == 1
        #: The current step's, which all workers have in common.
        self.seed = 0

    @property
    def root_gradient(self) -> float:
        return 1.0 if self.is_alone else self.share * self.workers

    def use_device(self, device: torch.device, on_device: DeviceCollective | None) -> None:
        """`on_device` is for tensors, if they can go straight from one device to the others."""
        self._device, self._on_device, self.is_direct = device, on_device, on_device is not None

    def gather(self, tag: Tag, payload: bytes = b"") -> list[bytes]:
        while True:
            received = self._collective.all_gather(payload + tag)
            if all(each.endswith(tag) for each in received):
                return [each[:-1] for each in received]
            if not any(each.endswith(Tag.OFFER) for each in received):
                break
        if failures := [each[:-1] for each in received if each.endswith(Tag.FAILED)]:
            raise OutOfStepError(failures[0].decode(errors="replace"))
        raise _paths_part()

    def offer(self, payload: bytes) -> list[bytes] | None:
        """None unless all workers make one here. Those in a `gather` wait for the rest to come."""
        received = self._collective.all_gather(payload + Tag.OFFER)
        is_unanimous = all(each.endswith(Tag.OFFER) for each in received)
        return [each[:-1] for each in received] if is_unanimous else None

    def numbers(self, tag: Tag, *numbers: float) -> list[tuple[float, ...]]:
        form = f"<{len(numbers)}d"
        return [struct.unpack(form, each) for each in self.gather(tag, struct.pack(form, *numbers))]

    def table(self, tag: Tag, values: torch.Tensor) -> torch.Tensor:
        """Every worker's values, stacked, in float64 on the CPU."""
        own = values.detach().to("cpu", torch.float64)
        joined = bytearray().join(self.gather(tag, own.numpy().tobytes()))
        return torch.frombuffer(joined, dtype=torch.float64).view(self.workers, *own.shape)

    def values(self, tag: Tag, value: Any) -> list[Any]:
        return list(map(wire.decode, self.gather(tag, wire.encode(value))))

    def values_later(self, value: Any) -> Late:
        """Like `values`, for one that may be `Late`. All workers must ask for the result together.

        The first to be asked for brings all the others along.
        """
        self._unsent.append(unsent := _Unsent(self._send_late, value))
        return unsent

    def keeps(self, tensor: torch.Tensor) -> bool:
        """Whether it is one to exchange by `agree`, and then `summed` or `stacked`."""
        return self.is_direct and not tensor.is_cpu

    def agree(self, tag: Tag, form: int, *numbers: float) -> list[tuple[float, ...]]:
        """Like `numbers`, but the `form` must be the same on all workers.

        It comes before each call on the device, which would hang if the workers' calls differed.
        """
        heading, body = struct.pack("<cqq", tag, form, len(numbers)), f"<{len(numbers)}d"
        received = self.gather(Tag.ON_DEVICE, heading + struct.pack(body, *numbers))
        if not all(each.startswith(heading) for each in received):
            raise _paths_part()
        return [struct.unpack_from(body, each, len(heading)) for each in received]

    def summed(self, values: torch.Tensor) -> torch.Tensor:
        """Over all workers, in float64."""
        assert self._on_device is not None
        total = values.detach().to(torch.float64, copy=True).contiguous()
        self._on_device.all_reduce(total).wait()
        return total

    def stacked(self, values: torch.Tensor) -> torch.Tensor:
        assert self._on_device is not None
        table = values.new_empty((self.workers, *values.shape))
        self._on_device.all_gather(table, values.detach().contiguous()).wait()
        return table

    @contextlib.contextmanager
    def through_host(self) -> Iterator[None]:
        """For a trial, which has to go on after a failure."""
        before, self.is_direct = self.is_direct, False
        try:
            yield
        finally:
            self.is_direct = before

    def report_failure(self, reason: str) -> OutOfStepError:
        """Meet the others at their next exchange, whichever that is, and have them raise."""
        try:
            reasons = self.gather(Tag.FAILED, reason.encode(errors="replace"))
        except OutOfStepError as error:
            return error
        return OutOfStepError(reasons[0].decode())

    @contextlib.contextmanager
    def drawing_alike(self) -> Iterator[None]:
        """For work that each worker repeats, and that must come out the same on all."""
        generator = torch.default_generator
        module = None if self._device == _CPU else torch.get_device_module(self._device)
        state, on_device = generator.get_state(), module and module.get_rng_state(self._device)
        self.seed += 1
        generator.manual_seed(self.seed)
        if module:
            module.manual_seed(self.seed)
        try:
            yield
        finally:
            generator.set_state(state)
            if module:
                module.set_rng_state(on_device, self._device)

    def _send_late(self) -> None:
        unsent, self._unsent = self._unsent, []
        received = self.values(Tag.LATE, [now(each.own) for each in unsent])
        for each, *values in zip(unsent, *received, strict=True):
            each.received = values


class _Unsent(Late):
    def __init__(self, send: Callable[[], None], own: Any) -> None:
        self._send, self.own = send, own
        self.received: list[Any] | None = None

    @property
    def is_ready(self) -> bool:
        return self.received is not None

    def result(self) -> Any:
        if self.received is None:
            self._send()
        return self.received


def _paths_part() -> OutOfStepError:
    return OutOfStepError(
        "The step takes different paths for different parts of a batch. Call its losses, means "
        "and sums for every batch, with a mask in place of a condition on the samples."
    )
