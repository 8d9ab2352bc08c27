"""The collectives, with threads as ranks over real pipes and sockets."""

import contextlib
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import zmq
from hypothesis import given
from hypothesis import strategies as st
from zmq.utils import garbage

from paralleltrain.errors import NotSplitError
from paralleltrain.sync.averaging import mean_of
from paralleltrain.sync.group import Group
from paralleltrain.sync.mean import weighted_mean
from paralleltrain.system.shared_memory import SharedFile
from paralleltrain.transport import keys, messaging, zeromq
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.collective import Reduction
from paralleltrain.transport.devices import staged
from paralleltrain.transport.shm import SharedMemoryCollective, mailbox_bytes
from paralleltrain.transport.tcp import TcpCollective
from paralleltrain.transport.zeromq import ZeroMQCollective
from tests.support.device_calls import check_every_call
from tests.support.helpers import assert_identical


@pytest.fixture(params=[(w, t) for t in ("shm", "zmq", "tcp") for w in (1, 2, 3)], ids=str)
def group(request):
    return dict(zip(("workers", "transport"), request.param, strict=True))


@pytest.fixture
def on_every_rank(group, short_folder, monkeypatch):
    size, deadline = group["workers"], time.monotonic() + 60
    context, bells = zmq.Context(), [os.pipe() for _ in range(size)]

    def on_wait():
        assert time.monotonic() < deadline

    if group["transport"] == "shm":
        boxes = np.zeros(mailbox_bytes(size), np.uint8)
        members = [SharedMemoryCollective(rank, boxes, bells, on_wait) for rank in range(size)]
    elif group["transport"] == "tcp":
        monkeypatch.setattr(messaging, "PIECE_BYTES", 65_528)  # Messages span the connections.
        secret = keys.new_secret()
        members = [TcpCollective(secret, "127.0.0.1", on_wait) for _ in range(size)]
    else:
        endpoints = [f"ipc://{short_folder}/{rank}" for rank in range(size)]
        members = [ZeroMQCollective(rank, context, endpoints, on_wait) for rank in range(size)]
    with ThreadPoolExecutor(size) as threads:
        if group["transport"] == "tcp":
            addresses = [Address("127.0.0.1", each.port) for each in members]
            list(threads.map(lambda rank: members[rank].connect(rank, addresses), range(size)))
        yield lambda function: list(threads.map(function, members))
    for member in members:
        member.close()
    context.destroy()
    garbage.gc.stop()  # pyzmq's thread for uncopied sends, which in real use is a worker's.
    for fd in (fd for bell in bells for fd in bell):
        os.close(fd)


def test_all_gather_of_any_length(on_every_rank, group):
    generator, size = np.random.default_rng(0), group["workers"]
    lengths = [0, 1, 65_527, 65_528, 65_529, 200_000]
    turns = [[generator.bytes(generator.choice(lengths)) for _ in range(size)] for _ in range(40)]

    gathered = on_every_rank(lambda member: [member.all_gather(t[member.rank]) for t in turns])
    assert gathered == [turns] * size


def test_all_to_all_of_any_lengths(on_every_rank, group):
    generator, ranks = np.random.default_rng(0), range(group["workers"])
    lengths = [0, 1, 65_528, 65_529, 200_000]
    turns = [
        [[generator.bytes(generator.choice(lengths)) for _ in ranks] for _ in ranks]
        for _ in range(20)
    ]
    received = on_every_rank(lambda member: [member.all_to_all(t[member.rank]) for t in turns])
    assert received == [[[sent[rank] for sent in turn] for turn in turns] for rank in ranks]


@pytest.mark.parametrize("shape", [(), (0,), (2, 5), (300, 301)])
def test_a_rules_all_reduce_sums_in_rank_order(on_every_rank, group, shape):
    rows = torch.randn(group["workers"], *shape, 2)
    expected = rows.clone()
    expected[..., 0] = sum(rows[..., 0])
    on_every_rank(lambda member: Group(member, 1).all_reduce(rows[member.rank, ..., 0]))
    assert_identical(rows, expected)


@pytest.mark.parametrize("length", [0, 1, 33, 100_003])
@pytest.mark.parametrize("message_bytes", [4000, zeromq._MESSAGE_BYTES])
def test_all_reduce_gives_the_oracles_bits(
    on_every_rank, group, length, message_bytes, monkeypatch
):
    monkeypatch.setattr(zeromq, "_MESSAGE_BYTES", message_bytes)
    size = group["workers"]
    weights = [(rank + 1) / sum(range(size + 1)) for rank in range(size)]
    rows, snapshot = torch.randn(size, length + 2), torch.zeros(length + 2)
    expected = rows.clone()
    expected[:, 1:-1] = weighted_mean(rows[:, 1:-1], weights)

    def take_part(member):
        shared = rows.numpy() if member.shares_memory else None
        combine = mean_of(weights, torch.float32)
        member.all_gather(b"")
        bounds = itertools.pairwise([1, 1 + length // 3, 1 + length // 2, 1 + length])
        arrays = rows[member.rank].numpy(), shared, snapshot.numpy()
        member.all_reduce([Reduction(*arrays, *each, combine) for each in bounds])

    on_every_rank(take_part)
    assert_identical(rows, expected)
    assert_identical(snapshot[1:-1], expected[0, 1:-1])


def test_tensors_go_by_way_of_the_host(on_every_rank, group, monkeypatch):
    monkeypatch.setattr(staged, "_BLOCK_BYTES", 20_000)

    def take_part(member):
        on_device = staged.StagedCollective(member)
        bits = check_every_call(on_device, "cpu")
        if member.size > 1:
            with pytest.raises(NotSplitError, match="do not match"):
                on_device.all_reduce(torch.ones(1 + member.rank))
        return bits

    assert len(set(on_every_rank(take_part))) == 1


@given(st.lists(st.tuples(st.integers(0, 30_000), st.booleans()), max_size=30))
def test_blocks_of_the_shared_file_never_overlap(requests):
    with contextlib.closing(SharedFile()) as file:
        held = []
        for size, release in requests:
            if release and held:
                file.release(held.pop(size % len(held)))
            held.append(file.allocate(size))
            assert held[-1].size >= size
            ends = [end for block in sorted(held) for end in (block.offset, sum(block))]
            assert ends == sorted(ends)
