"""The direct collectives for devices, and that of a cluster's ranks, with threads as workers."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from zmq.utils import garbage

from paralleltrain.compat import process_groups
from paralleltrain.errors import NotSplitError
from paralleltrain.sync.averaging import mean_of
from paralleltrain.sync.mean import weighted_mean
from paralleltrain.transport import keys, machines, zeromq
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.collective import Reduction
from paralleltrain.transport.devices import backend, choosing, peer_memory, streamed
from paralleltrain.transport.devices.backend import BackendCollective
from paralleltrain.transport.devices.peer_memory import PeerMemoryCollective
from paralleltrain.transport.devices.staged import StagedCollective
from paralleltrain.transport.shm import SharedMemoryCollective, mailbox_bytes
from paralleltrain.transport.tiered import TieredCollective
from tests.support.device_calls import check_every_call
from tests.support.helpers import assert_identical

CPU = torch.device("cpu")


class Disbanded(BaseException):
    pass


class Group:
    def __init__(self, size, resources):
        self.is_disbanded, self.beats = False, [threading.Semaphore(0) for _ in range(size)]
        self._resources, self._deadline = resources, time.monotonic() + 60
        boxes, bells = np.zeros(mailbox_bytes(size), np.uint8), [os.pipe() for _ in range(size)]
        for fd in (fd for bell in bells for fd in bell):
            resources.callback(os.close, fd)
        self.hosts = [SharedMemoryCollective(r, boxes, bells, self.on_wait) for r in range(size)]

    def on_wait(self):
        assert time.monotonic() < self._deadline
        if self.is_disbanded:
            raise Disbanded

    def owner(self, rank, patience=60):
        beat = self.beats[rank].release
        return streamed.Owner(self.on_wait, lambda: self.is_disbanded, beat, patience)

    def connect(self, make, patience=60):
        made = on_each(lambda host: make(host, self.owner(host.rank, patience)), self.hosts)
        for each in made:
            self._resources.callback(each.close)
        return made


def on_each(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def over_gloo(host, owner):
    return BackendCollective(host, CPU, owner, is_local=True)


@pytest.fixture
def form():
    with contextlib.ExitStack() as resources:
        yield lambda size: Group(size, resources)


@pytest.fixture
def standin(accelerator):
    if accelerator.type != "standin":
        pytest.skip("A GPU's workers must be processes.")
    return accelerator


def test_every_call_over_gloo(form):
    group = form(3)
    members = group.connect(over_gloo)
    assert len(set(on_each(lambda each: check_every_call(each, CPU), members))) == 1
    assert not torch.distributed.is_initialized()


def test_by_way_of_several_hosts_the_network_carries_one_copy(form):
    sizes, between = [2, 1, 3], form(3).hosts
    members = [
        StagedCollective(TieredCollective(each, None if each.rank else between[host], sizes, host))
        for host, size in enumerate(sizes)
        for each in form(size).hosts
    ]
    assert len(set(on_each(lambda each: check_every_call(each, CPU), members))) == 1
    before = between[2].bytes_sent
    on_each(lambda each: each.reduce_scatter(torch.ones(1000), torch.ones(6000)), members)
    assert between[2].bytes_sent - before == pytest.approx(3000 * 4, rel=0.02)


@pytest.mark.parametrize("size", [2, 3])
def test_peer_memory_is_ordered_by_events_alone(standin, form, monkeypatch, size):
    # A query would show the host that all is done, and so hide a missing event.
    monkeypatch.setattr(streamed, "_WATCH_SECONDS", 1000)
    monkeypatch.setattr(streamed.StreamedCollective, "_end_waits", lambda _: None)
    monkeypatch.setattr(peer_memory, "LEAST_SLOT_BYTES", 1024)
    monkeypatch.setattr(peer_memory, "MOST_SLOT_BYTES", 8192)
    device = standin.device
    members = form(size).connect(lambda host, owner: PeerMemoryCollective(host, device, owner))

    def on_own_stream(function):
        def run(member):
            with torch.Stream(device):
                return function(member)

        return on_each(run, members)

    def sum_often(member):
        values = torch.ones(5003, device=device)
        for _ in range(4):
            member.all_reduce(values).wait()
        return values

    assert len(set(on_own_stream(lambda each: check_every_call(each, device)))) == 1
    with standin.counting() as counted:
        sums = on_own_stream(sum_often)
    assert counted.here.races == counted.here.waits == counted.here.bytes_to_host == 0, counted.here
    torch.accelerator.synchronize()
    assert all((each == size**4).all() for each in sums)

    def differ(member):
        with pytest.raises(NotSplitError, match="do not match"):
            member.all_reduce(torch.ones(1 + member.rank, device=device))

    on_own_stream(differ)


def test_a_watchdog_vouches_for_a_worker_that_waits_and_ends_its_wait(form):
    group = form(2)
    waiting, _ = group.connect(over_gloo)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(waiting.all_reduce, torch.ones(3))
        assert all(group.beats[0].acquire(timeout=30) for _ in range(3))
        assert not group.beats[1].acquire(blocking=False)
        group.is_disbanded = True
        assert isinstance(call.exception(30), Disbanded)
    with pytest.raises(Disbanded):
        waiting.raise_if_spoiled()


def test_a_wait_is_bounded_although_no_worker_dies(form, monkeypatch):
    monkeypatch.setattr(streamed, "GRACE_SECONDS", 0)
    waiting, _ = form(2).connect(over_gloo, patience=0.1)
    with pytest.raises(ConnectionError, match=r"lost its peers: an exchange took more than 0.1 s"):
        waiting.all_reduce(torch.ones(3))


def test_no_worker_confirms_what_one_has_found_to_have_failed(form):
    group = form(2)
    members = group.connect(over_gloo)
    on_each(lambda each: each.all_reduce(torch.ones(3)).wait(), members)

    def fail():
        # Both have met once by now, so only a second meeting can hold the first worker back.
        group.is_disbanded |= threading.current_thread() is not members[1]._watchdog
        return group.is_disbanded

    def confirm(member):
        with pytest.raises(Disbanded):
            member.confirm()

    members[1]._has_failed = fail
    on_each(confirm, members)


def test_connecting_ends_on_all_if_one_cannot_and_if_one_is_lost(form, monkeypatch):
    usual = backend.ProcessGroup

    def fail_on_one(device, store, place, *others):
        if place[0] == 1:
            raise RuntimeError("no route")
        return usual(device, store, place, *others)

    def connect(host):
        with pytest.raises(ConnectionError, match="worker 1 could not connect: no route"):
            over_gloo(host, group.owner(host.rank))

    monkeypatch.setattr(backend, "ProcessGroup", fail_on_one)
    on_each(connect, (group := form(2)).hosts)
    group.is_disbanded = True
    with pytest.raises(Disbanded):
        over_gloo(group.hosts[0], group.owner(0))
    for thread in threading.enumerate():
        if thread.name == "paralleltrain-connect":
            thread.join(30)


@pytest.mark.parametrize(
    ("transport", "place", "indices", "broken", "expected"),
    [
        ("shm", "one host", (0, 1), (), PeerMemoryCollective),
        ("shm", "one host", (0, 1), ("memory",), StagedCollective),
        ("zmq", "one host", (0, 1), (), StagedCollective),
        ("torch", "one host", (0, 1), (), BackendCollective),
        ("torch", "listen", (0, 1), ("machine",), StagedCollective),
        ("shm", "cluster", (0, 0), ("machine",), BackendCollective),
        ("shm", "cluster", (0, 0), (), PeerMemoryCollective),
        ("shm", "cluster", (0, 1), ("backend",), PeerMemoryCollective),
    ],
)
def test_the_fastest_way_that_is_allowed_and_works_is_taken(
    standin, form, monkeypatch, caplog, transport, place, indices, broken, expected
):
    def refuse(*_):
        raise RuntimeError("not here")

    faults = {
        "memory": (peer_memory, "open_memory", lambda h, d: torch.zeros(h[1], device=d).byte()),
        "machine": (choosing, "machine_id", lambda: str(threading.get_ident())),
        "backend": (backend, "ProcessGroup", refuse),
    }
    for each in broken:
        monkeypatch.setattr(*faults[each])

    def connect(host, owner):
        device = torch.device("standin", indices[host.rank])
        if place != "one host":
            host = TieredCollective(form(1).hosts[0], host, [1, 1], host.rank)
        return choosing.connect_devices(host, device, owner, transport, place == "cluster")

    assert list(map(type, form(2).connect(connect))) == [expected] * 2
    assert len(caplog.records) == len({"memory", "backend"} & set(broken))


def test_nccl_leaves_a_survivor_alive_whatever_the_launcher_has_set(monkeypatch):
    class Nccl:
        Options = staticmethod(lambda: SimpleNamespace(config=SimpleNamespace()))

        def __init__(self, store, rank, size, options):
            seen.update(os.environ, blocking=options.config.blocking)

    seen, seconds = {}, backend.timedelta(seconds=5)
    given = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "NCCL_NVLS_ENABLE": "1"}
    monkeypatch.setattr(os, "environ", given)
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Nccl, raising=False)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    process_groups.ProcessGroup(torch.device("cuda:0"), None, (0, 2), (seconds, seconds), True)
    wanted = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "NCCL_NVLS_ENABLE": "1", "blocking": 0}
    assert seen.items() >= (wanted | {"NCCL_SOCKET_IFNAME": "lo"}).items()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")
@pytest.mark.parametrize("places", ["aaa", "abaabc", "aXa"])
def test_a_machines_ranks_use_no_network_and_keep_the_bits(form, monkeypatch, places):
    """Each letter is a rank's machine. X is on the first, but cannot open its memory."""
    size, secret, local = len(places), keys.new_secret(), threading.local()
    monkeypatch.setattr(machines, "_OUTBOX_BYTES", 0)
    monkeypatch.setattr(zeromq, "_MESSAGE_BYTES", 2000)
    monkeypatch.setattr(machines, "machine_id", lambda: local.place.replace("X", "a"))
    on_wait, over_tcp = form(1).on_wait, set()
    members = [machines.MachinesCollective(secret, "127.0.0.1", on_wait, 0) for _ in places]
    addresses = [Address("127.0.0.1", each.port) for each in members]
    generator, ranks = np.random.default_rng(0), range(size)
    sent = [[generator.bytes(generator.choice([0, 1, 40_000])) for _ in ranks] for _ in ranks]
    rows, weights = torch.randn(size, 50_001), [1 / size] * size
    expected = weighted_mean(rows, weights).expand_as(rows)

    def connect(rank):
        if (place := places[rank]) == "X":
            members[rank]._open = lambda *_: None
        local.place = place
        members[rank].connect(rank, addresses)

    def take_part(member):
        own = sent[member.rank]
        assert member.all_gather(own[0]) == [each[0] for each in sent]
        assert member.all_to_all(own) == [each[member.rank] for each in sent]
        arrays = rows[member.rank].numpy(), None, np.empty(rows.shape[1], np.float32)
        combine = mean_of(weights, torch.float32)
        member.all_reduce([Reduction(*arrays, *each, combine) for each in [(0, 7), (7, 50_001)]])

    def note(self, peer, frames, send=machines.TcpCollective._send):
        over_tcp.add((self.rank, peer))
        send(self, peer, frames)

    try:
        on_each(connect, ranks)
        monkeypatch.setattr(machines.TcpCollective, "_send", note)
        on_each(take_part, members)
    finally:
        for member in members:
            member.close()
        garbage.gc.stop()
    assert_identical(rows, expected)
    pairs = {(a, b) for a in ranks for b in ranks if a != b}
    assert over_tcp == {(a, b) for a, b in pairs if places[a] != places[b] or "X" in places}
