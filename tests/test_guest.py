"""Promises 9 and 10: a good guest, on the CPUs that it is allowed, with no port open."""

import copy
import gc
import importlib.util
import operator
import os
import signal
import sys
import threading
import warnings
from pathlib import Path

import psutil
import pytest
import torch

from paralleltrain import ParallelWrapper, WorkspaceMode, device_count
from paralleltrain.engine import resources
from paralleltrain.settings import Settings
from tests.helpers import Journal, adam, assert_close, assert_identical, loader, network, numbered
from tests.oracle import Simulation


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


def test_without_linuxs_calls_a_temporary_file_serves(build, monkeypatch, tmp_path):
    long_folder = tmp_path / ("x" * 120)
    long_folder.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long_folder))
    for name in ("memfd_create", "posix_fallocate", "sched_getaffinity"):
        monkeypatch.delattr(os, name)
    model, data = network(), loader(24)
    expected = Simulation(model, adam, workers=2).run(data)

    build(model, optimizer=adam, fresh=True).fit(data)

    assert_close(model.state_dict(), expected.model.state_dict())
    assert list(long_folder.iterdir()) == []


@pytest.mark.real_start
def test_threads_and_torchs_settings_reach_the_workers(build, tmp_path):
    def note(*_):
        deterministic = torch.are_deterministic_algorithms_enabled()
        return [torch.get_num_threads(), str(torch.get_default_dtype()), deterministic]

    journal = Journal(tmp_path, note)
    wrapper = build(network(), train_step=journal, workers=1, threads_per_worker=2)
    torch.set_default_dtype(torch.float64)
    torch.use_deterministic_algorithms(True)
    try:
        wrapper.fit(numbered(1))
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
    wrapper.fit(numbered(1))
    assert [note for _, note in journal.take()] == [
        [2, "torch.float64", True],
        [2, "torch.float32", False],
    ]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("cudnn.allow_tf32", False),
        ("cudnn.enabled", False),
        ("cudnn.benchmark", True),
        ("cudnn.conv.fp32_precision", "ieee"),
        ("cuda.matmul.allow_bf16_reduced_precision_reduction", False),
        ("cuda.matmul.fp32_precision", "tf32"),
        ("mkldnn.enabled", False),
    ],
)
def test_a_switch_of_a_back_end_reaches_the_workers_and_goes_back(build, tmp_path, path, value):
    read, (owner, _, name) = operator.attrgetter(path), path.rpartition(".")
    journal, usual = Journal(tmp_path, lambda *_: read(torch.backends)), read(torch.backends)
    wrapper = build(network(), train_step=journal)
    for each in (value, usual):
        setattr(operator.attrgetter(owner)(torch.backends), name, each)
        wrapper.fit(numbered(1))
    assert [note for _, note in journal.take()] == [value, usual]


def test_the_choice_of_attention_kernels_reaches_the_workers(build, tmp_path):
    journal = Journal(tmp_path, lambda *_: torch.backends.cuda.flash_sdp_enabled())
    wrapper = build(network(), train_step=journal)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        wrapper.fit(numbered(1))
    wrapper.fit(numbered(1))
    assert [note for _, note in journal.take()] == [False, True]


@pytest.mark.parametrize(
    "name", ["backends", "backends.cudnn", "backends.mkldnn", "ops", "classes", "_dynamo.config"]
)
def test_a_step_may_refer_to_one_of_torchs_unusual_modules(build, name):
    module = importlib.import_module(f"torch.{name}")
    wrapper = build(network(), train_step=lambda *_: float(module is sys.modules[f"torch.{name}"]))
    assert wrapper.fit(numbered(2)).loss == 1


def test_a_second_prediction_on_the_same_data_gets_the_settings_of_its_own_call(build):
    wrapper, data = build(network(), predict_step=lambda *_: torch.ones(1)), numbered(2)
    assert wrapper.predict(data).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert wrapper.predict(data).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_code_from_a_module_that_workers_cannot_import(build, tmp_path, monkeypatch):
    (tmp_path / "hidden.py").write_text("VALUE = 7\ndef step(*_):\n    return VALUE\n")
    spec = importlib.util.spec_from_file_location("hidden_module", tmp_path / "hidden.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    assert build(network(), train_step=module.step).fit(numbered(2)).loss == 7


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
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert Settings().placement().devices == ("cuda:0", "cuda:1")
    assert Settings(workers=3).placement().devices == ("cuda:0", "cuda:1", "cuda:0")
