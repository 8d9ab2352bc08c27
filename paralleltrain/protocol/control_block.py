"""A little shared memory, which either side reads without a message, even from a dead worker."""

import contextlib
import struct
from collections.abc import Iterator, Sequence

from paralleltrain.state.layout import SnapshotId
from paralleltrain.system.shared_memory import Block, map_block

# Each slot has a cache line of its own, and the driver's follows them.
_LINE = 8
_BEATS, _LOADING, _OWN_SHARE_STAGED, _ALL_SHARES_STAGED, _NEXT_POSITION, _READ = range(6)
_STOP, _DISBANDED = range(2)
#: Snapshots are at most so many rounds apart, so that the ring holds all that one commits.
MOST_ROUNDS_PER_SNAPSHOT = 1024
# After those lines, each slot has a ring of reports: a round's number, a length, and the bytes.
_REPORTS, _REPORT_BYTES, _HEADING = MOST_ROUNDS_PER_SNAPSHOT + 256, 256, struct.Struct("<qq")
MOST_REPORT_BYTES = _REPORT_BYTES - _HEADING.size


def control_block_bytes(slots: int) -> int:
    return (slots + 1) * _LINE * 8 + slots * _REPORTS * _REPORT_BYTES


class WorkerStatus:
    """One slot's part of the control block."""

    def __init__(self, cells: memoryview, reports: memoryview, slot: int) -> None:
        self._cells, self._reports, self._first_report = cells, reports, slot * _REPORTS
        self._start = slot * _LINE
        self._drivers = len(cells) - _LINE

    def beat(self) -> None:
        """A sign of life, given only by the thread that trains: a hung step must look silent."""
        self._cells[self._start + _BEATS] += 1

    @property
    def beats(self) -> int:
        return self._cells[self._start + _BEATS]

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Around imports and compiling, which get the deadline of a start."""
        self.beat()
        self._cells[self._start + _LOADING] += 1
        try:
            yield
        finally:
            self.beat()
            self._cells[self._start + _LOADING] -= 1

    @property
    def is_loading(self) -> bool:
        return bool(self._cells[self._start + _LOADING])

    @property
    def position(self) -> int | None:
        """That of the step which is running, if one is."""
        cell = self._cells[self._start + _NEXT_POSITION]
        return cell - 1 if cell else None

    @position.setter
    def position(self, position: int | None) -> None:
        self._cells[self._start + _NEXT_POSITION] = 0 if position is None else position + 1

    def note_read(self, number: int) -> None:
        """The host may now overwrite the group's messages up to this one."""
        self._cells[self._start + _READ] = number

    @property
    def free_half(self) -> int:
        """The half of the snapshot store that this worker did not fill last."""
        return 1 - self._cells[self._start + _OWN_SHARE_STAGED] % 2

    def commit(self, snapshot: SnapshotId, for_all: bool) -> None:
        """Record that this worker has staged its share, and whether it has seen that all have."""
        cell = 2 * snapshot.round + snapshot.half
        self._cells[self._start + _OWN_SHARE_STAGED] = cell
        if for_all:
            self._cells[self._start + _ALL_SHARES_STAGED] = cell

    def keep_report(self, round: int, report: bytes) -> None:
        """Before the round commits. Reports are sent in bulk, so a worker may die with some."""
        start = (self._first_report + round % _REPORTS) * _REPORT_BYTES
        record = _HEADING.pack(round, len(report)) + report
        self._reports[start : start + len(record)] = record

    def kept_report(self, round: int) -> bytes | None:
        """Of a committed round, unless a much later one has taken its place."""
        start = (self._first_report + round % _REPORTS) * _REPORT_BYTES
        number, length = _HEADING.unpack_from(self._reports, start)
        return bytes(self._reports[start + _HEADING.size :][:length]) if number == round else None

    @property
    def stop_requested(self) -> bool:
        return bool(self._cells[self._drivers + _STOP])

    @property
    def is_disbanded(self) -> bool:
        """Whether the group has lost a member, or is to gain one."""
        return bool(self._cells[self._drivers + _DISBANDED])


class ControlBlock:
    def __init__(self, fd: int, block: Block, slots: int) -> None:
        memory, split = map_block(fd, block), (slots + 1) * _LINE * 8
        self._cells, self._reports = memory[:split].data.cast("q"), memory[split:].data
        self._drivers = slots * _LINE
        self.statuses = [WorkerStatus(self._cells, self._reports, slot) for slot in range(slots)]

    def committed(self, members: Sequence[int]) -> SnapshotId:
        """The last round of these slots that is known to be whole on the snapshot store."""
        slowest = min(self._cells[slot * _LINE + _OWN_SHARE_STAGED] for slot in members)
        seen = (self._cells[slot * _LINE + _ALL_SHARES_STAGED] for slot in members)
        return SnapshotId(*divmod(max(slowest, *seen), 2))

    def read_by_all(self, members: Sequence[int]) -> int:
        return min(map(self._cells[_READ::_LINE].tolist().__getitem__, members))

    def request_stop(self, requested: bool) -> None:
        self._cells[self._drivers + _STOP] = requested

    def disband(self) -> None:
        self._cells[self._drivers + _DISBANDED] = True

    def begin_group(self) -> None:
        """Rounds count from 1 again. No worker may be in one."""
        self._cells[self._drivers + _DISBANDED] = False
        for status in self.statuses:
            status.commit(SnapshotId(0, 0), for_all=True)

    def vacate(self, slot: int) -> None:
        """Forget what a dead worker was doing, but not what it has staged."""
        self._cells[slot * _LINE + _LOADING] = self._cells[slot * _LINE + _NEXT_POSITION] = 0

    def close(self) -> None:
        self._cells.release()
        self._reports.release()
