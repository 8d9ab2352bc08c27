"""Tensors, batches and pickled objects arrive as they were sent."""

import contextlib
import pickle
import subprocess
import sys

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from paralleltrain.protocol.object_store import ObjectStore
from paralleltrain.serialization import pickling, wire
from paralleltrain.system.shared_memory import SharedFile
from tests.support import ROOT
from tests.support.helpers import assert_identical


@given(st.integers(1, 40), st.booleans(), st.data())
def test_a_stored_object_is_kept_only_if_no_byte_has_changed(length, readonly, data):
    content = bytearray(length)
    view = memoryview(content).toreadonly() if readonly else memoryview(content)
    with contextlib.closing(SharedFile()) as file:
        store = ObjectStore(file)
        first = store.put_if_changed("data", b"pickle", [view])
        assert store.put_if_changed("data", b"pickle", [view]) is first
        content[data.draw(st.integers(0, length - 1))] = 1
        assert store.put_if_changed("data", b"pickle", [view]) is not first
        store.clear()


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
    shared, _ = pickle.loads(stream, buffers=map(np.array, buffers))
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


def test_buffers_in_a_reference_cycle_can_be_collected():
    """A stored traceback makes such a cycle."""
    program = """
import gc, torch
from paralleltrain.serialization import pickling
gc.collect()
_, buffers = pickling.dump_shared(torch.ones(1 << 16))
cycle = [*buffers]
cycle.append(cycle)
del buffers, cycle
gc.collect()
"""
    ended = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")
