"""Fixtures: a leak check around every test, and warm workers to lend to tests."""

import collections
import contextlib
import functools
import gc
import os
import re
import signal
import tempfile
import threading
import time
import zlib
from pathlib import Path

import psutil
import pytest
import torch
import tqdm
from hypothesis import settings

from benchmarks.warm import Lender, WarmPool
from paralleltrain import ParallelWrapper
from paralleltrain.driver import workers as driver
from paralleltrain.launch import processes
from paralleltrain.launch.pool import Pool
from tests.support import accelerators, offline
from tests.support.fork_server import ForkServer
from tests.support.hosts import Cluster

offline.stay_offline()
pytest.register_assert_rewrite("tests.support.faults", "tests.support.processes")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# Other libraries' progress bars would start a thread that outlives the test.
tqdm.tqdm.monitor_interval = 0
# A shell starts its background jobs with Ctrl-C ignored, and tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the `build` fixture's workers run")
    parser.addoption("--one-case", action="store_true", help="of each parametrized test")


def pytest_itemcollected(item):
    """Of a test that is `sampled(name, *groups)`, CI runs one value of `name` from each group."""
    if "accelerator" in item.fixturenames:
        item.add_marker("device")
    for mark in item.iter_markers("sampled"):
        (name, *groups), values = mark.args, dict(item.callspec.params)
        value = values.pop(name)
        choice = zlib.crc32(repr(sorted(values.items())).encode()) // 7
        if value not in [group[choice % len(group)] for group in groups]:
            item.add_marker("slow")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-case"):
        cases = collections.defaultdict(list)
        for item in items:
            cases[item.nodeid.partition("[")[0]].append(item)
        # By the name, as the first case would always be one worker on shared memory.
        items[:] = [each[zlib.crc32(name.encode()) % len(each)] for name, each in cases.items()]


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Or every later collection walks all that the test files have imported.


def held_resources():
    """This process's descendants, threads and descriptors."""
    held = {("process", child.pid) for child in psutil.Process().children(recursive=True)}
    held |= {("thread", thread.name, thread.ident) for thread in threading.enumerate()}
    for task in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if task.read_text().startswith("ZMQ"):
                held.add(("thread", "ZeroMQ", task.parent.name))
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            held.add(("descriptor", fd, os.readlink(f"/proc/self/fd/{fd}")))
    # matplotlib keeps its fonts open, and CUDA its devices.
    return {each for each in held if not re.search(r"\.ttf$|^/dev/nvidia", str(each[-1]))}


class AccountedPool(WarmPool):
    def __init__(self, placement):
        before = held_resources()
        super().__init__(placement)
        self.resources = held_resources() - before


@pytest.fixture(scope="session")
def lender():
    with contextlib.closing(Lender(AccountedPool)) as lender:
        yield lender


@pytest.fixture(scope="session")
def fork_server():
    with contextlib.closing(ForkServer()) as fork_server:
        yield fork_server


@pytest.fixture(scope="session", autouse=True)
def _cuda_is_open():
    """CUDA keeps its descriptors, which the first test to use it would seem to have leaked."""
    if torch.cuda.is_available():
        torch.zeros(1).pin_memory().cuda()


@pytest.fixture(scope="session")
def _journals(tmp_path_factory):
    return tmp_path_factory.mktemp("journals")


@pytest.fixture
def accelerator(_journals):
    """CUDA where there is a GPU, and else the stand-in."""
    if torch.cuda.is_available():
        yield accelerators.real_gpus()
    else:
        with accelerators.standin_plugged_in(_journals) as standin:
            yield standin


@pytest.fixture(autouse=True)
def quick_starts(request, fork_server, monkeypatch):
    if not request.node.get_closest_marker("real_start"):
        monkeypatch.setattr(processes, "start_worker", fork_server.start_worker)


@pytest.fixture(autouse=True)
def no_leaks(lender, fork_server):
    """Fail any test that leaves a process, a thread or a descriptor behind."""
    torch.manual_seed(0)
    before = held_resources()
    yield

    def leaked():
        lent = [pool.resources for pool in lender.pools if pool.is_open]
        return held_resources().difference(before, *lent)

    deadline = time.monotonic() + 5
    while leaked() and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.05)
    if left := leaked():
        pytest.fail(f"Left behind: {sorted(left)}")


@pytest.fixture
def build(request, lender, monkeypatch):
    """`build(model, workers=2, ...)` calls those Builder methods, and closes the wrapper later.

    The workers are borrowed, unless `fresh=True`. They average, unless a mode is named.
    """
    wrappers = []
    if "accelerator" in request.fixturenames or "standin" in request.config.getoption("--device"):
        request.getfixturevalue("accelerator")  # It must outlast the wrappers.

    def build(model, *, fresh=False, **options):
        monkeypatch.setattr(driver, "Pool", Pool if fresh else lender)
        defaults = {
            "optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
            "loss": torch.nn.functional.cross_entropy,
            "devices": [request.config.getoption("--device")],
            "workers": 2,
            "threads_per_worker": 1,
            "progress": False,
        }
        if "training_mode" not in options:
            defaults["averaging_frequency"] = 1
        builder = ParallelWrapper.Builder(model)
        for name, value in (defaults | options).items():
            if value is not None:
                getattr(builder, name)(*value if isinstance(value, tuple) else (value,))
        wrappers.append(builder.build())
        return wrappers[-1]

    yield build
    for wrapper in wrappers:
        wrapper.close()


@pytest.fixture
def synchronous(build):
    """Like `build`, but in the default mode."""
    return functools.partial(build, averaging_frequency=None)


@pytest.fixture
def here(synchronous):
    """Like `build`, but it names no workers, so a small job trains in this process."""
    return functools.partial(synchronous, workers=None, devices=None, threads_per_worker=None)


@pytest.fixture
def cluster(build, tmp_path):
    yield (made := Cluster(build, tmp_path))
    for host in made.hosts:
        host.leave()
        host.outcome()


@pytest.fixture
def hub():
    """Hugging Face's client, which would keep its connections open."""
    import huggingface_hub

    yield huggingface_hub
    huggingface_hub.close_session()


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def short_folder():
    """A temporary folder whose path leaves room for a socket's name."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture(params=[(w, t) for t in ("shm", "zmq") for w in (1, 2, 3)], ids=str)
def group(request):
    """Builder options for each worker count on each transport."""
    return dict(zip(("workers", "transport"), request.param, strict=True))


@pytest.fixture(params=["shm", "zmq"])
def transport(request):
    return request.param
