"""Parameter averaging: replicas become their mean, weighted by what each trained on."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import torch

from paralleltrain.serialization import wire
from paralleltrain.sync.flat_buffers import Contribution, FlatBuffer, Kind, Span, shares_of
from paralleltrain.sync.mean import weighted_mean
from paralleltrain.sync.on_device import reduce_own_share
from paralleltrain.transport.collective import Collective, Combine, Reduction, Rows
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


def compile_mean() -> None:
    rows = np.zeros((2, 1), np.float32)
    mean_of([0.5, 0.5], torch.float32)(rows, 0, 1, np.zeros(1, np.float32))


def average(
    flat_buffers: Sequence[FlatBuffer],
    contributions: Sequence[Contribution],
    collective: Collective,
) -> None:
    """Continuous state is averaged, counters take the largest, discrete tensors are copied.

    On return, every worker has written its share of the result to `staged`, except on a device.
    """
    discrete = [flat_buffer for flat_buffer in flat_buffers if flat_buffer.kind is Kind.DISCRETE]
    if discrete:
        _agree_on_discrete(discrete, contributions, collective)
    if on_device := [flat_buffer for flat_buffer in flat_buffers if flat_buffer.is_on_device]:
        reduce_own_share(on_device, contributions, collective)
    reduced = list(filter(_is_reduced_on_host, flat_buffers))
    if isinstance(collective, TieredCollective):
        return _average_in_tiers(reduced, contributions, collective)
    collective.all_reduce(_plan(reduced, contributions))


class RepeatedAverage:
    """`average`, keeping its last plan for each half of the stage.

    Planning takes as long as a small model's whole exchange.
    """

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self._plans: dict[
            int, tuple[Sequence[FlatBuffer], Sequence[Contribution], list[Reduction]]
        ] = {}

    def __call__(
        self, half: int, flat_buffers: Sequence[FlatBuffer], contributions: Sequence[Contribution]
    ) -> None:
        plan = self._plans.get(half)
        if plan is None or plan[0] is not flat_buffers or plan[1] != contributions:
            is_tiered = isinstance(self._collective, TieredCollective)
            if is_tiered or not all(map(_is_reduced_on_host, flat_buffers)):
                return average(flat_buffers, contributions, self._collective)
            plan = self._plans[half] = (
                flat_buffers,
                contributions,
                _plan(flat_buffers, contributions),
            )
        self._collective.all_reduce(plan[2])


def _is_reduced_on_host(flat_buffer: FlatBuffer) -> bool:
    return flat_buffer.kind is not Kind.DISCRETE and not flat_buffer.is_on_device


def _plan(
    flat_buffers: Sequence[FlatBuffer], contributions: Sequence[Contribution]
) -> list[Reduction]:
    return [
        _reduction(flat_buffer, span, _weights(flat_buffer, span, contributions))
        for flat_buffer in flat_buffers
        for span in flat_buffer.spans
    ]


def _average_in_tiers(
    flat_buffers: Sequence[FlatBuffer],
    contributions: Sequence[Contribution],
    collective: TieredCollective,
) -> None:
    """Each host takes its own mean, their first workers take the mean of those, and pass it on."""
    local, within, between, onward = collective.local, [], [], []
    for flat_buffer, span in ((each, span) for each in flat_buffers for span in each.spans):
        weights = _weights(flat_buffer, span, contributions)
        by_host = [weights[host.start : host.stop] for host in collective.hosts]
        if total := sum(own := by_host[collective.host]):
            within.append(_reduction(flat_buffer, span, [each / total for each in own]))
        between.append(_reduction(flat_buffer, span, list(map(sum, by_host))))
        onward.append(_reduction(flat_buffer, span, [1.0] + [0.0] * (local.size - 1)))
    if local.size > 1:
        local.all_reduce(within)
    if collective.between is not None:
        collective.between.all_reduce(between)
    local.all_gather(b"")
    local.all_reduce(onward)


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


def _weights(
    flat_buffer: FlatBuffer, span: Span, contributions: Sequence[Contribution]
) -> list[float]:
    if flat_buffer.kind is Kind.COUNTER:
        return [float(rank in span.holders) for rank in range(len(contributions))]
    return shares_of(contributions, span.holders)


def _reduction(flat_buffer: FlatBuffer, span: Span, weights: Sequence[float]) -> Reduction:
    element = _ELEMENT_TYPES[flat_buffer.dtype]
    if flat_buffer.kind is Kind.COUNTER:
        combine: Combine = partial(_largest, [row for row, weight in enumerate(weights) if weight])
    else:
        combine = mean_of(weights, flat_buffer.dtype)
    return Reduction(
        flat_buffer.values.view(element),
        None if flat_buffer.rows is None else flat_buffer.rows.view(element),
        flat_buffer.staged.view(element),
        span.start // element.itemsize,
        span.stop // element.itemsize,
        combine,
    )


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


def _agree_on_discrete(
    flat_buffers: Sequence[FlatBuffer],
    contributions: Sequence[Contribution],
    collective: Collective,
) -> None:
    """Each tensor is taken whole from the worker with most steps, among those that changed it."""
    changes = [
        [index, span.start, flat_buffer.values[span.start : span.stop].tobytes()]
        for index, flat_buffer in enumerate(flat_buffers)
        for span in flat_buffer.spans
    ]
    gathered = collective.all_gather(wire.encode(changes))
    # The winner writes last; the lowest rank wins a tie.
    for rank in sorted(range(collective.size), key=lambda r: (contributions[r].steps, -r)):
        for index, start, data in wire.decode(gathered[rank]):
            flat_buffers[index].values.data[start : start + len(data)] = data
    if on_this_host(collective).rank == 0:
        for flat_buffer in flat_buffers:
            flat_buffer.staged[:] = flat_buffer.values
