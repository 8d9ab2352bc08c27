"""What a checkpoint has in common with the one before is a hard link, and so is stored once."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import torch

from paralleltrain.checkpoint import files
from paralleltrain.errors import CheckpointError
from paralleltrain.serialization.tensors import dtype_name, tensor_bytes

#: Less than this is not worth a file of its own.
LEAST_FILE_BYTES = 1 << 18
# File times are coarse, so a file that is younger could still change unseen.
_SETTLED_NANOSECONDS = 20_000_000

Tensors = dict[str, torch.Tensor]
#: The SHA-256 of each file in a folder, by name.
Listing = Mapping[str, str]


class Verifier:
    """Checks files against their checksums, and reads one again only if it has been modified."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], str] = {}
        self._known_before: dict[tuple[int, ...], str] = {}

    def sha256(self, path: Path) -> str:
        status = path.stat()
        key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        is_settled = time.time_ns() - status.st_mtime_ns > _SETTLED_NANOSECONDS
        digest = self._known.get(key) or self._known_before.get(key) or files.sha256(path)
        if is_settled:
            self._known[key] = digest
        return digest

    def is_intact(self, path: Path, digest: str) -> bool:
        try:
            return self.sha256(path) == digest
        except (OSError, CheckpointError):
            return False

    def forget_unused(self) -> None:
        """Those that have not been asked about since the last call."""
        self._known_before, self._known = self._known, {}


class Writer:
    """Fills one checkpoint's folder. `earlier` has the files that it may link to, by name."""

    def __init__(
        self, folder: Path, earlier: Mapping[str, tuple[Path, str]], verifier: Verifier
    ) -> None:
        self.folder, self._earlier, self._verifier = folder, earlier, verifier
        self.listing: dict[str, str] = {}

    def write(self, name: str, write: Callable[[Path], object]) -> str:
        """Returns the file's checksum."""
        write(path := self.folder / name)
        self.listing[name] = self._verifier.sha256(path)
        return self.listing[name]

    def link_or_write(self, name: str, write: Callable[[Path], object]) -> str:
        """The name must be derived from the content."""
        if name in self._earlier and self._verifier.is_intact(*self._earlier[name]):
            source, digest = self._earlier[name]
            try:
                os.link(source, self.folder / name)
            except OSError:  # Not every file system has links, and their number is limited.
                return self.write(name, write)
            self.listing[name] = digest
            return digest
        return self.write(name, write)

    def add_frozen(self, stem: str, tensors: Tensors) -> str:
        """Returns the file's name."""
        name = f"{stem}-{_content_id(tensors)}.safetensors"
        self.link_or_write(name, lambda path: files.write_tensors(path, tensors, {"format": "pt"}))
        return name


def frozen_groups(tensors: Tensors, frozen: Collection[str]) -> list[Tensors]:
    """A group for each large tensor, which may change alone, and one for all the small ones."""
    found = {name: each for name, each in tensors.items() if name in frozen}
    small = {name: each for name, each in found.items() if each.nbytes < LEAST_FILE_BYTES}
    groups = [{name: each} for name, each in found.items() if name not in small]
    return groups + [small] * (size_of(small) >= LEAST_FILE_BYTES)


def size_of(tensors: Tensors) -> int:
    return sum(each.nbytes for each in tensors.values())


def _content_id(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name, each in tensors.items():
        digest.update(json.dumps([name, dtype_name(each.dtype), list(each.shape)]).encode())
        digest.update(tensor_bytes(each).data)
    return digest.hexdigest()[:32]
