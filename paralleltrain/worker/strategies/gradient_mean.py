"""Replacing each worker's gradients by their mean, over any transport."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch

from paralleltrain.compat.tensor_internals import write_count
from paralleltrain.state.layout import Entry, flat_buffer_size, placed
from paralleltrain.state.model_state import Key
from paralleltrain.sync.averaging import Averager
from paralleltrain.sync.flat_buffers import Contribution, FlatBuffer, Kind, Span
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.tiered import on_this_host
from paralleltrain.worker.exchange import Exchange, Tag

#: How a gradient travels: not at all, already, in the flat buffers, or in a message.
UNCHANGED, SENT, FLAT, MESSAGE = range(4)
Versions = Sequence[tuple[torch.Tensor | None, int]]


class GradientAverager:
    """Each gradient stays the tensor that autograd made, so a step may keep or change it.

    Args:
        entries: The parameters that have a place in the flat buffers.
        memory: For this host's workers' flat buffers, if the collective reads them from there.
        note_gradient: Is told of each sparse gradient.
    """

    def __init__(
        self,
        parameters: Mapping[Key, torch.Tensor],
        entries: Sequence[Entry],
        memory: np.ndarray | None,
        collective: Collective,
        exchange: Exchange,
        note_gradient: Callable[[Key, torch.Tensor], None],
    ) -> None:
        self._by_key, self._parameters = parameters, list(parameters.values())
        self._exchange, self._note_gradient = exchange, note_gradient
        self._collective, self._average = collective, Averager(collective)
        self._equal = [Contribution(1, 1.0)] * collective.size
        local, size = on_this_host(collective), flat_buffer_size(entries)
        if memory is None:
            self._own = np.zeros(size, np.uint8)
            self._rows = self._own[None] if local.shares_memory else None
        else:
            self._rows = memory[: local.size * size].reshape(-1, size)
            self._own = self._rows[local.rank]
        self._results = np.empty(size, np.uint8)
        places = {entry.key: (entry, offset) for entry, offset in placed(entries)}
        self._places = {n: places[key] for n, key in enumerate(parameters) if key in places}
        self._views = {n: each.view(self._own, at) for n, (each, at) in self._places.items()}
        #: By the forms of the gradients: a number, and the flat buffers to average.
        self._plans: dict[bytes, tuple[int, list[FlatBuffer]]] = {}

    @torch.no_grad()
    def __call__(self, before: Versions | None = None) -> None:
        own = bytes(self._form(number, before) for number in range(len(self._parameters)))
        for number in having(own, FLAT):
            self._store(number)
        offered = self._exchange.gather(Tag.GRADIENTS, own)
        forms = bytes(map(max, zip(*offered, strict=True)))
        if len(set(offered)) > 1:
            for number in (each for each in having(forms, FLAT) if own[each] != FLAT):
                self._store(number)
            self._exchange.gather(Tag.GRADIENTS)
        self._reduce(forms)
        for number in having(forms, SENT) + having(forms, FLAT):
            parameter = self._parameters[number]
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.empty_like(parameter)
            parameter.grad.copy_(self._views[number])
        if numbers := having(forms, MESSAGE):
            average_by_message(self._by_key, numbers, self._exchange, self._note_gradient)

    def _reduce(self, forms: bytes) -> None:
        """Those that are `FLAT`, which every worker has stored before the last exchange."""
        if forms not in self._plans:
            if len(self._plans) > 7:
                self._plans.clear()
            self._plans[forms] = len(self._plans), self._flat_buffers(forms)
        self._average(*self._plans[forms], self._equal)

    def _form(self, number: int, before: Versions | None) -> int:
        gradient = self._parameters[number].grad
        if gradient is None:
            return UNCHANGED
        if before and before[number][0] is gradient and before[number][1] == write_count(gradient):
            return UNCHANGED
        return FLAT if number in self._views and not gradient.is_sparse else MESSAGE

    def _store(self, number: int) -> None:
        if (gradient := self._parameters[number].grad) is None:
            self._views[number].zero_()
        else:
            self._views[number].copy_(gradient.to_dense())

    def _flat_buffers(self, forms: bytes) -> list[FlatBuffer]:
        """One for each run of neighbours that have gradients of one dtype."""
        everyone, buffers = tuple(range(len(self._equal))), []
        for (form, dtype), run in itertools.groupby(
            self._places.items(), lambda each: (forms[each[0]], each[1][0].dtype)
        ):
            if form == FLAT:
                places = [place for _, place in run]
                span = Span(places[0][1], places[-1][1] + places[-1][0].size, everyone)
                arrays = self._own, self._rows, self._results
                buffers.append(FlatBuffer(Kind.CONTINUOUS, dtype, *arrays, [span]))
        return buffers


def versions_of(parameters: Iterable[torch.Tensor]) -> Versions:
    """Taken before a backward pass, they tell which gradients it has left alone."""
    gradients = (each.grad for each in parameters)
    return [(each, 0 if each is None else write_count(each)) for each in gradients]


def changed_since(before: Versions, parameters: Iterable[torch.Tensor]) -> list[int]:
    pairs = enumerate(zip(versions_of(parameters), before, strict=True))
    return [n for n, (a, b) in pairs if a[0] is not None and (a[0] is not b[0] or a[1] != b[1])]


@torch.no_grad()
def average_by_message(
    parameters: Mapping[Key, torch.Tensor],
    numbers: list[int],
    exchange: Exchange,
    note_gradient: Callable[[Key, torch.Tensor], None],
) -> None:
    """For the gradients that no flat buffer can hold, such as sparse ones."""
    items = list(parameters.items())
    gathered = exchange.values(Tag.GRADIENTS, [items[number][1].grad for number in numbers])
    for number, parts in zip(numbers, zip(*gathered, strict=True), strict=True):
        given = (each for each in parts if each is not None)
        first, *others = sorted(given, key=lambda each: each.is_sparse)
        mean, (key, parameter) = sum(others, first) / len(parts), items[number]
        parameter.grad = (mean.coalesce() if mean.is_sparse else mean).to(parameter.device)
        note_gradient(key, parameter.grad)


def having(forms: bytes, form: int) -> list[int]:
    return [number for number, each in enumerate(forms) if each == form]
