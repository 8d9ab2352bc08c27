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

_PARTIAL = re.compile(r"\.partial-file-([0-9a-f]{8})-([0-9]{1,9})-[0-9a-f]{8}")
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
    machine = _machine()
    _remove_abandoned(path.parent, machine)
    # A folder, as some libraries go by the file's name, or put a temporary file next to it.
    folder = path.parent / f".partial-file-{machine}-{os.getpid()}-{secrets.token_hex(4)}"
    try:
        folder.mkdir()
        yield folder / path.name
        (folder / path.name).replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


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


def _remove_abandoned(directory: Path, machine: str) -> None:
    """What writers have left that were killed."""
    for folder in directory.glob(".partial-file-*"):
        with contextlib.suppress(OSError):
            if (match := _PARTIAL.fullmatch(folder.name)) and (
                (match[1] == machine and not _is_alive(int(match[2])))
                or time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS
            ):
                shutil.rmtree(folder)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
