"""Fixtures: a leak check around every test, and warm workers to lend to tests."""

import contextlib
import gc
import os
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import settings

from paralleltrain import ParallelWrapper
from paralleltrain.engine import coordinator, messages
from paralleltrain.engine.pool import Pool

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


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
    return held


class WarmPool(Pool):
    """Real workers that outlive a wrapper, as starting them takes longer than most tests."""

    def __init__(self, placement, generation):
        before = held_resources()
        super().__init__(placement, generation)
        self.wait_until_ready()
        self.resources = held_resources() - before
        self.is_lent = False
        self._own_blocks = set(self.file._used)

    def take_back(self):
        if self.has_lost_a_worker():
            self.close()
            return
        self.call_all(messages.Unload())
        self.shelf.clear()
        for block in set(self.file._used) - self._own_blocks:
            self.file.release(block)
        for slot in range(self.placement.workers):
            self.board.commit(slot, 0)
        self.is_lent = False


class Loan:
    """One wrapper's use of a WarmPool."""

    def __init__(self, pool):
        self._pool, self.is_open = pool, True
        pool.is_lent = True

    def __getattr__(self, name):
        return getattr(self._pool, name)

    def close(self):
        if self.is_open:
            self.is_open = False
            self._pool.take_back()


@pytest.fixture(scope="session")
def warm_pools():
    pools = []
    yield pools
    for pool in pools:
        pool.close()


@pytest.fixture(autouse=True)
def no_leaks(warm_pools):
    """Fail any test that leaves a process, a thread or a descriptor behind."""
    torch.manual_seed(0)
    before = held_resources()
    yield

    def leaked():
        lent = [pool.resources for pool in warm_pools if pool.is_open]
        return held_resources().difference(before, *lent)

    deadline = time.monotonic() + 5
    while leaked() and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.05)
    if left := leaked():
        pytest.fail(f"Left behind: {sorted(left)}")


@pytest.fixture
def build(warm_pools, monkeypatch):
    """`build(model, workers=2, ...)` calls those Builder methods, and closes the wrapper later.

    The workers are borrowed, unless `fresh=True`.
    """
    wrappers = []

    def borrow(placement, generation):
        for pool in warm_pools:
            if pool.placement == placement and pool.is_open and not pool.is_lent:
                return Loan(pool)
        warm_pools.append(WarmPool(placement, generation))
        return Loan(warm_pools[-1])

    def build(model, *, fresh=False, **options):
        monkeypatch.setattr(coordinator, "Pool", Pool if fresh else borrow)
        defaults = {
            "optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
            "loss": torch.nn.functional.cross_entropy,
            "devices": ["cpu"],
            "workers": 2,
            "threads_per_worker": 1,
            "progress": False,
        }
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
