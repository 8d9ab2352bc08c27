"""Combining the workers' gradients on their devices, a bucket at a time, while backward goes on.

A device collective hangs unless all workers start the same ones in the same order, and their
backward passes may differ. So the hosts agree on each one first, which waits for no device.
"""

import contextlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from paralleltrain.compat.tensor_internals import copy_each
from paralleltrain.transport.device_collective import DeviceCollective
from paralleltrain.worker.exchange import Exchange, Tag
from paralleltrain.worker.on_device.buckets import Bucket, Piece, Scratch, laid_out

#: What a worker says of a parameter: it had the gradient before any of its buckets left, or only
#: as the pass ended, or it has one that no bucket can hold, such as a sparse one.
EARLY, LATE, UNFIT = 1, 2, 4


class BucketedGradients(ABC):
    """Backward passes run within `collecting`, the last after `overlap`. Then comes `finish`.

    Each parameter's hook calls `collect`, which may take the gradient out of `grad`.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        buckets: Sequence[Bucket],
        scratch: Scratch,
        device: torch.device,
        exchange: Exchange,
        group: DeviceCollective,
    ) -> None:
        self._parameters, self._buckets, self._scratch = parameters, buckets, scratch
        self._device, self._exchange, self._group = device, exchange, group
        #: By the parameter's number: its buckets, each with the index of its piece there.
        self._places: dict[int, list[tuple[Bucket, int]]] = {}
        for bucket in buckets:
            for index, piece in enumerate(bucket.pieces):
                self._places.setdefault(piece.number, []).append((bucket, index))
        self._forms = {n: bucket.pieces[i].form for n, ((bucket, i), *_) in self._places.items()}
        self._numbers = {id(parameters[number]): number for number in self._places}
        #: The gradients that this worker had in the last pass. A bucket waits for those alone.
        self._awaited = set(self._places)
        self._is_overlapping = False

    def add_hooks(self, handles: contextlib.ExitStack) -> None:
        hook = GradientHook(self.collect)
        for number in self._places:
            handles.enter_context(self._parameters[number].register_post_accumulate_grad_hook(hook))

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        self._begin()
        try:
            yield
        finally:
            self._is_overlapping = False

    def _begin(self) -> None:
        with torch.no_grad():
            self._scratch.finish()  # Of a pass that has raised, as a trial's may.
        self._own = bytearray(len(self._parameters))
        self._arrived: set[int] = set()
        self._sent: set[int] = set()
        self._ready = bytearray(len(self._buckets))
        self._missing = [
            sum([piece.number in self._awaited for piece in each.pieces]) for each in self._buckets
        ]

    def overlap(self) -> None:
        self._is_overlapping, self._stream = True, self._current_stream()

    def collect(self, parameter: torch.Tensor) -> None:
        if not self._is_overlapping:
            return
        if self._current_stream() != self._stream:  # Only the pass's end orders the two.
            self._is_overlapping = False
            return
        number = self._numbers[id(parameter)]
        if number in self._arrived:  # Reentrant checkpointing reaches a shared weight twice.
            return
        self._arrived.add(number)
        buckets = [bucket.number for bucket, _ in self._places[number]]
        with torch.no_grad():
            if self._sent.isdisjoint(buckets):
                self._own[number] = EARLY * self._move(number)
            has_news = False
            for each in buckets if number in self._awaited else ():
                self._missing[each] -= 1
                if not self._missing[each] and each not in self._sent:
                    self._ready[each] = has_news = True
            if has_news:
                self._offer()

    @torch.no_grad()
    def finish(self, changed: Iterable[int]) -> list[int]:
        """Returns what any worker has said of each parameter.

        Args:
            changed: The parameters in whose `grad` the passes have left something.
        """
        for number in changed:
            self._arrived.add(number)
            self._own[number] |= LATE if self._move(number) else UNFIT
        said = np.bitwise_or.reduce(_table(self._exchange.gather(Tag.GRADIENTS, bytes(self._own))))
        flags = said.tolist()
        for bucket in self._buckets:
            self._send(bucket, flags, LATE if bucket.number in self._sent else EARLY | LATE)
        self._scratch.finish()
        self._awaited = self._arrived
        return flags

    def _offer(self) -> None:
        """Send the buckets that all workers have ready, if all are offering some right now."""
        if (offers := self._exchange.offer(bytes(self._ready + self._own))) is None:
            return
        table, count = _table(offers), len(self._buckets)
        flags = table[:, count:].max(0).tolist()
        for number in np.flatnonzero(table[:, :count].all(0)).tolist():
            self._ready[number] = False
            self._send(self._buckets[number], flags, EARLY)

    def _send(self, bucket: Bucket, flags: list[int], kinds: int) -> None:
        if wanted := [i for i, piece in enumerate(bucket.pieces) if flags[piece.number] & kinds]:
            self._reduce(bucket, wanted)
            self._sent.add(bucket.number)

    def _move(self, number: int) -> bool:
        """Take the gradient out of `grad`, if there is one that suits the buckets."""
        parameter, form = self._parameters[number], self._forms.get(number)
        gradient = parameter.grad
        if form is None or type(gradient) is not torch.Tensor or gradient.is_sparse:
            return False
        if gradient.shape != form.shape or gradient.dtype != form.dtype:
            return False
        parameter.grad = None
        self._keep(number, laid_out(gradient, form))
        return True

    def _current_stream(self) -> object:
        is_host = self._device.type == "cpu"
        return None if is_host else torch.accelerator.current_stream(self._device.index)

    @abstractmethod
    def _keep(self, number: int, gradient: torch.Tensor) -> None:
        """Add it to what this worker has for the parameter."""

    @abstractmethod
    def _reduce(self, bucket: Bucket, wanted: list[int]) -> None:
        """Start combining the pieces of these indices, for each of which some worker has values."""


class MeanGradients(BucketedGradients):
    """Every worker gets the mean, in the tensors that autograd made."""

    def _begin(self) -> None:
        super()._begin()
        self._kept: dict[int, torch.Tensor] = {}

    @torch.no_grad()
    def finish(self, changed: Iterable[int]) -> list[int]:
        flags = super().finish(changed)
        for number, mean in self._kept.items():
            parameter = self._parameters[number]
            parameter.grad = mean if parameter.grad is None else mean.add_(parameter.grad)
        self._kept = {}
        return flags

    def _keep(self, number: int, gradient: torch.Tensor) -> None:
        if number in self._kept:
            self._scratch.finish()  # A mean of means is the same, so the first need not be apart.
            self._kept[number].add_(gradient)
        else:
            self._kept[number] = gradient

    def _reduce(self, bucket: Bucket, wanted: list[int]) -> None:
        if bucket.number in self._sent:
            self._scratch.finish()
        parts = [self._part(bucket.pieces[index]) for index in wanted]
        flat, places = self._scratch.take(bucket)
        places = [places[index] for index in wanted]
        copy_each(places, parts)
        pending = self._group.all_reduce(flat.div_(self._group.size))
        self._scratch.send(pending, lambda: copy_each(parts, places))

    def _part(self, piece: Piece) -> torch.Tensor:
        """Where only others have a new gradient, this worker adds the one from before, or zeros."""
        if piece.number not in self._kept and not self._move(piece.number):
            form = piece.form
            zeros = torch.empty_strided(
                form.shape, form.stride, dtype=form.dtype, device=self._device
            )
            self._kept[piece.number] = zeros.zero_()
        return piece.of(self._kept[piece.number])


class ScatteredGradients(BucketedGradients):
    """Each worker gets the sum of its share of each bucket. A gradient goes once it is sent."""

    #: For each bucket.
    sums: Sequence[torch.Tensor]

    def _begin(self) -> None:
        super()._begin()
        self._kept: list[dict[int, torch.Tensor]] = [{} for _ in self._buckets]

    def _keep(self, number: int, gradient: torch.Tensor) -> None:
        for bucket, index in self._places[number]:
            kept, part = self._kept[bucket.number], bucket.pieces[index].of(gradient)
            kept[index] = kept[index].add_(part) if index in kept else part

    def _reduce(self, bucket: Bucket, wanted: list[int]) -> None:
        kept, self._kept[bucket.number] = self._kept[bucket.number], {}
        flat, places = self._scratch.take(bucket)
        if len(kept) < len(places):
            flat.zero_()
        if kept:
            copy_each([places[index] for index in kept], list(kept.values()))
        group, total = self._group, self.sums[bucket.number]
        if bucket.number in self._sent:
            self._scratch.finish()
            more = flat.view(group.size, -1)[group.rank]
            self._scratch.send(group.reduce_scatter(more, flat), lambda: total.add_(more))
        else:
            self._scratch.send(group.reduce_scatter(total, flat))


class GradientHook:
    """Python's collector cannot see through a tensor's hooks, so a cycle there is never freed."""

    def __init__(self, method: Callable[[torch.Tensor], None]) -> None:
        self._method = weakref.WeakMethod(method)

    def __call__(self, parameter: torch.Tensor) -> None:
        if (method := self._method()) is not None:
            method(parameter)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()  # It is no part of the replica's digest.


def _table(rows: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), len(rows[0]))
