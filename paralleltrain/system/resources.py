"""The cores and memory that this process may use, container limits included."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from paralleltrain.errors import NotEnoughMemoryError
from paralleltrain.system.shared_memory import format_bytes

MOST_WORKERS = 256
_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")


def device_count() -> int:
    """The default number of workers: the GPUs if there are any, else the usable cores."""
    return usable_devices("cuda") or usable_cores()


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for folder in _cgroup_folders("cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0] > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def usable_devices(kind: str) -> int:
    """torch also counts GPUs that it cannot use, as when their driver is too old for it."""
    module: Any = getattr(torch, kind, None)
    count: int = module.device_count() if module else 0
    # Second, as it starts the GPU's driver, which the count does not.
    return count if count and module.is_available() else 0


def visible_gpus() -> tuple[str, ...]:
    return tuple(f"cuda:{index}" for index in range(usable_devices("cuda")))


def divide_cores(
    cores: int, devices: int, workers: int | None, threads: int | None
) -> tuple[int, int]:
    """The workers and the threads of each, with defaults for those that are None."""
    workers = workers or devices or min(max(cores // (threads or 1), 1), MOST_WORKERS)
    return workers, threads or max(cores // workers, 1)


def available_memory() -> float:
    """Bytes that can still be taken without swapping; all, where the system does not say."""
    kilobytes = _field(_PROC / "meminfo", "MemAvailable:")
    free = [installed_memory() if kilobytes is None else kilobytes * 1024]
    for folder in _cgroup_folders("memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = _numbers(folder / limit_file), _numbers(folder / usage_file)
            if limit and usage:
                cached = sum(
                    _field(folder / "memory.stat", f"{prefix}{age}_file") or 0
                    for age in ("active", "inactive")
                )
                free.append(limit[0] - usage[0] + cached)
    return min(free)


def require_memory(
    size: int,
    purpose: str,
    advice: str = "Use fewer workers or a smaller model, or freeze part of it.",
) -> None:
    available = available_memory()
    if size > available:
        raise NotEnoughMemoryError(
            f"{purpose} needs {format_bytes(size)} of memory, and {format_bytes(available)} is "
            f"available. {advice}"
        )


def installed_memory() -> float:
    with contextlib.suppress(ValueError, OSError):
        if (pages := os.sysconf("SC_PHYS_PAGES")) > 0:
            return pages * os.sysconf("SC_PAGE_SIZE")
    return math.inf


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, any of which may set a limit."""
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / each for each in (group, *group.parents))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _numbers(path: Path) -> list[int]:
    """The file's numbers; none if it is missing or says "max"."""
    with contextlib.suppress(ValueError):
        return [int(word) for word in _read(path).split()]
    return []


def _field(path: Path, name: str) -> int | None:
    rows = (line.split() for line in _read(path).splitlines())
    return next((int(row[1]) for row in rows if row and row[0] == name), None)
