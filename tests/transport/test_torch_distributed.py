"""The collective on torch.distributed, with gloo, and mostly with threads as ranks."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from paralleltrain import sync
from paralleltrain.config.settings import Settings
from paralleltrain.sync.averaging import mean_of
from paralleltrain.transport import distributed
from paralleltrain.transport.collective import Reduction
from paralleltrain.transport.distributed import TorchCollective
from paralleltrain.transport.shm import SharedMemoryCollective, mailbox_bytes
from tests.support import ROOT
from tests.support.helpers import adam, assert_identical, loader, network


class Disbanded(BaseException):
    pass


def disband_at(call):
    calls = iter(range(1, call))

    def on_wait():
        if next(calls, None) is None:
            raise Disbanded

    return on_wait


def patient():
    return disband_at(600)


def on_each(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


needs_connect_timeout = pytest.mark.skipif(
    not hasattr(torch.distributed.ProcessGroupGloo, "set_timeout"),
    reason="In torch 2.8, gloo has no timeout of its own for connecting",
)


def gloo_threads():
    names = []
    for task in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(task.read_text())
    return [name for name in names if "gloo" in name]


def sockets():
    return psutil.Process().net_connections("tcp")


@pytest.fixture(autouse=True)
def no_gloo_threads():
    yield
    deadline = time.monotonic() + 5  # The kernel lists a thread for a moment after its join.
    while gloo_threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not gloo_threads()


@pytest.fixture
def form(tmp_path_factory):
    """`form(size)` makes a group as workers do, and removes its folder."""
    members = []

    def form(size):
        folder = tmp_path_factory.mktemp("group")
        group = on_each(lambda r: TorchCollective(r, size, folder, patient()), range(size))
        members.extend(group)
        shutil.rmtree(folder)
        return group

    yield form
    for member in members:
        member.close()


@pytest.fixture
def short_first_attempt(monkeypatch):
    monkeypatch.setattr(distributed, "_CONNECT_SECONDS", (0.06, *distributed._CONNECT_SECONDS))


def assert_works(group):
    gathered = on_each(lambda member: member.all_gather(b"%d" % member.rank), group)
    assert gathered == [[b"%d" % rank for rank in range(len(group))]] * len(group)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_payloads_of_any_lengths(form, size):
    generator, ranks, group = np.random.default_rng(0), range(size), form(size)
    lengths = [0, 0, 1, 239, 240, 240, 241, 200_000]
    turns = [
        [[generator.bytes(generator.choice(lengths)) for _ in ranks] for _ in ranks]
        for _ in range(20)
    ]
    received = on_each(lambda member: [member.all_to_all(t[member.rank]) for t in turns], group)
    assert received == [[[sent[rank] for sent in turn] for turn in turns] for rank in ranks]
    assert {type(payload) for turn in received[0] for payload in turn} == {bytes}


@pytest.mark.parametrize("size", [1, 2, 3])
def test_all_reduce_gives_the_bits_of_shared_memory(form, size):
    weights = [(rank + 1) / sum(range(size + 1)) for rank in range(size)]
    forms = [(torch.float32, 100_003), (torch.float64, 33), (torch.float32, 0), (torch.float32, 1)]
    start = [torch.randn(size, length + 2, dtype=dtype) for dtype, length in forms]

    def reduce_on(group):
        tables = [(rows.clone(), torch.zeros_like(rows[0])) for rows in start]

        def take_part(member):
            member.all_reduce([])
            member.all_reduce(
                [
                    Reduction(
                        rows[member.rank].numpy(),
                        rows.numpy() if member.shares_memory else None,
                        staged.numpy(),
                        1,
                        len(staged) - 1,
                        mean_of(weights, rows.dtype),
                    )
                    for rows, staged in tables
                ]
            )

        on_each(take_part, group)
        bits = [each.numpy().tobytes() for table in tables for each in table]
        return bits, [member.bytes_sent for member in group]

    boxes, bells = np.zeros(mailbox_bytes(size), np.uint8), [os.pipe() for _ in range(size)]
    shared = [SharedMemoryCollective(rank, boxes, bells, patient()) for rank in range(size)]
    expected, expected_bytes = reduce_on(shared)
    for fd in (fd for bell in bells for fd in bell):
        os.close(fd)

    bits, sent = reduce_on(form(size))
    assert bits == expected
    assert sent == [count + 4 * (size - 1) for count in expected_bytes]


def test_a_group_is_private_and_on_loopback(form):
    before = sockets()
    group = form(2)
    assert not torch.distributed.is_initialized()
    assert {each.laddr.ip for each in sockets() if each not in before} == {"127.0.0.1"}
    assert gloo_threads() or torch.__version__ < "2.9"  # Not every older build names them.
    for member in group * 2:
        member.close()
    assert sockets() == before


def test_a_call_outwaits_the_timeout_for_connecting(form):
    early, late = form(2)
    waits = threading.Semaphore(0)
    early._on_wait = waits.release
    with ThreadPoolExecutor(1) as thread:
        gathered = thread.submit(early.all_gather, b"a")
        assert all(waits.acquire(timeout=30) for _ in range(4))
        assert late.all_gather(b"b") == gathered.result() == [b"a", b"b"]


def test_a_wait_for_silent_peers_can_be_left(form):
    before, group = sockets(), form(3)
    group[0]._on_wait = disband_at(2)
    # The exception is kept, and with it the frames of the call.
    with pytest.raises(Disbanded) as _kept:
        group[0].all_gather(b"")
    for member in group:
        member.close()
    assert sockets() == before
    assert_works(form(2))


def test_a_wait_for_peers_to_join_can_be_left(tmp_path):
    with pytest.raises(Disbanded):
        TorchCollective(0, 2, tmp_path, disband_at(2))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.usefixtures("short_first_attempt")
@needs_connect_timeout
def test_a_peer_may_vanish_while_connecting(tmp_path, rank):
    before = sockets()
    torch.distributed.FileStore(str(tmp_path / "store"), -1).set(f"ready 0/{1 - rank}", "y")
    with pytest.raises(Disbanded) as _kept:
        TorchCollective(rank, 2, tmp_path, disband_at(2))
    assert sockets() == before


@pytest.mark.usefixtures("short_first_attempt")
@needs_connect_timeout
def test_connecting_is_tried_again(form, monkeypatch):
    usual, faults = TorchCollective._open, [RuntimeError("too slow")]

    def fail_once(self, *arguments):
        if self.rank == 1 and faults:
            raise faults.pop()
        usual(self, *arguments)

    monkeypatch.setattr(TorchCollective, "_open", fail_once)
    assert_works(form(2))


def test_a_failure_that_the_owner_ignores_is_raised(form, monkeypatch, tmp_path):
    monkeypatch.setattr(distributed, "GRACE_SECONDS", 0)
    survivor, gone = form(2)
    gone.close()
    with pytest.raises(ConnectionError, match="Worker 0 lost its peers"):
        survivor.all_gather(b"")
    with pytest.raises(ConnectionError, match="No such file"):
        TorchCollective(0, 2, tmp_path / "removed", patient())


PEER = """
import sys
from paralleltrain.transport.distributed import TorchCollective
member = TorchCollective(2, 3, sys.argv[1], lambda: None)
member.all_gather(b"2")
sys.stdin.read()
"""


def test_survivors_of_a_killed_peer_wait_for_their_owner_and_regroup(form, tmp_path):
    command = [sys.executable, "-c", PEER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT) as peer:

        def survive(rank):
            with contextlib.closing(TorchCollective(rank, 3, tmp_path, patient())) as member:
                assert member.all_gather(b"%d" % rank) == [b"0", b"1", b"2"]
                gathered.wait(60)
                notice = disband_at(5)

                def on_wait():
                    peer.kill()
                    peer.wait()
                    notice()

                member._on_wait = on_wait
                with pytest.raises(Disbanded):
                    member.all_gather(bytes(100_000))

        gathered = threading.Barrier(2)
        try:
            on_each(survive, range(2))
        finally:
            peer.kill()
    assert_works(form(2))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"training_mode": "shared_gradients", "warm_start": 3},
        {"training_mode": "custom", "gradients_accumulator": sync.OneBitAccumulator()},
        {"outer_optimizer": sync.OuterNesterov(momentum=0, bits=8, overlap=True)},
    ],
    ids=["averaging", "shared", "one bit", "overlap"],
)
def test_a_fit_has_the_bits_of_the_default_transport(build, options):
    def run(transport):
        torch.manual_seed(0)
        model = network(torch.nn.BatchNorm1d(8), torch.nn.Dropout())
        with build(model, optimizer=adam, workers=3, transport=transport, **options) as wrapper:
            wrapper.fit(loader(100, shuffle=True), epochs=2)
        return model.state_dict()

    assert_identical(run("torch"), run("shm"))


@pytest.mark.parametrize("devices", [("cuda:0", "cuda:0"), ("cuda:0", "cpu")])
def test_workers_that_nccl_cannot_join_are_refused(devices):
    with pytest.raises(ValueError, match="a GPU of its own"):
        Settings(devices=devices, transport="torch").placement()
