"""A run's directory at a URL. Its checkpoints are the same folders as on a disk.

Nothing can be renamed, so a checkpoint's index comes last and goes first. While a folder is being
filled or emptied, a marker lies beside it, which tells a leftover from a damaged checkpoint.
"""

import contextlib
import logging
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from paralleltrain.checkpoint import checkpoint, files, reuse
from paralleltrain.checkpoint.checkpoint import INDEX, folder_name
from paralleltrain.checkpoint.directory import PARTIAL, BaseDirectory
from paralleltrain.checkpoint.remote.lease import Lease
from paralleltrain.checkpoint.remote.store import Entry, Store
from paralleltrain.checkpoint.remote.transfers import Download, Scratch, UnwantedError, Upload
from paralleltrain.errors import CheckpointError
from paralleltrain.system.urls import Url

logger = logging.getLogger("paralleltrain")

_MARKER = re.compile(rf"{re.escape(PARTIAL)}([0-9]+)-.*")
_MOST_LOADS = 5


class _Contents(NamedTuple):
    #: The numbers of the checkpoints, damaged ones too, in order.
    numbers: list[int]
    #: The number that each marker is about.
    markers: dict[str, int]


class RemoteDirectory(BaseDirectory):
    path: Url

    def __init__(self, path: Url, keep: int | None, keep_every: int | None) -> None:
        super().__init__(path, keep, keep_every)
        self._store = Store(path)
        self._lease = Lease(self._store)
        #: The highest number that any upload has had. None is used twice, as a writer that has
        #: been given up may still be sending.
        self._highest_begun = 0
        #: Uploads that have failed here, though their index may have arrived.
        self._failed: set[int] = set()
        self._has_leftovers = False
        #: The files of checkpoints that were written or read here, as they were then.
        self._checked: dict[int, dict[str, Entry]] = {}
        self._damaged: set[int] = set()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if self._is_one_checkpoint():
            raise CheckpointError(
                f"{self.path} is one checkpoint. Give the directory above it, whose newest "
                "checkpoint is the one that is resumed."
            )
        self._lease = Lease(self._store)
        try:
            self._lease.acquire()
            contents = self._contents()
            self._recent, self.newest = list(contents.numbers), max(contents.numbers, default=0)
            self._highest_begun = max([self.newest, *contents.markers.values()])
            self._remove_leftovers(contents)
            yield
        finally:
            self._lease.release()

    def load(self) -> checkpoint.Checkpoint | None:
        # A run that is going on may remove what is being read, once it has a newer one.
        for _ in range(_MOST_LOADS):
            numbers = self._contents().numbers
            try:
                return self._load_among(numbers)
            except CheckpointError:
                if self._contents().numbers == numbers:
                    raise
        raise CheckpointError(
            f"Checkpoints in {self.path} are replaced sooner than one can be read. Have the run "
            "keep more of them, or save less often."
        )

    def load_itself_or_newest(self) -> checkpoint.Checkpoint | None:
        if not self._is_one_checkpoint():
            return self.load()
        with contextlib.closing(Download(self._store, "")) as download:
            return download.read()

    def newest_outline(self) -> dict[str, Any] | None:
        for number in reversed(self._contents().numbers):
            with contextlib.suppress(files.DamagedError), self._download(number) as download:
                return download.outline()
        return None

    def add(self, packed: checkpoint.Packed, is_wanted: Callable[[], bool] = lambda: True) -> None:
        number = self._highest_begun = self._next_number()
        marker, had_leftovers = _new_marker(number), self._has_leftovers
        self._has_leftovers = True
        try:
            # In this order, a rival either sees the marker or is seen to have taken over.
            self._store.make_folder()
            self._store.write(marker, b"")
            self._keep_lease(marker)
            self._failed.add(number)
            self._upload(number, packed, is_wanted)
        except UnwantedError:
            return
        self._failed.remove(number)
        self.newest = number
        self._recent.append(number)
        logger.info("Saved %s", self.path / folder_name(number))
        with contextlib.suppress(CheckpointError):  # The next save tries again.
            self._store.remove(marker)
            self._has_leftovers = False
        self._remove_old()
        if had_leftovers:
            self._remove_leftovers()
        self._checked = {n: self._checked[n] for n in self._recent if n in self._checked}

    def _upload(
        self, number: int, packed: checkpoint.Packed, is_wanted: Callable[[], bool]
    ) -> None:
        folder = folder_name(number)
        self._store.make_folder(folder)
        with contextlib.closing(Scratch()) as scratch:
            upload = Upload(scratch.path, self._store, folder, self._copyable(), is_wanted)
            try:
                checkpoint.write(upload, packed)
            except OSError as error:
                raise CheckpointError(
                    f"{files.write_failure(scratch.path.parent, error)} Checkpoints pass through "
                    f"it on their way to {self.path}, and TMPDIR chooses another."
                ) from error
            arrived = upload.check_arrival()
            if not self._lease.is_held():
                raise CheckpointError(f"{self.path} was deleted or taken over during an upload.")
            upload.commit()
        self._listings[number], self._checked[number] = upload.listing, arrived

    def _next_number(self) -> int:
        """If a failed upload has spent a number that was to be kept, the next such one."""
        every = self._keep_every or 1
        if self._highest_begun // every > self.newest // every:
            return (self._highest_begun // every + 1) * every
        return self._highest_begun + 1

    def _keep_lease(self, marker: str) -> None:
        if self._lease.is_held():
            return
        try:
            self._lease.acquire_again()
            highest = max(set(self._contents().numbers) - self._failed, default=0)
            if highest > self.newest or (highest and not self._is_as_known(highest)):
                self._lease.withdraw()
                raise CheckpointError(
                    f"Another run has saved to {self.path} since this one did. Give each run a "
                    "directory of its own."
                )
        except CheckpointError:
            with contextlib.suppress(CheckpointError):
                self._store.remove(marker)
            raise

    def _copyable(self) -> dict[str, tuple[str, str, Entry]]:
        """The newest checkpoint's files that have not changed since they were checked."""
        if not (checked := self._checked.get(self.newest)):
            return {}
        folder, listing = folder_name(self.newest), self._listing(self.newest)
        return {
            name: (f"{folder}/{name}", listing[name], entry)
            for name, entry in self._store.entries(folder).items()
            if name in listing and checked.get(name) == entry
        }

    def _is_one_checkpoint(self) -> bool:
        return INDEX in self._store.entries()

    def _contents(self) -> _Contents:
        names = self._store.entries()
        markers = {name: int(match[1]) for name in names if (match := _MARKER.fullmatch(name))}
        numbers = set(checkpoint.numbers_among(names))
        for number in numbers & {*markers.values()}:
            try:
                self._read_listing(number)
            except files.DamagedError:
                numbers.remove(number)
        return _Contents(sorted(numbers), markers)

    def _remove_leftovers(self, contents: _Contents | None = None) -> None:
        try:
            numbers, markers = contents or self._contents()
            for marker, number in markers.items():
                if number > self._highest_begun:  # A rival has taken over.
                    continue
                if number not in numbers or number in self._failed:
                    self._store.abort_uploads(folder_name(number))
                    self._empty(number)
                # A copy of a local directory has whole folders under such names.
                entry = self._store.entry(marker)
                is_folder = entry is not None and entry.is_folder
                (self._store.remove_folder if is_folder else self._store.remove)(marker)
        except CheckpointError as error:
            self._has_leftovers = True
            logger.warning("An unfinished upload stays for now. %s", error)

    def _empty(self, number: int) -> None:
        self._store.remove(f"{folder_name(number)}/{INDEX}")
        self._store.remove_folder(folder_name(number))

    def _remove(self, number: int) -> None:
        try:
            self._store.write(marker := _new_marker(number), b"")
            self._empty(number)
            self._store.remove(marker)
        except CheckpointError as error:
            logger.warning("An old checkpoint stays for now. %s", error)
            self._recent.insert(0, number)
            self._has_leftovers = True

    def _read(self, number: int) -> checkpoint.Checkpoint:
        try:
            with self._download(number) as download:
                self._listings[number] = download.listing()
                found = download.read()
        except files.DamagedError:
            self._damaged.add(number)
            raise
        self._checked[number] = download.entries
        return found

    def _read_listing(self, number: int) -> reuse.Listing:
        with self._download(number) as download:
            return download.listing()

    def _is_whole(self, number: int) -> bool:
        """Without a download, it is known only that its files are there, and as they were."""
        if number in self._damaged or not (listing := self._listing(number)):
            return False
        try:
            entries = self._store.entries(folder_name(number))
        except CheckpointError:
            return False
        checked = self._checked.get(number, {})
        return listing.keys() <= entries.keys() and checked.items() <= entries.items()

    def _download(self, number: int) -> contextlib.AbstractContextManager[Download]:
        return contextlib.closing(Download(self._store, folder_name(number)))


def _new_marker(number: int) -> str:
    return f"{PARTIAL}{number}-{secrets.token_hex(4)}"
