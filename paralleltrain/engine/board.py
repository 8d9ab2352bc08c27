"""A few shared integers, which either side reads without a message, even from a dead worker."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from paralleltrain.transport.memory import Block, map_block

# Each slot has a cache line of its own, and the caller's follows them.
_LINE = 8
_BEATS, _LOADING, _OWN_SHARE_STAGED, _ALL_SHARES_STAGED = range(4)


def board_bytes(workers: int) -> int:
    return (workers + 1) * _LINE * 8


class Mark(NamedTuple):
    """A round, and which of the stage's two halves holds it."""

    round: int
    half: int


class Board:
    def __init__(self, fd: int, block: Block, workers: int) -> None:
        self._cells = map_block(fd, block).data.cast("q")
        self._stop = workers * _LINE

    def beat(self, slot: int) -> None:
        """A sign of life, given only by the thread that trains: a hung step must look silent."""
        self._cells[slot * _LINE + _BEATS] += 1

    def beats(self, slot: int) -> int:
        return self._cells[slot * _LINE + _BEATS]

    @contextlib.contextmanager
    def loading(self, slot: int) -> Iterator[None]:
        """Around imports and compiling, which get the deadline of a start."""
        self.beat(slot)
        self._cells[slot * _LINE + _LOADING] += 1
        yield
        self.beat(slot)
        self._cells[slot * _LINE + _LOADING] -= 1

    def is_loading(self, slot: int) -> bool:
        return bool(self._cells[slot * _LINE + _LOADING])

    def free_half(self, slot: int) -> int:
        """The half of the stage that this worker did not fill last."""
        return 1 - self._cells[slot * _LINE + _OWN_SHARE_STAGED] % 2

    def commit(self, slot: int, mark: Mark, for_all: bool) -> None:
        """Record that this worker has staged its share, and whether it has seen that all have."""
        cell = 2 * mark.round + mark.half
        self._cells[slot * _LINE + _OWN_SHARE_STAGED] = cell
        if for_all:
            self._cells[slot * _LINE + _ALL_SHARES_STAGED] = cell

    @property
    def committed(self) -> Mark:
        """The last round that is known to be whole on the stage."""
        slowest = min(self._cells[_OWN_SHARE_STAGED : self._stop : _LINE])
        return Mark(*divmod(max(slowest, *self._cells[_ALL_SHARES_STAGED : self._stop : _LINE]), 2))

    @property
    def stop_requested(self) -> bool:
        return bool(self._cells[self._stop])

    @stop_requested.setter
    def stop_requested(self, requested: bool) -> None:
        self._cells[self._stop] = requested

    def close(self) -> None:
        self._cells.release()
