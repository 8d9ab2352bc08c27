"""Small exchanges within a step, each tagged, so that workers notice when their paths part."""

import contextlib
import enum
import struct
from collections.abc import Iterator
from typing import Any

import torch

from paralleltrain.errors import NotSplitError
from paralleltrain.serialization import wire
from paralleltrain.transport.collective import Collective


class Tag(bytes, enum.Enum):
    BATCH_NORM = b"n"
    BATCH_NORM_BACKWARD = b"N"
    REDUCTION = b"r"
    REDUCTION_BACKWARD = b"R"
    OUTPUTS = b"o"
    GRADIENTS = b"g"
    METRICS = b"m"
    TRIAL = b"t"
    SNAPSHOT = b"s"
    FAILED = b"f"


class OutOfStepError(NotSplitError):
    """Every worker raises this at the same exchange, so all can go on from there."""


class Exchange:
    def __init__(self, collective: Collective) -> None:
        self._collective = collective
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

    def gather(self, tag: Tag, payload: bytes = b"") -> list[bytes]:
        received = self._collective.all_gather(payload + tag)
        if all(each.endswith(tag) for each in received):
            return [each[:-1] for each in received]
        if failures := [each[:-1] for each in received if each.endswith(Tag.FAILED)]:
            raise OutOfStepError(failures[0].decode(errors="replace"))
        raise OutOfStepError(
            "The step takes different paths for different parts of a batch. Call its losses, means "
            "and sums for every batch, with a mask in place of a condition on the samples."
        )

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
        state = generator.get_state()
        self.seed += 1
        generator.manual_seed(self.seed)
        try:
            yield
        finally:
            generator.set_state(state)
