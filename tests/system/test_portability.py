"""Systems that lack Linux's calls."""

import contextlib
import errno
import fcntl
import math
import os
import runpy
import subprocess
import sys

import psutil
import pytest

from paralleltrain import load_weights
from paralleltrain.checkpoint import files
from paralleltrain.system import resources
from paralleltrain.system.shared_memory import SharedFile
from paralleltrain.transport import keys
from tests.support import ROOT
from tests.support import recommender as rec
from tests.support.helpers import assert_close
from tests.support.processes import assert_all_end

# As sitecustomize.py, it runs in the caller and in every worker.
WITHOUT_LINUX = """
import ctypes, errno, fcntl, mmap, os, select, sys

for module, prefixes in {
    os: ("memfd_", "posix_fa", "sched_get", "sched_set", "eventfd", "pidfd_", "pipe2", "splice"),
    fcntl: ("F_SETSIG", "F_SETPIPE_SZ", "F_OFD_"),
    mmap: ("MADV_REMOVE", "MADV_HUGEPAGE", "MADV_DONTFORK", "MAP_POPULATE"),
    select: ("epoll",),
}.items():
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)

OF_LINUX = "malloc_trim", "mallopt", "prctl", "memfd_create"

def refuse(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/", "/dev/shm/")):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", arguments[0])
    if event == "ctypes.dlsym" and arguments[1] in OF_LINUX:
        raise AttributeError(arguments[1])

sys.addaudithook(refuse)
"""

SCRIPT = """
import ctypes, os, subprocess, torch
from paralleltrain import ParallelWrapper, WorkspaceMode
from paralleltrain.embeddings import HostDeviceMix
from tests.support import recommender as rec

def loss(output, target):
    assert not hasattr(os, "memfd_create")
    if os.path.exists("stick"):
        subprocess.Popen(["sleep", "100"])
        os.write(1, b"stuck\\n")
        ctypes.PyDLL(None).sleep(100)  # This keeps the GIL.
    return rec.loss(output, target)

torch.manual_seed(0)
builder = ParallelWrapper.Builder(rec.Recommender()).optimizer(rec.optimizers).loss(loss)
builder.devices(["cpu"]).workers(2).table_placement(HostDeviceMix()).checkpoints("run")
wrapper = builder.workspace_mode(WorkspaceMode.NONE).build()
# The second fit reuses blocks whose pages could not be given back.
wrapper.fit(rec.clicks(8)[:4])
wrapper.fit(rec.clicks(8)[4:])
open("stick", "w").close()
wrapper.fit(rec.clicks(1))
"""


def test_without_linuxs_calls_a_run_trains_saves_and_leaves_nothing(tmp_path, short_folder):
    expected = rec.with_placed_tables(rec.Recommender(), rec.clicks(8), workers=2)
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LINUX)
    paths = {"TMPDIR": str(short_folder), "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=os.environ | paths, stdout=subprocess.PIPE
    ) as caller:
        try:
            assert caller.stdout.readline() == b"stuck\n"
            workers = psutil.Process(caller.pid).children()
            descendants = psutil.Process(caller.pid).children(recursive=True)
            # Neither can watch the caller by itself: one holds the GIL, and the other is stopped.
            idle = min(workers, key=lambda each: len(each.children()))
            idle.suspend()
        finally:
            caller.kill()
    assert_all_end(descendants, short_folder)

    saved = rec.Recommender()
    load_weights(saved, tmp_path / "run")
    assert_close(saved.state_dict(), {name: expected[name] for name in saved.state_dict()})


@pytest.mark.parametrize("code", [errno.EOPNOTSUPP, errno.EINVAL])
def test_a_file_system_that_cannot_reserve_is_written_to(monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    with contextlib.closing(SharedFile()) as file:
        block = file.allocate(100_000)
        assert os.fstat(file.fd).st_blocks * 512 >= block.size


def test_windows_is_sent_to_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ImportError, match="WSL"):
        runpy.run_path(ROOT / "paralleltrain/__init__.py")


def test_a_zeromq_that_cannot_encrypt_is_named(monkeypatch):
    monkeypatch.setattr("zmq.has", lambda _: False)
    with pytest.raises(ValueError, match="cannot encrypt"):
        keys.pair_for(keys.new_secret(), "server")


def test_a_host_with_larger_pages_can_map_every_block():
    with contextlib.closing(SharedFile()) as file:
        assert [file.allocate(size).offset % 65_536 for size in (1, 70_000, 1)] == [0, 0, 0]


def test_without_proc_the_installed_memory_is_the_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(resources, "_PROC", tmp_path)
    assert resources.available_memory() == psutil.virtual_memory().total
    monkeypatch.setattr(os, "sysconf", lambda _: -1)
    assert resources.available_memory() == math.inf


def test_the_drives_cache_is_flushed_where_fsync_does_not(monkeypatch, tmp_path):
    commands = []

    def unsupported(fd, command):
        commands.append(command)
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", unsupported)
    (tmp_path / "file").touch()
    files.sync(tmp_path / "file")
    assert commands == [51]
