"""The files at and below a URL. Every call is bounded in time, and no error shows a credential."""

import contextlib
import errno
import posixpath
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from paralleltrain import checks
from paralleltrain.checkpoint.files import DamagedError
from paralleltrain.errors import CheckpointError
from paralleltrain.system.urls import Url

CALL_SECONDS = 120.0
_LEAST_BYTES_PER_SECOND = 1 << 18
#: These have no folders to make, and show an object only once all of it has arrived.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss", "oci"}
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "modify", "created")
_Result = TypeVar("_Result")


class MissingError(DamagedError):
    """There is no such file, folder or bucket."""


class Entry(NamedTuple):
    is_folder: bool
    size: int
    #: It changes when the file is written again, as far as the store tells.
    version: tuple[Any, ...]


class Store:
    """Names are relative to the URL, and "" is the URL itself. For one thread at a time."""

    def __init__(self, url: Url, seconds: float | None = None) -> None:
        self.url = url
        self.has_folders = url.protocols[0] not in _OBJECT_STORES
        self._seconds = seconds or CALL_SECONDS
        self._connection: tuple[Any, str] | None = None

    def entry(self, name: str = "") -> Entry | None:
        with contextlib.suppress(MissingError):
            return _entry(self._call("read", name, lambda fs, path: fs.info(path)))
        return None

    def entries(self, folder: str = "") -> dict[str, Entry]:
        def list_folder(fs: Any, path: str) -> dict[str, Entry]:
            found = {each["name"].strip("/"): each for each in fs.ls(path, detail=True)}
            # Some tools store an empty object for the folder itself.
            found.pop(path.strip("/"), None)
            return {posixpath.basename(name): _entry(each) for name, each in found.items()}

        with contextlib.suppress(MissingError):
            return self._call("read", folder, list_folder)
        return {}

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(MissingError):
            return self._call("read", name, lambda fs, path: fs.cat_file(path))
        return None

    def download(self, name: str, target: Path, size: int) -> None:
        self._call("read", name, lambda fs, path: fs.get_file(path, str(target)), size)

    def write(self, name: str, data: bytes) -> None:
        self._call("write", name, lambda fs, path: fs.pipe_file(path, data))

    def upload(self, source: Path, name: str) -> None:
        size = source.stat().st_size
        self._call("write", name, lambda fs, path: fs.put_file(str(source), path), size)

    def copy(self, source: str, name: str, size: int) -> None:
        """Within the store. Not every one can."""
        self._call(
            "write", name, lambda fs, path: fs.cp_file(_beside(path, name, source), path), size
        )

    def rename(self, source: str, name: str, size: int) -> None:
        self._call("write", name, lambda fs, path: fs.mv(_beside(path, name, source), path), size)

    def make_folder(self, name: str = "") -> None:
        if self.has_folders:  # In S3 it would make a bucket of a misspelt name.
            self._call("write", name, lambda fs, path: fs.makedirs(path, exist_ok=True))

    def remove(self, name: str) -> None:
        self._call("remove", name, lambda fs, path: fs.rm_file(path))

    def remove_folder(self, folder: str) -> None:
        # File by file, as fsspec's own way reads a path as a pattern, and hides S3's refusals.
        for name, entry in self.entries(folder).items():
            (self.remove_folder if entry.is_folder else self.remove)(f"{folder}/{name}")
        if self.has_folders:
            self._call("remove", folder, lambda fs, path: fs.rmdir(path))

    def abort_uploads(self, folder: str) -> None:
        """S3 keeps, and charges for, the parts of an unfinished upload, which no listing shows."""

        def abort(fs: Any, path: str) -> None:
            bucket, key, _ = fs.split_path(path)
            found = fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{key}/")
            for each in found.get("Uploads", ()):
                ids = {"Key": each["Key"], "UploadId": each["UploadId"]}
                fs.call_s3("abort_multipart_upload", Bucket=bucket, **ids)

        if self.url.protocols[0] in ("s3", "s3a"):
            with contextlib.suppress(CheckpointError):  # It takes permissions of its own.
                self._call("remove", folder, abort)

    def _call(
        self, verb: str, name: str, action: Callable[[Any, str], _Result], size: int = 0
    ) -> _Result:
        """In a thread, as fsspec has no time limit that all of its file systems keep."""
        # A connection that has failed, or may still be in use, is not used again.
        connection, self._connection = self._connection, None
        outcome: dict[str, Any] = {}

        def run() -> None:
            try:
                fs, root = outcome["connection"] = connection or _connect(self.url)
                fs.invalidate_cache()
                outcome["result"] = action(fs, posixpath.join(root, name) if name else root)
            except Exception as error:
                outcome["error"] = error

        seconds = self._seconds + size / _LEAST_BYTES_PER_SECOND
        thread = threading.Thread(target=run, name="paralleltrain-store", daemon=True)
        thread.start()
        thread.join(seconds)
        if thread.is_alive():
            raise CheckpointError(
                f"Could not {verb} {self.url / name}: the store has not finished within "
                f"{seconds:.0f} s. Check the connection to it."
            )
        error = outcome.get("error")
        is_missing = isinstance(error, FileNotFoundError) and verb != "write"
        if error is None or is_missing:
            self._connection = outcome.get("connection")
        if is_missing and verb == "read":
            raise MissingError(f"{self.url / name} is missing.")
        if error is not None and not is_missing:
            # Not chained, since a traceback would show the URL in full.
            cause = self.url.hide_in(_cause(error))
            raise CheckpointError(f"Could not {verb} {self.url / name}: {cause}.{_fix(error)}")
        return outcome.get("result")  # type: ignore[return-value]


def _connect(url: Url) -> tuple[Any, str]:
    fsspec = checks.optional_module("fsspec", "A URL", extra="fsspec")
    # Asynchronous ones are slow to make, and safe to share between threads. Others may not be.
    is_shared = fsspec.get_filesystem_class(url.protocols[0]).async_impl
    return fsspec.core.url_to_fs(url.in_full(), skip_instance_cache=not is_shared)


def _beside(path: str, name: str, other: str) -> str:
    """The path of `other`, where `path` is that of `name`."""
    return path.removesuffix(name) + other


def _entry(info: Mapping[str, Any]) -> Entry:
    version = tuple(map(info.get, _VERSION_KEYS))
    return Entry(info["type"] == "directory", int(info.get("size") or 0), version)


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _fix(error: Exception) -> str:
    if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        return " Check the credentials, and that they may list, read, write and delete there."
    if isinstance(error, FileNotFoundError):
        return " Check the URL, and that its bucket exists."
    if isinstance(error, NotImplementedError):
        return " This kind of store cannot do that, so use another."
    if getattr(error, "errno", None) == errno.ENOSPC:
        return " Files pass through the temporary folder, which TMPDIR can move to another disk."
    return ""
