"""The library fits the CPUs, memory and GPUs that it is allowed."""

import os

import pytest
import torch

from paralleltrain import device_count
from paralleltrain.config.settings import Settings
from paralleltrain.system import resources
from tests.support.helpers import pretend_gpus


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes the files of a pretended machine with 16 cores and no GPU."""
    monkeypatch.setattr(resources, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/outside", {"cpu.max": "50000 100000"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_a_containers_cpu_quota_counts(machine, groups, files, cores):
    machine({"proc/self/cgroup": groups, **{f"cgroup/{name}": t for name, t in files.items()}})
    assert device_count() == Settings().placement().workers == cores


def test_a_containers_memory_limit_counts(machine):
    machine({"proc/meminfo": "MemAvailable: 1000 kB", "proc/self/cgroup": "0::/"})
    assert resources.available_memory() == 1_024_000
    files = {"max": "5000", "current": "3000", "stat": "anon 2500\ninactive_file 500"}
    machine({f"cgroup/memory.{name}": text for name, text in files.items()})
    assert resources.available_memory() == 2500


@pytest.mark.usefixtures("machine")
def test_workers_and_threads_share_the_cores_and_the_gpus(monkeypatch):
    assert Settings(workers=3).placement().threads == 5
    assert Settings(workers=32).placement().threads == 1
    assert Settings(threads_per_worker=4).placement().workers == 4
    pretend_gpus(monkeypatch, 2)
    assert Settings().placement().devices == ("cuda:0", "cuda:1")
    assert Settings(workers=3).placement().devices == ("cuda:0", "cuda:1", "cuda:0")
