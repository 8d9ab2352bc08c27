"""Writing files so that they survive a crash, and putting what goes wrong into words."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from paralleltrain.errors import CheckpointError
from paralleltrain.system import writing
from paralleltrain.system.urls import Location

_CHUNK_BYTES = 1 << 22
_MOST_READS = 100


class DamagedError(CheckpointError):
    """A file is missing, truncated or altered."""


def write_tensors(
    path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None
) -> None:
    # safetensors may replace the file by one that only its owner can read.
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(tensors, path, metadata)
    except safetensors.SafetensorError as error:
        if code := re.search(r"\(os error ([0-9]+)\)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise OSError(str(error)) from error
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        path.chmod(mode)
    sync(path)


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], Mapping[str, str]]:
    """safetensors opens a file twice, so one that is replaced meanwhile is read again."""
    with blaming(path):
        for _ in range(_MOST_READS):
            before = _identity(path)
            try:
                with safetensors.safe_open(path, "pt") as file:
                    if _identity(path) == before:
                        names = file.keys()
                        return {
                            name: file.get_tensor(name) for name in names
                        }, file.metadata() or {}
            except (safetensors.SafetensorError, RuntimeError):
                if _identity(path) == before:
                    raise
    raise CheckpointError(f"Could not read {path}, as another program keeps writing it.")


def write_bytes(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    sync(path)


def sync(path: Path) -> None:
    """Wait until a file, or the names in a folder, are on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the data in the drive's cache.
            with contextlib.suppress(OSError):  # Not every file system has it.
                fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(fd)


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def verify(path: Path, digest: str) -> None:
    with blaming(path):
        if sha256(path) != digest:
            raise ValueError("its checksum does not match")


def discard(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def blaming(path: Location) -> Iterator[None]:
    """Around reading a file. One that cannot be read just now does not count as damaged."""
    try:
        yield
    except CheckpointError:
        raise
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise DamagedError(f"{path} is missing.") from None
    except OSError as error:
        raise CheckpointError(f"Could not read {path}: {error.strerror or error}.") from error
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise DamagedError(f"{path} is truncated or altered ({error}).") from error


def check_version(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise CheckpointError(
            f"{path} has format version {version}, and this paralleltrain reads versions up to "
            f"{newest}. Upgrade paralleltrain."
        )


def write_failure(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(writing.failure_text(path, error))


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns
