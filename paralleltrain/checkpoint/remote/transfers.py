"""Moving one file or one checkpoint between a store and the temporary folder."""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from paralleltrain.checkpoint import checkpoint, files, reuse
from paralleltrain.checkpoint.checkpoint import INDEX
from paralleltrain.checkpoint.remote.store import Entry, MissingError, Store
from paralleltrain.errors import CheckpointError
from paralleltrain.system import writing
from paralleltrain.system.urls import Url

_MOST_DOWNLOADS = 5


class Scratch:
    """A private folder, which goes when it is closed or no longer referred to."""

    def __init__(self) -> None:
        parent = Path(tempfile.gettempdir())
        try:
            self.path = writing.partial_folder(parent, 0o700)
        except OSError as error:
            raise files.write_failure(parent, error) from error
        self.close = weakref.finalize(self, _remove_own, self.path, os.getpid())


def _remove_own(folder: Path, pid: int) -> None:
    if os.getpid() == pid:  # Not in a fork.
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _naming(url: Url, copy: Path) -> Iterator[None]:
    """Errors about the copy name the original."""
    try:
        yield
    except CheckpointError as error:
        if not isinstance(error.__cause__, OSError):  # That is the local disk's own trouble.
            error.args = (str(error).replace(str(copy), str(url)),)
        raise


@contextlib.contextmanager
def downloaded(url: Url) -> Iterator[Path]:
    """One that is replaced meanwhile is read again, as its ranges could be of both versions."""
    store = Store(url)
    with contextlib.closing(Scratch()) as scratch, _naming(url, copy := scratch.path / "weights"):
        entry = store.entry()
        for _ in range(_MOST_DOWNLOADS):
            if entry is None:
                raise MissingError(f"{url} is missing.")
            store.download("", copy, entry.size)
            before, entry = entry, store.entry()
            if entry == before:
                yield copy
                return
    raise CheckpointError(f"Could not read {url}, as another program keeps writing it.")


@contextlib.contextmanager
def uploading(url: Url) -> Iterator[Path]:
    """A file to write, which then takes the place of the one at the URL in one step."""
    with contextlib.closing(Scratch()) as scratch, _naming(url, copy := scratch.path / url.name):
        yield copy
        store = Store(url.parent)
        if not store.has_folders:
            store.upload(copy, url.name)
            return
        store.make_folder()
        partial = scratch.path.name
        try:
            store.upload(copy, partial)
            store.rename(partial, url.name, copy.stat().st_size)
        except CheckpointError:
            with contextlib.suppress(CheckpointError):
                store.remove(partial)
            raise
        with contextlib.suppress(CheckpointError):
            for name in filter(writing.is_of_ended_writer, store.entries()):
                store.remove(name)


def check_writable(url: Url) -> None:
    """By a trial beside the file, which leaves it as it is."""
    store, trial = Store(url.parent), f".trial-{writing.unique_name()}"
    if (entry := store.entry(url.name)) and entry.is_folder:
        raise CheckpointError(f"{url} is a directory. Add a file's name.")
    store.make_folder()
    store.write(trial, b"")
    with contextlib.suppress(CheckpointError):
        store.remove(trial)


class Download:
    """One checkpoint's folder in a store, whose files are fetched as they are needed."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder, self._scratch = store, folder, Scratch()
        self.entries = store.entries(folder)
        self._is_in_use = False

    def close(self) -> None:
        if not self._is_in_use:
            self._scratch.close()

    def listing(self) -> reuse.Listing:
        self._fetch(INDEX)
        with self._naming():
            return checkpoint.listing(self._scratch.path)

    def read(self) -> checkpoint.Checkpoint:
        self._fetch_listed(lambda name: True)
        with self._naming():
            found = checkpoint.read(self._scratch.path)
        # Tables are read from their files later, so those go only with the result.
        self._is_in_use = bool(found.tables)
        return found._replace(path=self._store.url / self._folder, download=self._scratch)

    def outline(self) -> dict[str, Any]:
        self._fetch_listed(lambda name: name.endswith(".json"))
        with self._naming():
            return checkpoint.outline(self._scratch.path, has_tensors=False)

    def _naming(self) -> contextlib.AbstractContextManager[None]:
        return _naming(self._store.url / self._folder, self._scratch.path)

    def _fetch_listed(self, is_needed: Callable[[str], bool]) -> None:
        names = self.listing()
        for name in sorted(names.keys() - self.entries.keys()):
            raise MissingError(f"{self._store.url / self._folder / name} is missing.")
        for name in filter(is_needed, names):
            self._fetch(name)

    def _fetch(self, name: str) -> None:
        if not (target := self._scratch.path / name).exists():
            size = self.entries[name].size if name in self.entries else 0
            self._store.download(f"{self._folder}/{name}".lstrip("/"), target, size)


class UnwantedError(Exception):
    """The fit has given up waiting for this checkpoint."""


class Upload(reuse.Writer):
    """Sends each file as soon as it is written, so the disk holds one at a time, but not the index.

    Args:
        earlier: The files that the store may copy: for each name, where it is, its checksum and
            its entry.
    """

    def __init__(
        self,
        scratch: Path,
        store: Store,
        target: str,
        earlier: Mapping[str, tuple[str, str, Entry]],
        is_wanted: Callable[[], bool],
    ) -> None:
        super().__init__(scratch / target, {}, reuse.Verifier())
        self._store, self._target, self._copyable = store, target, earlier
        self._is_wanted = is_wanted
        self._sizes: dict[str, int] = {}

    def write(self, name: str, write: Callable[[Path], object]) -> str:
        if not self._is_wanted():
            raise UnwantedError
        digest = super().write(name, write)
        if name != INDEX:
            path = self.folder / name
            self._store.upload(path, f"{self._target}/{name}")
            self._sizes[name] = path.stat().st_size
            path.unlink()
        return digest

    def link_or_write(self, name: str, write: Callable[[Path], object]) -> str:
        if name in self._copyable and self._is_wanted():
            source, digest, entry = self._copyable[name]
            with contextlib.suppress(CheckpointError):
                self._store.copy(source, f"{self._target}/{name}", entry.size)
                self.listing[name], self._sizes[name] = digest, entry.size
                return digest
        return self.write(name, write)

    def check_arrival(self) -> dict[str, Entry]:
        """Returns what the store now has of all files but the index."""
        entries = self._store.entries(self._target)
        for name, size in self._sizes.items():
            if name not in entries or entries[name].size != size:
                raise CheckpointError(
                    f"{self._store.url / self._target / name} did not arrive whole, or was deleted."
                )
        return {name: entries[name] for name in self._sizes}

    def commit(self) -> None:
        if not self._is_wanted():
            raise UnwantedError
        self._store.upload(self.folder / INDEX, f"{self._target}/{INDEX}")
