"""Parameter averaging: replicas become their mean, weighted by what each trained on."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
import torch

from paralleltrain.serialization import wire
from paralleltrain.sync.flat_buffers import Contribution, FlatBuffer, Kind, Span, shares_of
from paralleltrain.sync.mean import weighted_mean
from paralleltrain.transport.collective import Collective, Combine, Reduction, Rows
from paralleltrain.transport.device_collective import DeviceCollective
from paralleltrain.transport.tiered import TieredCollective, on_this_host

# NumPy has no bfloat16, so 16-bit floats travel as their bits. Complex numbers are pairs.
_ELEMENT_TYPES: dict[torch.dtype, np.dtype] = {
    torch.float16: np.dtype(np.int16),
    torch.bfloat16: np.dtype(np.int16),
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
    torch.complex64: np.dtype(np.float32),
    torch.complex128: np.dtype(np.float64),
    torch.int64: np.dtype(np.int64),
}
_HALF_BLOCK = 1 << 16
# A mean's temporaries come out of the memory that training needs. So a flat buffer on a device is
# cut into so many blocks, within these numbers of elements.
_DEVICE_BLOCKS, _LEAST_DEVICE_BLOCK, _MOST_DEVICE_BLOCK = 16, 1 << 16, 1 << 24

_Plan = list[Callable[[], object]]


def compile_mean(dtype: torch.dtype = torch.float32) -> None:
    rows = np.zeros((3, 1), _ELEMENT_TYPES[dtype])
    mean_of([0.5, 0.5], dtype)(rows[:2], 0, 1, rows[2])


class Averager:
    """Continuous state is averaged, counters take the largest, discrete tensors are copied.

    After a call, every worker has written its share of the result to the buffers' `snapshot`,
    except for buffers on a device.
    """

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        # The last for each half of the snapshot store, as planning takes as long as a small
        # model's whole exchange.
        self._plans: dict[int, tuple[Sequence[FlatBuffer], Sequence[Contribution], _Plan]] = {}

    def __call__(
        self, half: int, buffers: Sequence[FlatBuffer], contributions: Sequence[Contribution]
    ) -> None:
        last = self._plans.get(half)
        if last is None or last[0] is not buffers or last[1] != contributions:
            last = self._plans[half] = buffers, contributions, self._plan(buffers, contributions)
        for call in last[2]:
            call()

    def _plan(self, buffers: Sequence[FlatBuffer], contributions: Sequence[Contribution]) -> _Plan:
        collective = self._collective
        plan: _Plan = []
        if discrete := [each for each in buffers if each.kind is Kind.DISCRETE]:
            plan.append(partial(_agree_on_discrete, discrete, contributions, collective))
        parts = [
            (each, span, _weights(each, span, contributions))
            for each in buffers
            for span in each.spans
            if each.kind is not Kind.DISCRETE
        ]
        on_host = [each for each in parts if not each[0].is_on_device]
        if isinstance(collective, TieredCollective):
            plan += _plan_in_tiers(on_host, collective)
        else:
            plan.append(partial(collective.all_reduce, [_reduction(*each) for each in on_host]))
        for buffer, span, weights in parts:
            if buffer.is_on_device:
                values = buffer.values[span.start : span.stop].view(buffer.dtype.to_real())
                plan.append(partial(_mean_on_device, values, weights, collective.on_device))
        return plan


def _plan_in_tiers(
    parts: Sequence[tuple[FlatBuffer, Span, list[float]]], collective: TieredCollective
) -> _Plan:
    """Each host takes its own mean, their first workers take the mean of those, and pass it on."""
    local, within, between, onward = collective.local, [], [], []
    for buffer, span, weights in parts:
        by_host = [weights[host.start : host.stop] for host in collective.hosts]
        if total := sum(own := by_host[collective.host]):
            within.append(_reduction(buffer, span, [each / total for each in own]))
        between.append(_reduction(buffer, span, list(map(sum, by_host))))
        onward.append(_reduction(buffer, span, [1.0] + [0.0] * (local.size - 1)))
    plan: _Plan = [partial(local.all_reduce, within)] if local.size > 1 else []
    if collective.between is not None:
        plan.append(partial(collective.between.all_reduce, between))
    return [*plan, partial(local.all_gather, b""), partial(local.all_reduce, onward)]


def mean_of(weights: Sequence[float], dtype: torch.dtype) -> Combine:
    """The fastest way to take `weighted_mean` of rows that hold `dtype`."""
    if len(weights) == 1:
        return _copy
    if dtype.itemsize == 2:
        return partial(_mean_of_halves, weights, dtype)
    # Imported late: numba is slow to load, and neither the driver nor a lone worker needs it.
    from paralleltrain.sync import kernels

    typed = np.array(weights, _ELEMENT_TYPES[dtype])
    return lambda rows, start, stop, out: kernels.mean_in_place(rows, typed, start, stop, out)


def _weights(buffer: FlatBuffer, span: Span, contributions: Sequence[Contribution]) -> list[float]:
    if buffer.kind is Kind.COUNTER:
        return [float(rank in span.holders) for rank in range(len(contributions))]
    return shares_of(contributions, span.holders)


def _reduction(buffer: FlatBuffer, span: Span, weights: Sequence[float]) -> Reduction:
    element = _ELEMENT_TYPES[buffer.dtype]
    bounds = span.start // element.itemsize, span.stop // element.itemsize
    snapshot = buffer.snapshot.view(element)
    if buffer.kind is Kind.COUNTER:
        combine: Combine = partial(_largest, [row for row, weight in enumerate(weights) if weight])
    else:
        combine = mean_of(weights, buffer.dtype)
    table = None if buffer.rows is None else buffer.rows.view(element)
    return Reduction(buffer.values.view(element), table, snapshot, *bounds, combine)


def _copy(rows: Rows, start: int, stop: int, out: np.ndarray) -> None:
    out[:] = rows[0][start:stop]


def _largest(holders: list[int], rows: Rows, start: int, stop: int, out: np.ndarray) -> None:
    if start < stop:
        out[:] = reduce(np.maximum, [rows[holder][start:stop] for holder in holders])
        for row in rows:
            row[start:stop] = out


def _mean_of_halves(
    weights: Sequence[float],
    dtype: torch.dtype,
    rows: Rows,
    start: int,
    stop: int,
    out: np.ndarray,
) -> None:
    for low in range(start, stop, _HALF_BLOCK):
        high = min(low + _HALF_BLOCK, stop)
        table = torch.from_numpy(np.stack([row[low:high] for row in rows])).view(dtype)
        mean = weighted_mean(table, weights).view(torch.int16).numpy()
        out[low - start : high - start] = mean
        for row in rows:
            row[low:high] = mean


def _mean_on_device(
    values: torch.Tensor, weights: Sequence[float], group: DeviceCollective
) -> None:
    """Each worker takes the mean of its part of each block.

    A sum of weighted values would be one call, but would round what no worker has changed.
    """
    if (size := group.size) == 1:
        return
    even = len(values) // size * size
    length = min(max(even // _DEVICE_BLOCKS, _LEAST_DEVICE_BLOCK), _MOST_DEVICE_BLOCK)
    for block in values[:even].split(-(-length // size) * size):
        rows = torch.empty_like(block).view(size, len(block) // size)
        group.all_to_all(rows, block).wait()
        group.all_gather(block, weighted_mean(rows, weights)).wait()
    if len(rest := values[even:]):
        rows = rest.new_empty(size, len(rest))
        group.all_gather(rows, rest).wait()
        rest.copy_(weighted_mean(rows, weights))


def _agree_on_discrete(
    buffers: Sequence[FlatBuffer],
    contributions: Sequence[Contribution],
    collective: Collective,
) -> None:
    """Each tensor is taken whole from the worker with most steps, among those that changed it."""
    changes = [
        [index, span.start, buffer.values[span.start : span.stop].tobytes()]
        for index, buffer in enumerate(buffers)
        for span in buffer.spans
    ]
    gathered = collective.all_gather(wire.encode(changes))
    # The winner writes last; the lowest rank wins a tie.
    for rank in sorted(range(collective.size), key=lambda r: (contributions[r].steps, -r)):
        for index, start, data in wire.decode(gathered[rank]):
            buffers[index].values.data[start : start + len(data)] = data
    if on_this_host(collective).rank == 0:
        for buffer in buffers:
            buffer.snapshot[:] = buffer.values
