"""Replacing a file in one step, and saying why one could not be written."""

import contextlib
import errno
import hashlib
import os
import platform
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

_PARTIAL = ".partial-file-"
_UNIQUE_NAME = re.compile(r"([0-9a-f]{8})-([0-9]{1,9})-[0-9a-f]{8}")
# Whether a process of another machine lives cannot be told, but none writes one file for so long.
_ABANDONED_SECONDS = 24 * 3600
_FIXES = {
    errno.ENOSPC: "Free some space, or use another disk.",
    errno.EDQUOT: "Free some of your quota, or use another disk.",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or use another file system.",
    errno.EACCES: "Check the permissions, or choose another path.",
    errno.EPERM: "Check the permissions, or choose another path.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
    **dict.fromkeys(
        (errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP),
        "Choose another path.",
    ),
}


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file of the caller's alone to write, which then takes the place of `path`."""
    # A folder, as some libraries go by the file's name, or put a temporary file next to it.
    folder = partial_folder(path.parent)
    try:
        yield folder / path.name
        (folder / path.name).replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def partial_folder(parent: Path, mode: int = 0o777) -> Path:
    """A new one. If this process is killed, a later call removes it."""
    _remove_abandoned(parent)
    (folder := parent / f"{_PARTIAL}{unique_name()}").mkdir(mode)
    return folder


def unique_name() -> str:
    """It tells which process has made it."""
    return f"{_machine()}-{os.getpid()}-{secrets.token_hex(4)}"


def has_ended(name: str) -> bool:
    """Whether the process that made this `unique_name` is known to have ended."""
    match = _UNIQUE_NAME.fullmatch(name)
    return match is not None and match[1] == _machine() and not _is_alive(int(match[2]))


def is_of_ended_writer(name: str) -> bool:
    return name.startswith(_PARTIAL) and has_ended(name.removeprefix(_PARTIAL))


def failure_text(path: Path, error: OSError) -> str:
    """The cause, and a fix only where the cause has one."""
    cause = str(error.strerror or error).rstrip(".")
    return f"Could not write {path}: {cause}. {_FIXES.get(error.errno or 0, '')}".rstrip()


def _machine() -> str:
    """Tells apart the places within which a process id means one process."""
    name = platform.node()
    with contextlib.suppress(OSError):
        name += os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(name.encode()).hexdigest()[:8]


def _remove_abandoned(directory: Path) -> None:
    """What writers have left that were killed."""
    for folder in directory.glob(f"{_PARTIAL}*"):
        with contextlib.suppress(OSError):
            if _UNIQUE_NAME.fullmatch(folder.name.removeprefix(_PARTIAL)) and (
                is_of_ended_writer(folder.name)
                or time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS
            ):
                shutil.rmtree(folder)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # It is another user's.
        pass
    return True
