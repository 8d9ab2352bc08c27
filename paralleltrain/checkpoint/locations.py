"""The same operations on a path and on a URL."""

import contextlib
import os
from pathlib import Path
from typing import Any

from paralleltrain.checkpoint import checkpoint
from paralleltrain.checkpoint.directory import BaseDirectory, Directory
from paralleltrain.checkpoint.remote import transfers
from paralleltrain.checkpoint.remote.directory import RemoteDirectory
from paralleltrain.checkpoint.remote.store import Store
from paralleltrain.system.urls import Location, Url


def exists(location: Location) -> bool:
    if isinstance(location, Url):
        return Store(location).entry() is not None
    return os.path.exists(location)


def is_folder(location: Location) -> bool:
    if isinstance(location, Url):
        return (entry := Store(location).entry()) is not None and entry.is_folder
    return location.is_dir()


def reading(file: Location) -> contextlib.AbstractContextManager[Path]:
    """The file itself, or a copy of it."""
    return transfers.downloaded(file) if isinstance(file, Url) else contextlib.nullcontext(file)


def writing(file: Location) -> contextlib.AbstractContextManager[Path]:
    """The file itself, or one that is uploaded afterwards."""
    return transfers.uploading(file) if isinstance(file, Url) else contextlib.nullcontext(file)


def directory_at(location: Location, keep: int | None, keep_every: int | None) -> BaseDirectory:
    if isinstance(location, Url):
        return RemoteDirectory(location, keep, keep_every)
    return Directory(location, keep, keep_every)


def newest_checkpoint(folder: Location) -> checkpoint.Checkpoint | None:
    """That one checkpoint, or the newest whole one in a directory of them."""
    if isinstance(folder, Url):
        return RemoteDirectory(folder, None, None).load_itself_or_newest()
    if (folder / checkpoint.INDEX).exists():
        return checkpoint.read(folder)
    return Directory(folder, None, None).load()


def newest_outline(directory: Location) -> dict[str, Any] | None:
    """As `checkpoint.newest_outline`."""
    if isinstance(directory, Url):
        return RemoteDirectory(directory, None, None).newest_outline()
    return checkpoint.newest_outline(directory)
