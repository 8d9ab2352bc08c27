"""One call of `output`: its inputs, which others it may be joined with, and its answer or error."""

import enum
from collections.abc import Hashable, Iterator, Sequence
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from paralleltrain.compat.switches import enclosing_autocasts
from paralleltrain.errors import ParallelTrainError
from paralleltrain.inference.forms import flatten, has_rows, unflatten
from paralleltrain.input.batches import is_numeric_array, tensor_of

_CPU = torch.device("cpu")
_IMMUTABLE = (type(None), int, str, bytes, enum.Enum, torch.dtype, torch.device)
_NUMBERS = (float, complex, np.number, np.bool_)


class ClosedError(ParallelTrainError):
    def __str__(self) -> str:
        return "This ParallelInference is closed. Build another to go on serving."


class TimedOutError(ParallelTrainError, TimeoutError):
    """A request waited for longer than `timeout`."""


def timed_out(seconds: float, cause: str) -> TimedOutError:
    return TimedOutError(
        f"No answer within the timeout of {seconds:g} s: {cause}. Unless the model is stuck, "
        "raise timeout, add workers or send fewer requests."
    )


class Request:
    """Made in the caller's thread, and answered in any.

    Attributes:
        kind: Equal for requests that may be joined. None if this one can only run alone.
        tensors: The inputs that hold samples.
        rows: How many samples each of them holds.
        autocasts: Those around the call.
        device: Where the answer goes.
        answered: Held until the caller may go on.
        wake_next: Each step wakes another caller of the same batch.
    """

    __slots__ = (
        *("answered", "autocasts", "device", "error", "inputs", "kind"),
        *("named", "result", "rows", "tensors", "wake_next"),
    )

    def __init__(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        self.inputs, self.named = inputs, named
        self.kind: Hashable
        self.tensors: Sequence[Tensor]
        # The usual call is worth a short cut: on a small model, this method is a large share.
        if len(inputs) == 1 and not named and has_rows(only := inputs[0]):
            shape = only.shape
            self.tensors, self.rows, self.device = inputs, shape[0], only.device
            self.kind = (only.dtype, self.device, tuple(shape)[1:]) if self.rows else None
        else:
            self._examine()
        self.autocasts = enclosing_autocasts()
        if self.autocasts and self.kind is not None:
            self.kind = self.kind, self.autocasts
        self.result: Any = None
        self.error: BaseException | None = None
        self.wake_next: Iterator[None] | None = None
        self.answered = Lock()
        self.answered.acquire()

    def collect(self) -> Any:
        """Return or raise the answer, and forget it, as a worker may still hold this request."""
        try:
            if self.error is not None:
                raise self.error
            return self.result
        finally:
            self.result = self.error = None

    def _examine(self) -> None:
        leaves, form = flatten((self.inputs, self.named))
        if any(isinstance(leaf, np.ndarray) for leaf in leaves):
            leaves = [_as_tensor(leaf) for leaf in leaves]
            self.inputs, self.named = unflatten((self.inputs, self.named), iter(leaves))
        self.tensors = [leaf for leaf in leaves if has_rows(leaf)]
        placed = (each.data if isinstance(each, PackedSequence) else each for each in leaves)
        self.device = next((each.device for each in placed if isinstance(each, Tensor)), _CPU)
        sizes = {tensor.shape[0] for tensor in self.tensors}
        self.rows = sizes.pop() if len(sizes) == 1 else 0
        signatures = tuple(map(_signature, leaves))
        self.kind = (form, signatures) if self.rows and None not in signatures else None


def join(requests: Sequence[Request]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inputs and named inputs of one call that holds the samples of all, in new tensors."""
    first = requests[0]
    with torch.no_grad():
        joined = [torch.cat(each) for each in zip(*[r.tensors for r in requests], strict=True)]
    if first.tensors is first.inputs:
        return tuple(joined), {}
    leaves, _ = flatten((first.inputs, first.named))
    filling = (joined.pop(0) if has_rows(leaf) else leaf for leaf in leaves)
    return unflatten((first.inputs, first.named), filling)


def _as_tensor(leaf: Any) -> Any:
    return tensor_of(leaf.copy()) if is_numeric_array(leaf) else leaf


def _signature(leaf: Any) -> tuple[Any, ...] | None:
    """What must agree for two leaves to be joined, or for one to stand for both."""
    if has_rows(leaf):
        return leaf.dtype, leaf.device, leaf.shape[1:]
    if isinstance(leaf, _IMMUTABLE):
        return type(leaf), leaf
    if isinstance(leaf, _NUMBERS):
        return type(leaf), repr(leaf)  # As text, NaN equals NaN, and 0.0 differs from -0.0.
    if type(leaf) is Tensor and leaf.ndim == 0 and leaf.is_cpu:
        return leaf.dtype, repr(leaf.item())
    return None  # The model may change any other object, as it does a cache.
