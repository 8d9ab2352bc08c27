"""Workers stay warm between calls, open no port, and leave nothing behind."""

import contextlib
import copy
import gc
import importlib.util
import os
import signal
import threading
import warnings
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from paralleltrain import ParallelWrapper, WorkspaceMode
from paralleltrain.system import shared_memory
from tests.support.helpers import (
    Journal,
    adam,
    assert_close,
    assert_identical,
    loader,
    network,
    numbered,
)
from tests.support.oracle import Simulation


def shared_bytes(pid):
    """What the shared file of this worker's pool really holds."""
    fds = Path(f"/proc/{pid}/fd").iterdir()
    return next(fd for fd in fds if "memfd:paralleltrain" in os.readlink(fd)).stat().st_blocks * 512


@pytest.mark.real_start
def test_workers_stay_warm_open_no_port_and_leave_no_file(
    build, transport, short_folder, monkeypatch
):
    importlib.import_module("torch._dynamo")  # As any optimizer does. It makes a cache folder.
    monkeypatch.setattr("tempfile.tempdir", str(short_folder))
    with build(network(), transport=transport, fresh=True) as wrapper:
        pids = wrapper.worker_pids
        wrapper.fit(loader(8))
        wrapper.fit(loader(8))
        assert wrapper.worker_pids == pids
        assert len({*pids, os.getpid()}) == 3
        assert not any(psutil.Process(pid).net_connections("inet") for pid in (*pids, None))
        assert list(short_folder.iterdir()) == []
    wrapper.close()
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.real_start
@pytest.mark.parametrize("is_frozen", [False, True])
def test_only_large_gradients_turn_off_the_allocators_cache(build, monkeypatch, is_frozen):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    model = torch.nn.Linear(4000, 2500)
    model.weight.requires_grad_(not is_frozen)
    with build(model, workers=1, fresh=True) as wrapper:
        wrapper.evaluate([(torch.zeros(1, 4000), torch.zeros(1).long())])
        found = psutil.Process(wrapper.worker_pids[0]).environ().get("GLIBC_TUNABLES")
    assert found == (None if is_frozen else "glibc.malloc.tcache_count=0")


def test_a_fit_leaves_the_callers_process_as_it_was(build, group):
    def state():
        handlers = [signal.getsignal(each) for each in signal.Signals]
        cores = os.sched_getaffinity(0), torch.get_num_threads()
        return dict(os.environ), handlers, cores, list(warnings.filters), threading.enumerate()

    wrapper = build(network(), **group)
    before = state()
    wrapper.fit(list(loader(24)), validation=loader(8))
    assert state() == before
    for worker in map(psutil.Process, wrapper.worker_pids):
        assert set(worker.cpu_affinity()) == os.sched_getaffinity(0)
        assert worker.net_connections("inet") == []


def test_forgetting_to_close_leaks_nothing():
    builder = ParallelWrapper.Builder(network()).optimizer(adam).workers(1).progress(False)
    wrapper = builder.loss(torch.nn.functional.cross_entropy).build()
    wrapper.fit(iter(loader(40)), max_batches=2)
    (pid,) = wrapper.worker_pids
    del wrapper
    gc.collect()
    assert not psutil.pid_exists(pid)


def test_a_closed_wrapper_starts_again(build):
    with build(network()) as wrapper:
        wrapper.fit(data := loader(16), max_batches=1)
    with wrapper:
        assert wrapper.fit(data).batches == 4


def test_two_runs_share_the_machine_and_the_process(build, transport):
    original = network(torch.nn.Dropout())
    models = [copy.deepcopy(original) for _ in range(3)]
    with build(models[0], optimizer=adam, seed=1, transport=transport) as alone:
        alone.fit(loader(200, shuffle=True))
    together = [build(model, optimizer=adam, seed=1, transport=transport) for model in models[1:]]
    threads = [threading.Thread(target=w.fit, args=(loader(200, shuffle=True),)) for w in together]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for model in models[1:]:
        assert_identical(model.state_dict(), models[0].state_dict())


@pytest.mark.parametrize("mode", list(WorkspaceMode))
def test_the_workspace_is_reused_or_given_back(build, transport, mode):
    model = torch.nn.Linear(5, 100_000).double()
    wrapper = build(model, optimizer=adam, workspace_mode=mode, transport=transport)
    held = []
    for _ in range(4):
        wrapper.fit(loader(16))
        wrapper.evaluate(loader(4))
        held.append(shared_bytes(wrapper.worker_pids[0]))
    assert held[1] == held[2] == held[3]
    assert (held[3] < 1_000_000) == (mode is WorkspaceMode.NONE)


@pytest.mark.real_start
@pytest.mark.parametrize("mode", ["averaging", "shared_gradients"])
def test_a_worker_lets_go_of_its_last_replica_before_it_takes_another(build, tmp_path, mode):
    def replicas(model, *_):
        return sum(type(each) is type(model) for each in gc.get_objects())

    journal, model = Journal(tmp_path, replicas), torch.nn.Bilinear(2, 2, 2)
    wrapper = build(model, train_step=journal, training_mode=mode)
    for _ in range(4):
        wrapper.fit(numbered(2))
    assert [count for _, count in journal.take()] == [1] * 8


def test_a_python_without_memfd_create_still_shares_memory_and_not_a_disk(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with contextlib.closing(shared_memory.SharedFile()) as file:
        assert "memfd:paralleltrain" in os.readlink(f"/proc/self/fd/{file.fd}")
        assert not os.get_inheritable(file.fd)


def test_without_linuxs_calls_a_temporary_file_serves(build, monkeypatch, tmp_path):
    long_folder = tmp_path / ("x" * 120)
    long_folder.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long_folder))
    monkeypatch.setattr(shared_memory, "_file_in_memory", mock.Mock(side_effect=AttributeError))
    for name in ("posix_fallocate", "sched_getaffinity"):
        monkeypatch.delattr(os, name)
    model, data = network(), loader(24)
    expected = Simulation(model, adam, workers=2).run(data)

    build(model, optimizer=adam, fresh=True).fit(data)

    assert_close(model.state_dict(), expected.model.state_dict())
    assert list(long_folder.iterdir()) == []
