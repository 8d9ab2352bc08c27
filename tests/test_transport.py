"""Both collectives, with threads as ranks over real pipes and sockets; and the wire format."""

import contextlib
import itertools
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import zmq
from hypothesis import given
from hypothesis import strategies as st
from zmq.utils import garbage

from paralleltrain import batches
from paralleltrain.engine import pickling
from paralleltrain.engine.parcel import Shelf
from paralleltrain.errors import DataError
from paralleltrain.sync.averaging import mean_of
from paralleltrain.sync.group import Group
from paralleltrain.sync.mean import weighted_mean
from paralleltrain.transport import wire, zeromq
from paralleltrain.transport.collective import Reduction
from paralleltrain.transport.memory import SharedFile
from paralleltrain.transport.shm import SharedMemoryCollective, mailbox_bytes
from paralleltrain.transport.zeromq import ZeroMQCollective
from tests.helpers import assert_identical


@pytest.fixture
def on_every_rank(group, short_folder):
    size, deadline = group["workers"], time.monotonic() + 60
    context, bells = zmq.Context(), [os.pipe() for _ in range(size)]

    def on_wait():
        assert time.monotonic() < deadline

    if group["transport"] == "shm":
        boxes = np.zeros(mailbox_bytes(size), np.uint8)
        members = [SharedMemoryCollective(rank, boxes, bells, on_wait) for rank in range(size)]
    else:
        endpoints = [f"ipc://{short_folder}/{rank}" for rank in range(size)]
        members = [ZeroMQCollective(rank, context, endpoints, on_wait) for rank in range(size)]
    with ThreadPoolExecutor(size) as threads:
        yield lambda function: list(threads.map(function, members))
    context.destroy()
    garbage.gc.stop()  # pyzmq's thread for uncopied sends, which in real use is a worker's.
    for fd in (fd for bell in bells for fd in bell):
        os.close(fd)


def test_all_gather_and_broadcast_of_any_length(on_every_rank, group):
    generator, size = np.random.default_rng(0), group["workers"]
    lengths = [0, 1, 65_527, 65_528, 65_529, 200_000]
    turns = [[generator.bytes(generator.choice(lengths)) for _ in range(size)] for _ in range(40)]

    def take_part(member):
        gathered = [member.all_gather(turn[member.rank]) for turn in turns]
        return gathered, member.broadcast(b"%d" % member.rank, root=size - 1)

    assert on_every_rank(take_part) == [(turns, b"%d" % (size - 1))] * size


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
    rows, staged = torch.randn(size, length + 2), torch.zeros(length + 2)
    expected = rows.clone()
    expected[:, 1:-1] = weighted_mean(rows[:, 1:-1], weights)

    def take_part(member):
        shared = rows.numpy() if member.shares_memory else None
        combine = mean_of(weights, torch.float32)
        member.all_gather(b"")
        bounds = itertools.pairwise([1, 1 + length // 3, 1 + length // 2, 1 + length])
        arrays = rows[member.rank].numpy(), shared, staged.numpy()
        member.all_reduce([Reduction(*arrays, *each, combine) for each in bounds])

    on_every_rank(take_part)
    assert_identical(rows, expected)
    assert_identical(staged[1:-1], expected[0, 1:-1])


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


@given(st.integers(1, 40), st.booleans(), st.data())
def test_a_parcel_is_kept_only_if_no_byte_has_changed(length, readonly, data):
    content = bytearray(length)
    view = memoryview(content).toreadonly() if readonly else memoryview(content)
    with contextlib.closing(SharedFile()) as file:
        shelf = Shelf(file)
        first = shelf.put_if_changed("data", b"pickle", [view])
        assert shelf.put_if_changed("data", b"pickle", [view]) is first
        content[data.draw(st.integers(0, length - 1))] = 1
        assert shelf.put_if_changed("data", b"pickle", [view]) is not first
        shelf.clear()


@st.composite
def tensors(draw):
    dtype = draw(
        st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.cfloat])
    )
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    tensor = torch.randint(9, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    views = [
        tensor,
        tensor.conj(),
        tensor.expand(2, *tensor.shape),
        torch.stack([tensor] * 3)[1::2],
    ]
    return draw(st.sampled_from(views))


@given(tensors())
def test_tensors_survive_every_way_of_travelling(tensor):
    stream, buffers = pickling.dump_shared(tensor)
    shared, _ = pickling.load_shared(stream, map(np.array, buffers))
    copied = pickle.loads(pickling.dump_copy(tensor))
    for arrived in (wire.decode(wire.encode(tensor)), shared, copied):
        assert_identical(arrived, tensor)
    assert tensor.untyped_storage().resizable()


PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False)
    | st.text(),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers(0, 9), inner)
    ),
    max_leaves=10,
)


@given(PLAIN)
def test_plain_values_survive_the_wire(value):
    assert wire.decode(wire.encode(value)) == value


def test_a_batch_travels_without_the_rest_of_its_storage_and_in_its_memory_format():
    images = torch.randn(1000, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    pickled = pickling.dump_copy(images[:2])
    assert len(pickled) < 1000
    assert pickle.loads(pickled).stride() == images.stride()


@given(st.integers(2, 9), st.data())
def test_a_cut_batch_joins_up_again(samples, data):
    count = data.draw(st.integers(1, samples - 1))
    batch = {"x": (torch.randn(samples, 3), np.arange(samples)), "text": ["a"] * samples}
    parts = batches.split_batch(batch, count)
    joined = batches.join_outputs(parts, [count, samples - count])
    assert joined["text"] == batch["text"]
    assert_identical(joined["x"], batch["x"])


@pytest.mark.parametrize(
    ("batch", "indices", "expected"),
    [
        ((torch.zeros(4, 7), torch.zeros(4)), None, 4),
        ((torch.zeros(9, 4, 2), torch.zeros(4)), None, 4),
        ({"scale": torch.tensor(2.0), "x": torch.zeros(3, 5)}, None, 3),
        ((torch.zeros(9, 4), torch.zeros(9, 4)), 4, 4),
        ((torch.zeros(3, 7), torch.zeros(3)), 4, 3),
        (([torch.zeros(3, 8, 8)] * 2, [{}, {}]), 2, 2),
        (["a", "b"], None, 2),
    ],
)
def test_samples_are_counted_in_any_form(batch, indices, expected):
    assert batches.count_samples(batch, indices) == expected


def test_a_batch_that_cannot_be_cut_says_so():
    with pytest.raises(DataError, match="multiple of the batch size"):
        batches.split_batch((torch.zeros(9, 4, 2), torch.zeros(4)), 3)
