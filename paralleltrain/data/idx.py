"""IDX, the format of MNIST and its kin.

A file holds two zero bytes, a type code, the number of dimensions, each dimension's size in 32
bits, and then the values in row-major order. All numbers are big-endian.
"""

import gzip
import io
import math
import os
import struct

import numpy as np
import torch

from paralleltrain import checks
from paralleltrain.data import reading

_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 22


def read_idx(path: str | os.PathLike[str]) -> torch.Tensor:
    """The values of an IDX file, gzipped or not, in the file's own type and shape.

    Raises:
        DataError: The file is missing or damaged, or unpacks to more than 4 GiB.
    """
    path = checks.file("path", path)
    with reading.as_data_error(path, "an IDX file"), path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
        zeros, code, dimensions = struct.unpack(">HBB", _read(stream, 4))
        if zeros or code not in _TYPES:
            raise ValueError("it does not begin with two zero bytes and a type code")
        shape = struct.unpack(f">{dimensions}I", _read(stream, 4 * dimensions))
        dtype = np.dtype(_TYPES[code])
        size_bytes = math.prod(shape) * dtype.itemsize
        reading.check_size(path, size_bytes)
        values = np.frombuffer(_read(stream, size_bytes), dtype).reshape(shape)
        # Reading to the end also makes gzip compare its checksum.
        if stream.read(1):
            raise ValueError(f"it holds more than the {list(shape)} values that it names")
        return torch.from_numpy(values.astype(dtype.newbyteorder("="), copy=False))


def _read(stream: io.BufferedIOBase, count: int) -> bytearray:
    """In chunks, so that a header alone cannot claim much memory."""
    data = bytearray()
    while len(data) < count:
        if not (chunk := stream.read(min(count - len(data), _CHUNK_BYTES))):
            raise ValueError(f"it ends at least {count - len(data):,} byte(s) early")
        data += chunk
    return data
