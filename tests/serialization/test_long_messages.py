"""Messages beyond msgpack's 4 GiB, tried with a lower limit."""

import struct

import msgpack
import pytest
import torch

from paralleltrain.serialization import long_messages, wire
from tests.support import wire_cases as cases
from tests.support.helpers import assert_identical

LIMIT = 2000


@pytest.fixture
def small_msgpack(monkeypatch):
    """It refuses what is beyond LIMIT, as the real one does beyond 4 GiB."""

    def packb(*arguments, **options):
        if len(packed := real(*arguments, **options)) > LIMIT:
            raise ValueError("bytes object is too large")
        return packed

    real = msgpack.packb
    monkeypatch.setattr(msgpack, "packb", packb)


@pytest.mark.usefixtures("small_msgpack")
def test_large_parts_and_messages_within_messages_arrive_whole():
    values = {("parameter", n): torch.randn(300 * n) for n in range(5)}
    others = cases.Pair(torch.randn(30, 30).to_sparse(), torch.randn(900).numpy())
    inner = wire.encode([values, others])
    kind, (carried,) = wire.decode(memoryview(wire.encode(["done", (inner,)])))
    assert (kind, carried) == ("done", inner)
    assert_identical(wire.decode(carried), [values, others])


def test_every_kind_of_value_has_a_long_form(monkeypatch):
    for value in cases.valid_values()[1:]:
        with monkeypatch.context() as patch:
            patch.setattr(wire, "MOST_SHORT_BYTES", 0)
            message = wire.encode(value)
        assert message.startswith(long_messages.MARK)
        assert wire.encode(wire.decode(message)) == wire.encode(value)


@pytest.mark.parametrize("spans", [[(0, 101)], [(90, 20)], [(0, 100), (0, 100)]])
def test_spans_must_fit_the_tail(spans):
    head = msgpack.packb([msgpack.ExtType(7, struct.pack("<QQ", *each)) for each in spans])
    with pytest.raises(wire.WireError, match="spans"):
        wire.decode(b"\xc1" + struct.pack("<Q", len(head)) + head + bytes(100))
