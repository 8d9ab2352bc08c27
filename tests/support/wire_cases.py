"""Messages for the decoder's tests and its fuzzer: valid, malformed and forged."""

import dataclasses
import math
from collections import OrderedDict, namedtuple
from types import ModuleType

import msgpack
import numpy as np
import torch

from paralleltrain.serialization import wire
from paralleltrain.serialization.tensors import tensor_bytes

DENSE, SPARSE, ARRAY, TUPLE, RECORD, SET = range(1, 7)
#: The names of the methods below that have been called. Decoding must leave it empty.
CALLS = []

Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    y: object = 2
    z: object = dataclasses.field(default=3, init=False)


@dataclasses.dataclass
class Keyed(OrderedDict):
    x: object = None
    y: object = None

    def __post_init__(self):
        self.update({name: value for name, value in vars(self).items() if value is not None})


def _alarms(*names):
    return {f"__{name}__": lambda *_, name=name, **__: CALLS.append(name) for name in names}


def _watched(name, *bases, **members):
    """A class all of whose code, and its metaclass's, reports being run."""
    methods = "new init post_init getattribute setattr setitem hash eq iter len bool index repr"
    kind = _Meta(name, bases, _alarms(*methods.split()) | members)
    CALLS.clear()
    return kind


class _Meta(type):
    def __getattr__(cls, name):
        CALLS.append(name)
        raise AttributeError(name)

    def __call__(cls, *_, **__):
        CALLS.append("call")


class _Lazy(ModuleType):
    def __getattribute__(self, name):
        if name == "__dict__":
            CALLS.append(name)
        return super().__getattribute__(name)


_Plain = dataclasses.make_dataclass("_Plain", ["x", "y"])
lazy = _Lazy("lazy")
Watched = _watched("Watched", _Plain, y=property(*_alarms("get", "set").values()))
WatchedTuple = _watched("WatchedTuple", Pair)
WatchedDict = _watched("WatchedDict", Keyed)
Finalized = _watched("Finalized", _Plain, **_alarms("del"))
WATCHED = ["Watched", "WatchedTuple", "WatchedDict", "Finalized", "lazy.x", "lazy"]


def valid_values():
    return [
        [None, True, -1, 2**63, 0.5, "text", b"bytes", {"a": [1], 2: (3,), (4, "b"): {5, "c"}}],
        list(range(300)),
        dict.fromkeys(range(300)),
        *(torch.ones(2, 3, dtype=d) for d in (torch.bfloat16, torch.bool, torch.cfloat)),
        torch.zeros(0, 4),
        torch.eye(3).to_sparse(),
        torch.eye(3).to_sparse(1),
        torch.tensor(2.0).to_sparse(),
        *(np.ones((2, 1), d) for d in (">f4", "?", "U2", "S3", "M8[ns]", "m8[25s]", "c16")),
        {Pair(1, 2): Pair(torch.ones(1), Frozen([1]))},
        Keyed(y=torch.ones(2)),
    ]


def extension(code, *body):
    return msgpack.ExtType(code, msgpack.packb(body))


def record(name, is_tuple=False, **fields):
    return extension(RECORD, __name__, name, is_tuple, fields)


def dense(*shape, dtype="int64", fill=0):
    return extension(DENSE, dtype, shape, bytes([fill]) * 8 * math.prod(shape))


def nested(depth):
    return extension(TUPLE, nested(depth - 1)) if depth else None


MALFORMED = {
    "nothing": b"",
    "trailing bytes": b"\x01\x02",
    "reserved byte": b"\xc1",
    "not UTF-8": b"\xa1\xff",
    "deep lists": b"\x91" * 2000 + b"\x00",
    "list as key": b"\x81\x90\x00",
} | {
    name: msgpack.packb(value)
    for name, value in {
        "deep extensions": nested(wire.MAX_DEPTH + 1),
        "unknown extension": extension(7),
        "body that is no list": msgpack.ExtType(TUPLE, b"\xa1a"),
        "short body": extension(DENSE, "int8"),
        "shape beyond the bytes": extension(DENSE, "int8", [2**40], b"a"),
        "negative size": extension(ARRAY, "|i1", [-1], b"a"),
        "huge empty tensor": dense(2**62, 0),
        "huge empty array": extension(ARRAY, "|S2000000000", [0, 2**20], b""),
        "many dimensions": dense(*[1] * 65),
        "submodule as dtype": dense(1, dtype="onnx"),
        "quantized": dense(0, dtype="qint8"),
        "objects": extension(ARRAY, "|O8", [1], bytes(8)),
        "time unit divided by zero": extension(ARRAY, "<M8[s/0]", [1], bytes(8)),
        "items of no size": extension(ARRAY, "|V0", [2**40], b""),
        "beyond Unicode": extension(ARRAY, "<U1", [1], b"\xff" * 4),
        "index out of range": extension(SPARSE, dense(1, 1, fill=1), dense(1), [2]),
        "negative index": extension(SPARSE, dense(1, 1, fill=255), dense(1), [2]),
        "values of another shape": extension(SPARSE, dense(1, 1), dense(1, 3), [2, 2]),
        "sparse size that overflows": extension(SPARSE, dense(2, 1), dense(1), [2**40] * 2),
        "sparse of lists": extension(SPARSE, [[0]], [1], [2]),
        "entries without indices": extension(SPARSE, dense(0, 2**30), dense(2**30, 0), [0]),
        "missing field": record("Frozen", y=1),
        "other fields": record("Pair", True, x=1, z=2),
        "field hiding a method": record("Keyed", items=1),
        "dataclass in a set": extension(SET, record("Watched", x=1, y=2)),
        "own hash in a key": {extension(TUPLE, record("WatchedTuple", True, x=1, y=2)): 0},
    }.items()
}


class Forger:
    """Turns any bytes into well-formed msgpack, with extensions that are nearly right."""

    SIZES = (0, 1, 2, 3, 0, 1, 2, 1, -1, 2**20, 2**31, 2**40, 2**63 - 1, 2**64 - 1)
    DTYPES = (*sorted(n for n, v in vars(torch).items() if type(v) is torch.dtype), "onnx", "nn")
    ARRAYS = ("<f4", ">i2", "|b1", "<U1", ">U2", "|S3", "|V2", "<M8[s]", "<m8[7as]", "<M8", "<f16")
    ODD_ARRAYS = ("|O", "<U0", "i4,i4", "(2,)i4", "T", "<M8[s/0]", "<m8[2147483647Y]", "|U1")
    CLASSES = ("Pair", "Frozen", "Keyed", "Forger", "CALLS", "torch.Size", "Pair.x", *WATCHED)

    def __init__(self, choices):
        self._choices = iter(choices)

    def byte(self):
        return next(self._choices, 0)

    def pick(self, options):
        return options[self.byte() % len(options)]

    def several(self, make):
        return [make() for _ in range(self.byte() % 4)]

    def shape(self):
        return self.several(lambda: self.pick(self.SIZES))

    def message(self):
        return msgpack.packb(self.value(0))

    def value(self, depth):
        def inner():
            return self.value(depth + 1)

        def key():
            return extension(TUPLE, *each) if type(each := inner()) in (list, dict) else each

        def spoil(code, body):
            return extension(code, *(inner() if self.byte() > 240 else part for part in body))

        makers = [
            lambda: self.pick((None, True, 0.5, math.nan, "x", b"y", *self.SIZES)),
            lambda: spoil(DENSE, self.array(self.pick(self.DTYPES), self.shape())),
            lambda: spoil(
                ARRAY, self.array(self.pick(self.ARRAYS + self.ODD_ARRAYS), self.shape())
            ),
            lambda: spoil(SPARSE, self.sparse()),
            lambda: spoil(RECORD, self.record(inner)),
            lambda: extension(self.pick((TUPLE, SET, self.byte() % 8)), *self.several(inner)),
            lambda: self.several(inner),
            lambda: dict(self.several(lambda: (key(), inner()))),
        ]
        return self.pick(makers if depth < 40 else makers[:1])()

    def array(self, dtype, shape, fill=None):
        if dtype in self.DTYPES:
            itemsize = getattr(vars(torch).get(dtype), "itemsize", 1)
        else:
            itemsize = np.dtype(dtype).itemsize if dtype in self.ARRAYS else self.pick((8, 4, 0))
        length = min(max(math.prod(shape) * itemsize, 0), 1024)
        return [dtype, shape, ((fill or bytes([self.byte(), self.byte()])) * length)[:length]]

    def sparse(self):
        outer, inner, entries = self.shape(), self.shape(), self.pick(self.SIZES)
        index = self.pick((0, 0, 1, 2, 2**64 - 1)).to_bytes(8, "little")
        indices = self.array("int64", [len(outer), entries], index)
        values = self.array(self.pick(self.DTYPES), [entries, *inner])
        return [extension(DENSE, *indices), extension(DENSE, *values), outer + inner]

    def record(self, inner):
        names = self.pick(("xy", "xy", "x", "yx", "xyz", "", ["x", "y", "__class__"], ["keys"]))
        fields = {name: inner() for name in names}
        return [__name__, self.pick(self.CLASSES), self.byte() > 127, fields]


def use(value):
    """Read every array in a decoded value, so that one that is unsound shows."""
    pending = [value]
    while pending:
        kind = type(value := pending.pop())
        if kind is torch.Tensor:
            assert not value.is_quantized
            if value.is_sparse:
                indices = value._indices()
                torch.sparse_coo_tensor(
                    indices, value._values(), value.shape, check_invariants=True
                )
                pending += [indices, value._values()]
            else:
                data = tensor_bytes(value).copy()
                assert value.dtype is not torch.bool or data.max(initial=0) <= 1
        elif kind is np.ndarray:
            assert not value.dtype.hasobject
            if value.size and value.dtype.kind not in "mM":
                value.tolist()
        elif kind is dict:
            pending += [*value, *value.values()]
        elif any(kind is each for each in (list, tuple, set, Pair)):
            pending += value
