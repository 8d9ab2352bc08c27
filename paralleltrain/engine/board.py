"""A few shared integers, which either side reads without a message, even from a dead worker."""

from paralleltrain.transport.memory import Block, map_block

# Each slot has a cache line of its own, and the caller's follows them.
_LINE = 8
_BEATS, _LOADING, _COMMITTED = range(3)


def board_bytes(workers: int) -> int:
    return (workers + 1) * _LINE * 8


class Board:
    def __init__(self, fd: int, block: Block, workers: int) -> None:
        self._cells = map_block(fd, block).data.cast("q")
        self._stop = workers * _LINE

    def beat(self, slot: int) -> None:
        """A sign of life, given only by the thread that trains: a hung step must look silent."""
        self._cells[slot * _LINE + _BEATS] += 1

    def beats(self, slot: int) -> int:
        return self._cells[slot * _LINE + _BEATS]

    def set_loading(self, slot: int, loading: bool) -> None:
        self.beat(slot)
        self._cells[slot * _LINE + _LOADING] = loading

    def is_loading(self, slot: int) -> bool:
        return bool(self._cells[slot * _LINE + _LOADING])

    def commit(self, slot: int, round_number: int) -> None:
        """Record that this worker has seen every share of the round staged."""
        self._cells[slot * _LINE + _COMMITTED] = round_number

    @property
    def committed_round(self) -> int:
        return max(self._cells[_COMMITTED : self._stop : _LINE])

    @property
    def stop_requested(self) -> bool:
        return bool(self._cells[self._stop])

    @stop_requested.setter
    def stop_requested(self, requested: bool) -> None:
        self._cells[self._stop] = requested

    def close(self) -> None:
        self._cells.release()
