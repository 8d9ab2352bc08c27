"""The decoder takes any bytes, and rebuilds records without their code. See also fuzz_wire.py."""

import collections
import copy
import dataclasses
import itertools
import sys
import threading
import tracemalloc

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paralleltrain.input import batches
from paralleltrain.serialization import wire
from tests.support import wire_cases as cases
from tests.support.wire_cases import Frozen, Keyed, Pair

VALID = [wire.encode(value) for value in cases.valid_values()]


def travel(value):
    return wire.decode(wire.encode(value))


def forged(value):
    return wire.decode(msgpack.packb(value))


@pytest.mark.parametrize("name", cases.MALFORMED)
def test_a_malformed_message_is_refused(name):
    modules = set(sys.modules)
    with pytest.raises(wire.WireError):
        wire.decode(cases.MALFORMED[name])
    assert set(sys.modules) == modules
    assert not cases.CALLS


@st.composite
def damaged(draw):
    message = bytearray(draw(st.sampled_from(VALID)))
    for _ in range(draw(st.integers(1, 3))):
        message[draw(st.integers(0, len(message) - 1))] = draw(st.integers(0, 255))
    return bytes(message)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.usefixtures("one_thread")
@settings(max_examples=120)
@given(damaged() | st.binary(min_size=60).map(lambda choices: cases.Forger(choices).message()))
def test_any_bytes_give_a_value_or_a_wire_error(message):
    try:
        cases.use(wire.decode(message))
    except wire.WireError:
        return
    finally:
        assert not cases.CALLS


def test_valid_messages_keep_their_bytes():
    for message in VALID[1:]:
        assert wire.encode(wire.decode(memoryview(message))) == message
    assert wire.encode((torch.ones(1, dtype=torch.int8), {2})) == bytes.fromhex(
        "c7130492 c70b0193a4696e74389101c40101 d5069102"
    )


def test_announced_lengths_allocate_nothing():
    message = (b"\xdd" + (50_000).to_bytes(4, "big")) * 1000 + bytes(50_000)
    tracemalloc.start()
    try:
        with pytest.raises(wire.WireError):
            wire.decode(message)
        assert tracemalloc.get_traced_memory()[1] < 5 * len(message) + 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("as_set", [False, True])
def test_keys_cannot_make_hashing_slow(as_set):
    def container(keys):
        return cases.extension(cases.SET, *keys) if as_set else dict.fromkeys(keys)

    assert len(forged(container(range(wire.MAX_KEYS)))) == wire.MAX_KEYS
    with pytest.raises(wire.WireError, match="keys that are not strings"):
        forged(container(range(wire.MAX_KEYS + 1)))
    alike = itertools.product((-1, -2), repeat=9)  # These two have one hash.
    with pytest.raises(wire.WireError, match="same hash"):
        forged(container(cases.extension(cases.TUPLE, *each) for each in alike))


def test_the_sender_learns_of_what_no_receiver_would_take():
    deepest = forged(cases.nested(wire.MAX_DEPTH))
    assert travel(deepest) == deepest
    with pytest.raises(TypeError, match="nested"):
        wire.encode((deepest,))


def test_odd_bytes_become_ordinary_values():
    for code, dtype in ((cases.DENSE, "bool"), (cases.ARRAY, "|b1")):
        flags = forged(cases.extension(code, dtype, [3], b"\0\1\xfe"))
        assert np.asarray(flags).tobytes() == b"\0\1\1"
    assert forged(msgpack.Timestamp(1)) == 10**9


@pytest.mark.parametrize("name", cases.WATCHED)
def test_no_code_of_a_named_class_runs(name):
    is_built = name.startswith("Watched")
    kind = type(forged(cases.record(name, x=1, y=2)))
    assert not cases.CALLS
    assert kind is (getattr(cases, name) if is_built else dict)


@dataclasses.dataclass
class Scaled:
    values: torch.Tensor
    scale: dataclasses.InitVar[int]
    tags: list = dataclasses.field(default_factory=list)
    width: int = dataclasses.field(init=False)

    def __post_init__(self, scale):
        self.values = self.values * scale
        self.width = self.values.shape[1]
        self.note, self.lock, self.itself = "scaled", threading.Lock(), self


def test_a_dataclass_arrives_as_its_constructor_left_it():
    sent = Scaled(torch.ones(2, 3), 2, ["a", "b"])
    arrived = travel(sent)
    assert vars(arrived).keys() == {"values", "tags", "width", "note"}
    joined = batches.join_outputs([arrived, travel(sent)], [2, 2])
    assert joined.values.tolist() == [[2, 2, 2]] * 4
    assert (type(joined), joined.width, joined.note) == (Scaled, 3, "scaled")
    assert joined.tags == ["a", "b"] * 2


def test_frozen_slots_defaults_and_named_tuples():
    sent = Frozen(Pair(torch.ones(1), None), torch.zeros(1))
    joined = batches.join_outputs([travel(sent)] * 2, [1, 1])
    assert (type(joined), type(joined.x), joined.z) == (Frozen, Pair, 3)
    assert (joined.x.x.tolist(), joined.y.tolist()) == ([1, 1], [0, 0])
    assert forged(cases.record("Frozen", x=1)) == Frozen(1)
    assert travel({Pair(1, (2,)): 3}) == {Pair(1, (2,)): 3}


def test_a_dataclass_that_is_a_mapping_has_its_items():
    arrived = travel(Keyed(y=torch.ones(1)))
    assert (type(arrived), list(arrived), arrived.x) == (Keyed, ["y"], None)
    assert copy.copy(arrived)["y"] is arrived.y
    assert batches.join_outputs([arrived] * 2, [1, 1])["y"].tolist() == [1, 1]


def test_a_class_without_a_name_gives_its_fields():
    assert travel(collections.namedtuple("Local", "a b")(1, 2)) == (1, 2)
    assert travel(dataclasses.make_dataclass("Local", ["a"])(1)) == {"a": 1}
