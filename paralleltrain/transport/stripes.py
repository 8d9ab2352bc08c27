"""An all-reduce by messages: a reduce-scatter and then an all-gather, of one stripe at a time."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from paralleltrain.transport.collective import Reduction

#: Flat arrays, for each peer's rank.
Parts = Mapping[int, Sequence[np.ndarray]]


class Stripe:
    """Worker `rank`'s part in some reductions.

    It sends `theirs`, and gets arrays like `own`. It sends what `combine` makes of those, and gets
    arrays like `theirs` to `store`.
    """

    def __init__(self, reductions: Sequence[Reduction], rank: int, size: int) -> None:
        self._reductions, self._rank, self._size = reductions, rank, size
        self.theirs = {
            worker: [each.values[slice(*each.share(worker, size))] for each in reductions]
            for worker in range(size)
        }
        self._share = self.theirs.pop(rank)
        self.own = dict.fromkeys(self.theirs, self._share)

    def combine(self, arrived: Parts) -> Parts:
        received = {
            peer: [np.require(each, requirements=["ALIGNED", "WRITEABLE"]) for each in parts]
            for peer, parts in arrived.items()
        }
        for index, reduction in enumerate(self._reductions):
            start, stop = reduction.share(self._rank, self._size)
            rows = [received[peer][index] for peer in self.theirs]
            rows.insert(self._rank, self._share[index])
            reduction.combine(rows, 0, stop - start, reduction.snapshot[start:stop])
        # Not the values themselves, which training may change while they are on their way.
        return received

    def store(self, arrived: Parts) -> None:
        for peer, results in arrived.items():
            for share, result in zip(self.theirs[peer], results, strict=True):
                share[:] = result


def cut(reductions: Sequence[Reduction], most_bytes: int) -> Iterator[list[Reduction]]:
    """The reductions, cut and grouped so that no group exceeds the size. There is always one."""
    stripe: list[Reduction] = []
    room = most_bytes
    for reduction in reductions:
        itemsize = reduction.values.itemsize
        for start in range(reduction.start, reduction.stop, most_bytes // itemsize):
            stop = min(start + most_bytes // itemsize, reduction.stop)
            if (size := (stop - start) * itemsize) > room:
                yield stripe
                stripe, room = [], most_bytes
            stripe.append(reduction._replace(start=start, stop=stop))
            room -= size
    yield stripe
