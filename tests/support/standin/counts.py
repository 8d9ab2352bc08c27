"""Reads the journals in which processes note what they do with the stand-in."""

import collections
import os
import struct
from typing import NamedTuple

#: The live and the peak bytes.
_HEADER = struct.Struct("qq")
_TO_HOST = ("blocking_to_host", "async_to_host")
_TO_DEVICE = ("blocking_to_device", "pageable_to_device", "async_to_device")
#: These leave the device idle. In one of the `lagging_waits`, it has later work to go on with.
_WAITS = ("device_waits", "stream_waits", "event_waits")
_OTHERS = ("side_stream_to_device", "between_devices", "pinned_allocations", "seedings", "races")
_KINDS = (*_TO_HOST, *_TO_DEVICE, *_WAITS, *_OTHERS, "backward_passes", "lagging_waits")


class Entry(NamedTuple):
    kind: str
    size: int
    #: The operator, and for whatever blocks, the line of Python that called it.
    what: str


class Counts:
    """Has an attribute for each kind of entry: how many there were."""

    def __init__(self, entries):
        self.entries = entries
        for kind in _KINDS:
            setattr(self, kind, sum(entry.kind == kind for entry in entries))
        self.waits = sum(entry.kind in _WAITS for entry in entries)
        self.bytes_to_host = sum(entry.size for entry in entries if entry.kind in _TO_HOST)
        self.bytes_to_device = sum(entry.size for entry in entries if entry.kind in _TO_DEVICE)

    def steps(self, first, last):
        """From the start of one backward pass to that of a later one. They count from 0."""
        starts = [at for at, entry in enumerate(self.entries) if entry.kind == "backward_passes"]
        return Counts(self.entries[starts[first] : starts[last]])

    def __repr__(self):
        tally = collections.Counter(f"{entry.kind} {entry.what}".strip() for entry in self.entries)
        return "; ".join(f"{count} {name}" for name, count in sorted(tally.items())) or "nothing"


class ProcessCounts(Counts):
    def __init__(self, journal, start):
        with open(journal, "rb") as file:
            self.live_bytes, self.peak_bytes = _HEADER.unpack(file.read(_HEADER.size))
            file.seek(start)
            lines = [line.split("\t") for line in file.read().decode().split("\n")[:-1]]
        super().__init__([Entry(kind, int(size), what) for kind, size, what in lines])
        self.pid = int(journal.name)


class Counting:
    """Afterwards, `here` has this process's counts, and `workers` those of the others, by pid."""

    def __init__(self, folder):
        self._folder = folder

    def _journals(self):
        found = [each for each in self._folder.iterdir() if each.stat().st_size >= _HEADER.size]
        return sorted(found, key=lambda journal: int(journal.name))

    def __enter__(self):
        self._starts = {}
        for journal in self._journals():
            with open(journal, "r+b", buffering=0) as file:
                os.pwrite(file.fileno(), file.read(8), 8)  # The peak starts from what is live.
                self._starts[journal] = file.seek(0, os.SEEK_END)
        return self

    def __exit__(self, *_):
        found = [
            ProcessCounts(each, self._starts.get(each, _HEADER.size)) for each in self._journals()
        ]
        (self.here,) = [each for each in found if each.pid == os.getpid()]
        self.workers = [each for each in found if each is not self.here and each.entries]
