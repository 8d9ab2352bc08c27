"""Parameter averaging: replicas become their mean, weighted by what each trained on."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import torch

from paralleltrain.sync.arenas import Arena, Contribution, Kind, Span, shares_of
from paralleltrain.sync.mean import weighted_mean
from paralleltrain.sync.on_device import reduce_own_share
from paralleltrain.transport import wire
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
    arenas: Sequence[Arena], contributions: Sequence[Contribution], collective: Collective
) -> None:
    """Continuous state is averaged, counters take the largest, discrete tensors are copied.

    On return, every worker has written its share of the result to `staged`, except on a device.
    """
    discrete = [arena for arena in arenas if arena.kind is Kind.DISCRETE]
    if discrete:
        _agree_on_discrete(discrete, contributions, collective)
    if on_device := [arena for arena in arenas if arena.is_on_device]:
        reduce_own_share(on_device, contributions, collective)
    reduced = list(filter(_is_reduced_on_host, arenas))
    if isinstance(collective, TieredCollective):
        return _average_in_tiers(reduced, contributions, collective)
    collective.all_reduce(_plan(reduced, contributions))


class RepeatedAverage:
    """`average`, keeping its last plan for each half of the stage.

    Planning takes as long as a small model's whole exchange.
    """

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self._plans: dict[int, tuple[Sequence[Arena], Sequence[Contribution], list[Reduction]]] = {}

    def __call__(
        self, half: int, arenas: Sequence[Arena], contributions: Sequence[Contribution]
    ) -> None:
        plan = self._plans.get(half)
        if plan is None or plan[0] is not arenas or plan[1] != contributions:
            is_tiered = isinstance(self._collective, TieredCollective)
            if is_tiered or not all(map(_is_reduced_on_host, arenas)):
                return average(arenas, contributions, self._collective)
            plan = self._plans[half] = arenas, contributions, _plan(arenas, contributions)
        self._collective.all_reduce(plan[2])


def _is_reduced_on_host(arena: Arena) -> bool:
    return arena.kind is not Kind.DISCRETE and not arena.is_on_device


def _plan(arenas: Sequence[Arena], contributions: Sequence[Contribution]) -> list[Reduction]:
    return [
        _reduction(arena, span, _weights(arena, span, contributions))
        for arena in arenas
        for span in arena.spans
    ]


def _average_in_tiers(
    arenas: Sequence[Arena], contributions: Sequence[Contribution], collective: TieredCollective
) -> None:
    """Each host takes its own mean, their first workers take the mean of those, and pass it on."""
    local, within, between, onward = collective.local, [], [], []
    for arena, span in ((each, span) for each in arenas for span in each.spans):
        weights = _weights(arena, span, contributions)
        by_host = [weights[host.start : host.stop] for host in collective.hosts]
        if total := sum(own := by_host[collective.host]):
            within.append(_reduction(arena, span, [each / total for each in own]))
        between.append(_reduction(arena, span, list(map(sum, by_host))))
        onward.append(_reduction(arena, span, [1.0] + [0.0] * (local.size - 1)))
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
    # Imported late: numba is slow to load, and neither the caller nor a lone worker needs it.
    from paralleltrain.sync import kernels

    typed = np.array(weights, _ELEMENT_TYPES[dtype])
    return lambda rows, start, stop, out: kernels.mean_in_place(rows, typed, start, stop, out)


def _weights(arena: Arena, span: Span, contributions: Sequence[Contribution]) -> list[float]:
    if arena.kind is Kind.COUNTER:
        return [float(rank in span.holders) for rank in range(len(contributions))]
    return shares_of(contributions, span.holders)


def _reduction(arena: Arena, span: Span, weights: Sequence[float]) -> Reduction:
    element = _ELEMENT_TYPES[arena.dtype]
    if arena.kind is Kind.COUNTER:
        combine: Combine = partial(_largest, [row for row, weight in enumerate(weights) if weight])
    else:
        combine = mean_of(weights, arena.dtype)
    return Reduction(
        arena.values.view(element),
        None if arena.rows is None else arena.rows.view(element),
        arena.staged.view(element),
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
    arenas: Sequence[Arena], contributions: Sequence[Contribution], collective: Collective
) -> None:
    """Each tensor is taken whole from the worker with most steps, among those that changed it."""
    changes = [
        [index, span.start, arena.values[span.start : span.stop].tobytes()]
        for index, arena in enumerate(arenas)
        for span in arena.spans
    ]
    gathered = collective.all_gather(wire.encode(changes))
    # The winner writes last; the lowest rank wins a tie.
    for rank in sorted(range(collective.size), key=lambda r: (contributions[r].steps, -r)):
        for index, start, data in wire.decode(gathered[rank]):
            arenas[index].values.data[start : start + len(data)] = data
    if on_this_host(collective).rank == 0:
        for arena in arenas:
            arena.staged[:] = arena.values
